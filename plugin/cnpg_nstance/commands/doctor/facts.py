"""All that the checks get to see. None stands for what could not be read, which proves nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cnpg_nstance.commands.doctor.install import Install
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.nstance.types import Generation


@dataclass(frozen=True)
class Permission:
    verb: str
    group: str
    resource: str
    name: str = ""
    namespace: str = ""


@dataclass(frozen=True)
class ShardFacts:
    registration_error: str = ""
    error: str = ""
    generation: Generation | None = None  # None if it was not asked, or did not answer
    groups: tuple[str, ...] = ()
    replacements: frozenset[str] = frozenset()  # provider ids of VMs that it started in our empty groups


@dataclass(frozen=True)
class NstanceFacts:
    problem: str = ""  # why there is no certificate to use
    issued: float = 0
    expiry: float = 0
    shards: Mapping[str, ShardFacts] = field(default_factory=dict)


@dataclass(frozen=True)
class LeaseAccess:
    """Where the plugin may patch Leases, and what should confine that."""

    everywhere: bool
    # Otherwise, by each namespace that has a Cluster of ours.
    namespaces: Mapping[str, bool] = field(default_factory=dict)
    missing_policies: tuple[str, ...] = ()


@dataclass
class Facts:
    now: float
    namespace: str = ""
    # Why each read that failed did.
    unread: list[str] = field(default_factory=list)

    installs: list[Install] | None = None
    operator_namespaces: list[str] = field(default_factory=list)
    stock_namespaces: list[str] = field(default_factory=list)
    config: Config | None = None
    config_source: str = ""
    config_problem: str = ""
    config_digest: str = ""  # only of a ConfigMap
    nstance: NstanceFacts | None = None

    # Name, and the CRD as we ship it, if we do.
    needed_crds: dict[str, Json | None] = field(default_factory=dict)
    # An empty one does not exist.
    crds: dict[str, Json | None] = field(default_factory=dict)
    account: str = ""
    # The kind and name of each admission object that ships with the role, and is not installed.
    missing_policies: list[str] = field(default_factory=list)
    denied: list[Permission] | None = None
    lease_access: LeaseAccess | None = None
    # Whether each object that the refusal of a bad stanza needs exists, by its kind and name.
    policy_parts: dict[str, bool | None] = field(default_factory=dict)
    # The allow lists that the plugin has published for that policy. An empty one does not exist.
    parameter_rules: Json | None = None

    services: list[Json] | None = None
    # By namespace and name. None could not be read; an empty one does not exist.
    secrets: dict[tuple[str, str], Json | None] = field(default_factory=dict)
    own_lease: Json | None = None
    stock_leases: list[Json] | None = None

    installation: str | None = None
    clusters: list[Json] | None = None
    records: list[Json] | None = None
    nodes: list[Json] | None = None
    pods: list[Json] | None = None
    claims: list[Json] | None = None
    poolers: list[Json] | None = None
    owner_secrets: dict[tuple[str, str], Json | None] = field(default_factory=dict)  # as `secrets`
    namespaces: list[Json] | None = None
    network_policies: list[Json] | None = None
    daemon_sets: list[Json] | None = None
    volumes: list[Json] | None = None
    csi_nodes: list[Json] | None = None
    pulls: list[Json] | None = None  # Events

    @property
    def install(self) -> Install | None:
        return self.installs[0] if self.installs else None
