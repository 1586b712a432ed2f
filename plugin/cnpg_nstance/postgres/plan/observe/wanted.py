"""The wish: what a Cluster's VMs should be made from, apart from what any of them is."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.parameters import ParameterError, parse_parameters
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.record import Settings, Spec

# Proxmox takes a VM's size and network from its template alone. By field, with the parameter's name.
_IGNORED_ON_PROXMOX = {"instance_type": "instanceType", "subnet_pool": "subnetPool"}


class Candidate(Struct, frozen=True):
    """A kind of VM to ask a shard for."""

    settings: Settings
    requested: Settings = Settings()  # the part that the Cluster itself asked for


class Wanted(Struct, frozen=True):
    best: Candidate | None  # None if nothing says what a VM should be
    shards: tuple[str, ...] = ()
    rebuild_replicas: bool = False
    surge: bool = False
    pause_poolers: bool = False
    from_parameters: bool = False
    problem: str = ""

    @property
    def settings(self) -> Settings | None:
        return self.best.settings if self.best else None

    def accepts(self, spec: Spec) -> bool:
        """A difference counts only if the Cluster has, or had, a say in it: new defaults move nothing."""
        if not self.from_parameters or self.best is None:
            return True
        if (spec.settings, spec.requested) == (self.best.settings, self.best.requested):
            return True
        has, wants = _flat(spec.settings), _flat(self.best.settings)
        said = (_flat(spec.requested) | _flat(self.best.requested)).keys() - _ignored(spec)
        return all(has.get(key) == wants.get(key) for key in said)

    def ignored_by(self, spec: Spec, *, if_changed: bool = False) -> str:
        """In words, a parameter that the VM's cloud ignores. Or only one that has changed since."""
        asked = _flat(self.best.requested) if self.best and self.from_parameters else {}
        for key, parameter in _ignored(spec).items():
            if key in asked and not (if_changed and asked[key] == getattr(spec.settings, key)):
                return (
                    f"Proxmox ignores {parameter}, so that moves nothing. Remove it, and name a "
                    "`template` that has the size and network that you want"
                )
        return ""

    def earlier(self, machines: Sequence[Machine], instance: str) -> Candidate | None:
        """The kind of VM that the instance, or else its Cluster, ran on before the wish changed."""
        proven = [m for m in machines if m.joined and not m.spec.failure and not self.accepts(m.spec)]
        if not proven:
            noted = (m.notes.earlier for m in machines if m.notes.earlier and self.accepts(m.spec))
            return next((Candidate(*each) for each in noted), None)
        spec = min(proven, key=lambda m: (m.notes.untried, m.spec.instance != instance)).spec
        return Candidate(spec.settings, spec.requested)


def wanted_by(snapshot: Snapshot) -> Wanted:
    cluster, config = snapshot.cluster, snapshot.config
    if cluster is None or cluster.stanza is not Stanza.ENABLED:
        return _as_before(snapshot)
    try:
        asked = parse_parameters(cluster.parameters, config)
    except ParameterError as error:
        return _as_before(snapshot, str(error))
    defaults = config.defaults
    settings = Settings(
        asked.template or defaults.template,
        asked.instance_type or defaults.instance_type,
        asked.subnet_pool or defaults.subnet_pool,
        {**defaults.vars, **asked.vars},
        asked.revision,
    )
    requested = Settings(asked.template, asked.instance_type, asked.subnet_pool, asked.vars, asked.revision)
    return Wanted(
        Candidate(settings, requested),
        shards=asked.shards or tuple(config.shards),
        rebuild_replicas=asked.rebuild_replicas,
        surge=(asked.move_strategy or defaults.move_strategy) == "surge",
        pause_poolers=defaults.pause_poolers if asked.pause_poolers is None else asked.pause_poolers,
        from_parameters=True,
    )


def _as_before(snapshot: Snapshot, problem: str = "") -> Wanted:
    """Keep healing with the settings of the newest VM, one that has run an instance if there is any."""
    records = [machine.record for machine in snapshot.machines if machine.record.genuine]
    if not records:
        return Wanted(None, problem=problem)
    newest = max(records, key=lambda r: (bool(r.spec.node_name), not r.notes.untried, r.meta.created)).spec
    shards = tuple(sorted({record.spec.shard for record in records} & snapshot.config.shards.keys()))
    return Wanted(Candidate(newest.settings, newest.requested), shards, problem=problem)


def _ignored(spec: Spec) -> Mapping[str, str]:
    return _IGNORED_ON_PROXMOX if spec.cloud is Cloud.PROXMOX else {}


def _flat(settings: Settings) -> dict[str, str]:
    values = {f"vars.{name}": value for name, value in settings.vars.items()}
    return values | {
        key: v for key in Settings.__struct_fields__ if key != "vars" and (v := getattr(settings, key))
    }
