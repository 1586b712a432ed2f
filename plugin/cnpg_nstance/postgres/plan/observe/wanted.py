"""What a Cluster's VMs should be made from, apart from what any of them is."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.parameters import ParameterError, Parameters, parse_parameters, valid_parameters
from cnpg_nstance.config.model import Template
from cnpg_nstance.config.window import Window
from cnpg_nstance.nstance.clouds import Cloud
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.record import Settings, Spec, joint_revision
from cnpg_nstance.text.wording import printable

# By field, where the parameter has another name.
_PARAMETERS = {"instance_type": "instanceType", "subnet_pool": "subnetPool"}
_NO_RENEWALS = Template()


class Candidate(Struct, frozen=True):
    """A kind of VM to ask a shard for."""

    settings: Settings
    requested: Settings = Settings()  # the part that the Cluster itself asked for
    instead_of: str | None = None  # as in a record's notes
    renewal: bool = False


class Wanted(Struct, frozen=True):
    best: Candidate | None  # None if nothing says what a VM should be
    shards: tuple[str, ...] = ()
    rebuild_replicas: bool = False
    surge: bool = False
    pause_poolers: bool = False
    window: Window | None = None
    fallback_types: tuple[str, ...] = ()
    replace_on_drain: bool = False
    auto_sizing: bool = False
    evacuated: frozenset[str] = frozenset()  # zones
    templates: Mapping[str, Template] = {}
    from_parameters: bool = False
    problem: str = ""

    @property
    def settings(self) -> Settings | None:
        return self.best.settings if self.best else None

    def accepts(self, spec: Spec) -> bool:
        return not self.differences(spec)

    def differences(self, spec: Spec) -> dict[str, tuple[str, str]]:
        """By parameter, what the VM has and what is wanted.

        A difference counts only if the Cluster has, or had, a say in it: new defaults move nothing.
        """
        best = self.best
        if not self.from_parameters or best is None:
            return {}
        if (spec.settings, spec.requested) == (best.settings, best.requested):
            return {}
        has = _flat(spec.settings) | {"revision": spec.requested.revision}
        wants = _flat(best.settings) | {"revision": best.requested.revision}
        said = (_flat(spec.requested) | _flat(best.requested)).keys() - _ignored(spec)
        if spec.requested.instance_type == best.settings.instance_type != "":
            said -= {"instance_type"}  # if it has another, that is a fallback type
        return {
            _PARAMETERS.get(key, key): (has.get(key, ""), wants.get(key, ""))
            for key in sorted(said)
            if has.get(key) != wants.get(key)
        }

    def changes(self, spec: Spec) -> dict[str, tuple[str, str]]:
        """Those differences, and that of the template's revision."""
        patch = {revision_key(spec): (spec.template_revision, self.template_of(spec.settings).revision)}
        return self.differences(spec) | (patch if self.is_unpatched(spec) else {})

    def template_of(self, settings: Settings) -> Template:
        return self.templates.get(settings.template, _NO_RENEWALS)

    def is_unpatched(self, spec: Spec) -> bool:
        """Taking a template's revision out of the config moves nothing."""
        return self.template_of(spec.settings).revision not in ("", spec.template_revision)

    def as_of_today(self, kind: Candidate) -> Candidate:
        """A shard has only today's version of a template, so every new VM is of today's revision."""
        revision = joint_revision(kind.requested.revision, self.template_of(kind.settings).revision)
        return replace(kind, settings=replace(kind.settings, revision=revision))

    def renewal(self, machine: Machine) -> Candidate | None:
        """The kind that patches this VM: of its own template and size, whatever the defaults now say."""
        spec, best = machine.spec, self.best
        if best is None or not self.accepts(spec):
            return best
        # The default pool and variables may not suit another template.
        base = best.settings if best.settings.template == spec.settings.template else spec.settings
        settings = replace(base, instance_type=_ordered_type(machine))
        return self.as_of_today(Candidate(settings, best.requested, renewal=True))

    def fallbacks(self, kind: Candidate) -> list[Candidate]:
        wanted_type = kind.settings.instance_type
        return [
            replace(kind, settings=replace(kind.settings, instance_type=each), instead_of=wanted_type)
            for each in self.fallback_types
            if each != wanted_type
        ]

    def would_create_again(self, machine: Machine) -> bool:
        """Whether its failure says something about the VMs that are wanted now."""
        kind = self.renewal(machine) if machine.notes.renewal else self.best
        kinds = (kind, *self.fallbacks(kind)) if kind else ()
        return any(each.settings == machine.spec.settings for each in kinds)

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
        """The kind of VM that the instance, or else its Cluster, ran on before the parameters changed."""
        proven = [m for m in machines if m.joined and not m.spec.failure and not self.accepts(m.spec)]
        if not proven:
            noted = (m.notes.earlier for m in machines if m.notes.earlier and self.accepts(m.spec))
            return next((self.as_of_today(Candidate(*each)) for each in noted), None)
        return self.as_of_today(
            _kind_of(min(proven, key=lambda m: (m.notes.untried, m.spec.instance != instance)))
        )


def wanted_by(snapshot: Snapshot) -> Wanted:
    cluster, config = snapshot.cluster, snapshot.config
    if cluster is None or cluster.stanza is not Stanza.ENABLED:
        return _as_before(snapshot)
    try:
        asked = parse_parameters(cluster.parameters, config, snapshot.namespace)
    except ParameterError as error:
        # The VMs stay as they are, but the valid parameters still say how to heal.
        valid = valid_parameters(cluster.parameters, config, snapshot.namespace)
        return _with_policy(snapshot, _as_before(snapshot, str(error)), valid)
    team = config.team_of(snapshot.namespace)
    defaults, template = team.defaults, asked.template or team.defaults.template
    settings = Settings(
        template,
        asked.instance_type or defaults.instance_type,
        asked.subnet_pool or defaults.subnet_pool,
        {**defaults.vars, **asked.vars},
        joint_revision(asked.revision, config.templates.get(template, _NO_RENEWALS).revision),
    )
    requested = Settings(asked.template, asked.instance_type, asked.subnet_pool, asked.vars, asked.revision)
    wanted = Wanted(
        Candidate(settings, requested),
        shards=team.allow.shards or tuple(config.shards),
        evacuated=frozenset(map(config.zone_of, cluster.evacuating)),
        templates=config.templates,
        from_parameters=True,
    )
    return _with_policy(snapshot, wanted, asked)


def _with_policy(snapshot: Snapshot, wanted: Wanted, asked: Parameters) -> Wanted:
    """Adds the parameters that say how instances move, and not what their VMs are made from."""
    defaults = snapshot.config.team_of(snapshot.namespace).defaults
    return replace(
        wanted,
        shards=asked.shards or wanted.shards,
        rebuild_replicas=asked.rebuild_replicas,
        surge=(asked.move_strategy or defaults.move_strategy) == "surge",
        pause_poolers=defaults.pause_poolers if asked.pause_poolers is None else asked.pause_poolers,
        window=asked.maintenance_window or defaults.maintenance_window,
        fallback_types=asked.fallback_types or defaults.fallback_types,
        replace_on_drain=(asked.on_drain or defaults.on_drain) == "replace",
        auto_sizing=(asked.sizing or defaults.sizing) == "auto",
    )


def _as_before(snapshot: Snapshot, problem: str = "") -> Wanted:
    """Keep healing with the settings of the newest VM, one that has run an instance if there is any."""
    config, own = snapshot.config, [machine for machine in snapshot.machines if machine.record.genuine]
    if not own:
        return Wanted(None, problem=problem)
    newest = max(own, key=lambda m: (m.joined, not m.notes.untried, m.record.meta.created))
    wanted = Wanted(
        None,
        tuple(sorted({machine.spec.shard for machine in own} & config.shards.keys())),
        evacuated=frozenset(map(config.zone_of, snapshot.cluster.evacuating if snapshot.cluster else ())),
        templates=config.templates,
        problem=problem,
    )
    return replace(wanted, best=wanted.as_of_today(_kind_of(newest)))


def revision_key(spec: Spec) -> str:
    return f"templates.{spec.settings.template}.revision"


def in_words(changes: Mapping[str, tuple[str, str]]) -> str:
    shown = (f"{key}: {old or '(none)'} -> {new or '(none)'}" for key, (old, new) in changes.items())
    return printable(", ".join(shown))


def _kind_of(machine: Machine) -> Candidate:
    return Candidate(machine.spec.settings, machine.spec.requested, machine.notes.instead_of)


def _ordered_type(machine: Machine) -> str:
    instead_of = machine.notes.instead_of
    return machine.spec.settings.instance_type if instead_of is None else instead_of


def _ignored(spec: Spec) -> Mapping[str, str]:
    """Proxmox takes a VM's size and network from its template alone."""
    return _PARAMETERS if spec.cloud is Cloud.PROXMOX else {}


def _flat(settings: Settings) -> dict[str, str]:
    values = {f"vars.{name}": value for name, value in settings.vars.items()}
    return values | {
        key: v for key in Settings.__struct_fields__ if key != "vars" and (v := getattr(settings, key))
    }
