"""The plugin's settings: the stock Nstance operator's file and variables, and our optional additions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from cnpg_nstance.config.window import Window

ShardMode = Literal["instances", "groups"]
MoveStrategy = Literal["restart", "surge"]
OnDrain = Literal["wait", "replace"]
Streams = Literal["auto", "always", "never"]

# CSI drivers that keep their data on the Nodes where they run, and whose volumes do not say so.
_DRIVERS_ON_VMS = (
    "driver.longhorn.io",
    "io.openebs.csi-mayastor",
    "linstor.csi.linbit.com",
    "pxd.portworx.com",
)


@dataclass(frozen=True)
class ShardConfig:
    registration_addr: str
    operator_addr: str
    zone: str
    mode: ShardMode = "instances"
    zone_id: str = ""
    spot_notice: float | None = None  # seconds; None goes by the cloud
    cordoned: bool = False


@dataclass(frozen=True)
class Defaults:
    template: str = ""
    instance_type: str = ""
    subnet_pool: str = ""
    vars: Mapping[str, str] = field(default_factory=dict)
    move_strategy: MoveStrategy = "restart"
    pause_poolers: bool = False
    maintenance_window: Window | None = None
    fallback_types: tuple[str, ...] = ()
    on_drain: OnDrain = "wait"


@dataclass(frozen=True)
class Allow:
    """What a Cluster may ask for. None allows anything; variables always need listing."""

    templates: tuple[str, ...] | None = None
    instance_types: tuple[str, ...] | None = None
    vars: tuple[str, ...] = ()
    subnet_pools: tuple[str, ...] | None = None
    shards: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Template:
    """When the VMs of a Nstance template are renewed."""

    revision: str = ""
    max_age: float | None = None  # seconds


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    node_join: float = 600
    volume_detach: float = 120
    instance_start: float = 300
    drain: float = 600
    pooler_pause: float = 60
    node_hung: float | None = 300  # None leaves a hung VM to a person


@dataclass(frozen=True)
class Limits:
    """None is no limit."""

    machines: int | None = None
    machines_per_namespace: int | None = None
    concurrent_moves: int = 3


@dataclass(frozen=True)
class Team:
    """What holds in the namespaces that match `glob`, with the top level's values filled in."""

    glob: str
    defaults: Defaults = Defaults()
    allow: Allow = Allow()
    # Only those that it sets itself. They count its namespaces alone.
    limits: Mapping[str, int] = field(default_factory=dict)
    own_allow: frozenset[str] = frozenset()  # the keys of `allow` that it sets itself

    def key(self, section: str, name: str) -> str:
        """Where the config sets that rule, for a refusal to name."""
        own = name in (self.limits if section == "limits" else self.own_allow)
        return f"namespaces.{self.glob}.{section}.{name}" if own else f"{section}.{name}"


@dataclass(frozen=True)
class Storage:
    """Names of CSI drivers."""

    on_vms: tuple[str, ...] = ()
    not_on_vms: tuple[str, ...] = ()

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


@dataclass(frozen=True)
class Config:
    cluster_id: str
    tenant: str
    shards: Mapping[str, ShardConfig]
    streams: Streams = "auto"
    defaults: Defaults = Defaults()
    allow: Allow = Allow()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    environment: Environment = Environment()
    storage: Storage = Storage()
    # CloudNativePG recommends selecting Nodes by this one, which a kubelet may not give itself.
    node_labels: Mapping[str, str] = field(default_factory=lambda: {"node-role.kubernetes.io/postgres": ""})
    templates: Mapping[str, Template] = field(default_factory=dict)
    teams: tuple[Team, ...] = ()

    def team_of(self, namespace: str) -> Team:
        matching = (team for team in self.teams if fnmatchcase(namespace, team.glob))
        return next(matching, None) or Team("", self.defaults, self.allow)

    def zone_of(self, shard: str) -> str:
        """Also for a shard that has left the config."""
        return self.shards[shard].zone if shard in self.shards else shard
