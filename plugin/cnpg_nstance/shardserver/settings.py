"""A shard's own configuration, which its clients can neither read nor change. Durations are seconds."""

import re
from pathlib import Path

import msgspec

from cnpg_nstance.errors import UserError
from cnpg_nstance.nstance.types import Generation
from cnpg_nstance.text.documents import read_documents
from cnpg_nstance.text.typed import with_types

_KEY = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def key_problem(text: str) -> str | None:
    """Why `text` cannot name a group, tenant, shard or subnet pool."""
    if len(text) > 32:
        return "must be at most 32 characters"
    if not _KEY.fullmatch(text):
        return "must be lower-case letters and digits, with single hyphens between them"
    return None


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Template(_Section, frozen=True):
    instance_type: str = "small"
    subnet_pool: str = "default"
    vars: dict[str, str] = {}
    # The prefix of the ids that the shard mints.
    kind: str = "knd"
    # Never run. Changing it, or the kind, rotates the template's managed VMs.
    userdata: str = ""


class StaticGroup(_Section, frozen=True):
    template: str
    size: int = 0
    instance_type: str = ""
    subnet_pool: str = ""
    vars: dict[str, str] = {}
    drain_timeout: float | None = None


class ShardSettings(_Section, frozen=True):
    shard: str = "zone-a"
    cluster_id: str = "sandbox"
    generation: Generation = "new"
    cluster_leader: bool = True
    templates: dict[str, Template] = msgspec.field(default_factory=lambda: {"postgres": Template()})
    subnet_pools: tuple[str, ...] = ("default",)
    # Pools that static groups may use, and clients may not ask for.
    reserved_subnet_pools: tuple[str, ...] = ()
    # By tenant, then key.
    groups: dict[str, dict[str, StaticGroup]] = {}
    vars: dict[str, str] = {}
    drain_timeout: float = 300
    # None gives a day at registration and a year at renewal.
    certificate_lifetime: float | None = None
    eligible_age: float | None = None
    forced_age: float | None = None
    ondemand_age: float | None = None
    collect_every: float = 120
    # How long a create may go without a provider id, and a VM without its agent.
    registration_timeout: float = 300
    # How long a deleted instance's id stays taken.
    purge_after: float = 1800

    def __post_init__(self) -> None:
        keys = [key for groups in self.groups.values() for key in groups]
        for name in (self.shard, *self.subnet_pools, *self.reserved_subnet_pools, *self.groups, *keys):
            if problem := key_problem(name):
                raise ValueError(f"the name {name!r} {problem}")
        for name, template in self.templates.items():
            if not re.fullmatch("[a-z]{3}", template.kind):
                raise ValueError(f"templates.{name}.kind must be three lower-case letters")
        for tenant, groups in self.groups.items():
            for key, group in groups.items():
                if group.template not in self.templates:
                    raise ValueError(f"groups.{tenant}.{key} names the unknown template {group.template!r}")
        if self.collect_every <= 0:
            raise ValueError("collect_every must be above 0")


def load_settings(path: Path) -> ShardSettings:
    settings = with_types(next(iter(read_documents(path)), {}), lambda keys: "vars" in keys)
    try:
        return msgspec.convert(settings, ShardSettings)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not a valid shard config: {error}") from None
