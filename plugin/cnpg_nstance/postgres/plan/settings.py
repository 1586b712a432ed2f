"""What a Cluster's VMs should be made from, and whether an existing one still is."""

from msgspec import Struct

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.parameters import ParameterError, parse_parameters
from cnpg_nstance.postgres.plan.snapshot import Snapshot
from cnpg_nstance.postgres.record import Settings, Spec


class Wanted(Struct, frozen=True):
    settings: Settings | None  # None if nothing says what a VM should be
    requested: Settings = Settings()
    shards: tuple[str, ...] = ()
    rebuild_replicas: bool = False
    from_parameters: bool = False
    problem: str = ""

    def outdates(self, spec: Spec) -> bool:
        """A difference counts only if the Cluster has, or had, a say in it: new defaults move nothing."""
        if not self.from_parameters or self.settings is None:
            return False
        has, wants = _flat(spec.settings), _flat(self.settings)
        asked = _flat(spec.requested) | _flat(self.requested)
        return any(has.get(key) != wants.get(key) for key in asked)


def wanted_by(snapshot: Snapshot) -> Wanted:
    cluster, config = snapshot.cluster, snapshot.config
    if cluster is None or cluster.stanza is not Stanza.ENABLED:
        return _as_before(snapshot)
    try:
        asked = parse_parameters(cluster.parameters, config)
    except ParameterError as error:
        return _as_before(snapshot, str(error))
    defaults = config.defaults
    return Wanted(
        settings=Settings(
            asked.template or defaults.template,
            asked.instance_type or defaults.instance_type,
            asked.subnet_pool or defaults.subnet_pool,
            {**defaults.vars, **asked.vars},
            asked.revision,
        ),
        requested=Settings(
            asked.template, asked.instance_type, asked.subnet_pool, asked.vars, asked.revision
        ),
        shards=asked.shards or tuple(config.shards),
        rebuild_replicas=asked.rebuild_replicas,
        from_parameters=True,
    )


def _as_before(snapshot: Snapshot, problem: str = "") -> Wanted:
    """Keep healing with the settings of the newest VM, a working one if there is any."""
    records = [machine.record for machine in snapshot.machines if machine.record.genuine]
    if not records:
        return Wanted(None, problem=problem)
    newest = max(records, key=lambda record: (bool(record.spec.node_name), record.meta.created)).spec
    shards = tuple(sorted({record.spec.shard for record in records} & snapshot.config.shards.keys()))
    return Wanted(newest.settings, newest.requested, shards, problem=problem)


def _flat(settings: Settings) -> dict[str, str]:
    values = {f"vars.{name}": value for name, value in settings.vars.items()}
    return values | {
        key: v for key in Settings.__struct_fields__ if key != "vars" and (v := getattr(settings, key))
    }
