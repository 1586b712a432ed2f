"""The plugin's config: the stock Nstance operator's file, and optional additions. Times are in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, ValidateAs
from pydantic.alias_generators import to_camel

from cnpg_nstance.config import fields as form
from cnpg_nstance.config.fields import Section

ShardMode = Literal["instances", "groups"]
MoveStrategy = Literal["restart", "surge"]
OnDrain = Literal["wait", "replace"]
Sizing = Literal["manual", "auto"]
Streams = Literal["auto", "always", "never"]

# CSI drivers that keep their data on the Nodes where they run, and whose volumes do not say so.
_DRIVERS_ON_VMS = (
    "driver.longhorn.io",
    "io.openebs.csi-mayastor",
    "linstor.csi.linbit.com",
    "pxd.portworx.com",
)


@dataclass(frozen=True)
class ShardConfig(Section):
    registration_addr: form.Address
    operator_addr: form.Address
    zone: form.Zone = ""  # the shard's id, unless it is set
    mode: Annotated[ShardMode, form.one_of(ShardMode)] = "instances"
    zone_id: form.LabelValue = ""
    spot_notice: Annotated[float | None, form.DURATION] = None  # None goes by the cloud
    cordoned: form.Flag = False


@dataclass(frozen=True)
class Defaults(Section):
    """Its keys are spelt as a Cluster's parameters, or as these fields."""

    __pydantic_config__ = ConfigDict(extra="forbid", alias_generator=to_camel, validate_by_name=True)

    template: form.VmValue = ""
    instance_type: form.VmValue = ""
    subnet_pool: form.VmValue = ""
    vars: Mapping[form.VariableName, form.VmValue] = field(default_factory=dict)
    move_strategy: Annotated[MoveStrategy, form.one_of(MoveStrategy)] = "restart"
    pause_poolers: form.Flag = False
    maintenance_window: form.MaintenanceWindow = None
    fallback_types: form.FallbackTypes = ()
    on_drain: Annotated[OnDrain, form.one_of(OnDrain)] = "wait"
    sizing: Annotated[Sizing, form.one_of(Sizing)] = "manual"


@dataclass(frozen=True)
class Allow(Section):
    """What a Cluster may ask for. None allows anything; variables always need listing."""

    templates: tuple[form.Name, ...] | None = None
    instance_types: tuple[form.Name, ...] | None = None
    vars: tuple[form.VariableName, ...] = ()
    subnet_pools: tuple[form.Name, ...] | None = None
    shards: tuple[form.Name, ...] | None = None


@dataclass(frozen=True)
class Template(Section):
    """When the VMs of a Nstance template are renewed."""

    revision: form.Revision = ""
    max_age: form.Age = None


@dataclass(frozen=True)
class Timeouts(Section):
    node_join: form.Duration = 600
    volume_detach: form.Duration = 120
    instance_start: form.Duration = 300
    drain: form.Duration = 600
    pooler_pause: form.Duration = 60
    node_hung: form.DurationOrNever = 300  # None leaves a hung VM to a person


@dataclass(frozen=True)
class Limits(Section):
    """None is no limit."""

    machines: Annotated[int | None, form.COUNT] = None
    machines_per_namespace: Annotated[int | None, form.COUNT] = None
    concurrent_moves: Annotated[int, form.COUNT] = 3


@dataclass(frozen=True)
class Team(Section):
    """What holds in the namespaces that match `glob`. The loader fills in the top level's values."""

    glob: str = ""
    defaults: Defaults = Defaults()
    allow: Allow = Allow()
    # Only those that it sets itself. They count its namespaces alone.
    limits: Annotated[
        Mapping[str, int], ValidateAs(Limits, lambda own: {name: getattr(own, name) for name in own.given})
    ] = field(default_factory=dict)
    pause: form.Flag = False

    def key(self, section: str, name: str) -> str:
        """Where the config sets that rule, for a refusal to name."""
        own = self.glob and name in (self.limits if section == "limits" else self.allow.given)
        return f"namespaces.{self.glob}.{section}.{name}" if own else f"{section}.{name}"


@dataclass(frozen=True)
class Storage(Section):
    """Names of CSI drivers."""

    on_vms: tuple[form.Name, ...] = ()
    not_on_vms: tuple[form.Name, ...] = ()

    def is_on_vms(self, driver: str) -> bool:
        return driver in (*_DRIVERS_ON_VMS, *self.on_vms) and driver not in self.not_on_vms


@dataclass(frozen=True)
class Environment:
    """The stock operator's `NSTANCE_*` variables."""

    namespace: str = "default"
    ca_configmap: str = "nstance-cluster-ca"
    cert_secret: str = "nstance-operator-cert"
    key_secret: str = "nstance-operator-key"
    nonce_secret: str = "nstance-operator-nonce"
    capi_endpoint: str = ""
    capi_serviceaccount: str = "nstance-capi-workload"


def _with_zones(shards: Mapping[str, ShardConfig]) -> Mapping[str, ShardConfig]:
    if not shards:
        raise ValueError("must name at least one shard")
    return {name: replace(shard, zone=shard.zone or name) for name, shard in shards.items()}


def _in_order(teams: Mapping[str, Team]) -> tuple[Team, ...]:
    return tuple(replace(team, glob=glob) for glob, team in teams.items())


@dataclass(frozen=True)
class Config(Section):
    __pydantic_config__ = ConfigDict(
        extra="forbid", alias_generator=lambda name: "namespaces" if name == "teams" else name
    )

    cluster_id: form.Id
    tenant: form.Id
    shards: Annotated[Mapping[form.Id, ShardConfig], AfterValidator(_with_zones)]
    streams: Annotated[Streams, form.one_of(Streams)] = "auto"
    defaults: Defaults = Defaults()
    allow: Allow = Allow()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    environment: Environment = Environment()
    storage: Storage = Storage()
    # CloudNativePG recommends selecting Nodes by this one, which a kubelet may not give itself.
    node_labels: Mapping[form.LabelKey, form.LabelValue] = field(
        default_factory=lambda: {"node-role.kubernetes.io/postgres": ""}
    )
    templates: Mapping[form.VmValue, Template] = field(default_factory=dict)
    teams: Annotated[tuple[Team, ...], ValidateAs(dict[form.Glob, Team], _in_order)] = ()
    pause: form.Flag = False

    @property
    def top_level(self) -> Team:
        """What holds in the namespaces that no team matches."""
        return Team("", self.defaults, self.allow)

    def team_of(self, namespace: str) -> Team:
        """The first match wins."""
        matching = (team for team in self.teams if fnmatchcase(namespace, team.glob))
        return next(matching, None) or self.top_level

    def paused_by(self, namespace: str) -> str:
        """The key that holds this namespace's planned moves, if any. No team is exempt from the fleet's."""
        team = self.team_of(namespace)
        return "pause" if self.pause else f"namespaces.{team.glob}.pause" if team.pause else ""

    def zone_of(self, shard: str) -> str:
        """Also for a shard that has left the config."""
        return self.shards[shard].zone if shard in self.shards else shard
