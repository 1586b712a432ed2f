"""Groups: static ones from the shard's settings, overlaid with what clients have stored."""

import hashlib
from dataclasses import replace

import msgspec

from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.shardserver.refusal import Failure
from cnpg_nstance.shardserver.settings import ShardSettings, StaticGroup
from cnpg_nstance.shardserver.store import Store


def etag(value: object) -> str:
    return hashlib.md5(msgspec.json.encode(value, order="sorted"), usedforsecurity=False).hexdigest()


def _merge(base: GroupSettings | StaticGroup, change: GroupSettings) -> GroupSettings:
    return GroupSettings(
        template=change.template or base.template,
        size=change.size,
        instance_type=change.instance_type or base.instance_type,
        subnet_pool=change.subnet_pool or base.subnet_pool,
        vars={**base.vars, **change.vars},
    )


class Groups:
    def __init__(self, settings: ShardSettings, store: Store) -> None:
        self.settings = settings
        self._store = store
        stored = store.groups()
        # Groups that an old shard stored without checking. While one is left, nothing loads.
        self._poisoned = {
            name: group
            for name, group in stored.items()
            if settings.generation == "old" and group.template and group.template not in settings.templates
        }
        self._loaded = {name: group for name, group in stored.items() if name not in self._poisoned}

    def static(self, tenant: str, key: str) -> StaticGroup | None:
        return self.settings.groups.get(tenant, {}).get(key)

    def get(self, tenant: str, key: str) -> GroupSettings | None:
        stored, static = self._loaded.get((tenant, key)), self.static(tenant, key)
        return _merge(static, stored or GroupSettings(size=static.size)) if static else stored

    def names(self) -> list[tuple[str, str]]:
        """Each (tenant, key), in no useful order."""
        static = [(tenant, key) for tenant, groups in self.settings.groups.items() for key in groups]
        return list(dict.fromkeys([*reversed(self._loaded), *static]))

    def drain_timeout(self, tenant: str, key: str) -> float:
        static = self.static(tenant, key)
        if static and static.drain_timeout is not None:
            return static.drain_timeout
        return self.settings.drain_timeout

    def launch_hash(self, group: GroupSettings) -> str:
        """Changes when managed VMs must be rotated. Vars and size are not part of it."""
        template = self.settings.templates.get(group.template)
        if template is None:
            return ""
        instance_type = group.instance_type or template.instance_type
        subnet_pool = group.subnet_pool or template.subnet_pool
        return etag([instance_type, subnet_pool, template.kind, template.userdata])

    def upsert(self, tenant: str, key: str, change: GroupSettings) -> None:
        name = (tenant, key)
        stored = self._poisoned.get(name) or self._loaded.get(name)
        if static := self.static(tenant, key):
            repeated = self.settings.generation == "new" and change.template == static.template
            template = "" if repeated else change.template
            for what, value in (("template", template), ("subnet pool", change.subnet_pool)):
                if value:
                    raise Failure(f"cannot override {what} for static group {key} in tenant {tenant}")
        elif stored is None:
            if not change.template:
                raise Failure(f"template is required for new group in tenant {tenant}")
            change = replace(change, subnet_pool=change.subnet_pool or self._pool_of(change.template))
        if change.subnet_pool:
            self.check_pool(change.subnet_pool)

        group = _merge(stored or GroupSettings(), change)
        unknown = bool(group.template) and group.template not in self.settings.templates
        if unknown and self.settings.generation == "new":
            raise Failure(f"template {group.template} not found")
        self._store.put_group(tenant, key, group)
        if unknown:
            self._poisoned[name] = group
        self._load(name, group, cured=not unknown)

    def delete(self, tenant: str, key: str) -> None:
        self._store.drop_group(tenant, key)
        self._load((tenant, key), None, cured=True)

    def check_pool(self, pool: str) -> None:
        if pool in self.settings.reserved_subnet_pools:
            raise Failure(f'subnet pool ID "{pool}" is not allowed for external requests')
        if pool not in self.settings.subnet_pools:
            raise Failure(f'unknown subnet pool ID "{pool}"')

    def check_loadable(self) -> None:
        for (tenant, key), group in self._poisoned.items():
            raise Failure(f"group {key} in tenant {tenant}: template {group.template} not found")

    def _pool_of(self, template: str) -> str:
        if template not in self.settings.templates:
            raise Failure(f"template {template} not found")
        if not (pool := self.settings.templates[template].subnet_pool):
            raise Failure(f"template {template} has no subnet pool configured")
        return pool

    def _load(self, name: tuple[str, str], group: GroupSettings | None, *, cured: bool) -> None:
        if cured and name in self._poisoned:
            del self._poisoned[name]
            if not self._poisoned:
                # Writes that were stored, but reported as failed, now take effect.
                self._loaded = self._store.groups()
        self.check_loadable()
        if group is None:
            self._loaded.pop(name, None)
        else:
            self._loaded[name] = group
