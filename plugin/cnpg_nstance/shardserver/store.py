"""The shard's SQLite database. Every write is committed before it returns."""

import sqlite3
from pathlib import Path

import msgspec

from cnpg_nstance.errors import UserError
from cnpg_nstance.nstance.types import GroupSettings

SCHEMA_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE instances (
    id TEXT PRIMARY KEY, group_key TEXT NOT NULL, deleted INTEGER NOT NULL, body BLOB NOT NULL
);
CREATE INDEX instances_by_group ON instances (group_key, deleted);
CREATE TABLE groups (tenant TEXT, key TEXT, body BLOB NOT NULL, PRIMARY KEY (tenant, key));
CREATE TABLE nonces (digest TEXT PRIMARY KEY, public_key BLOB NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class Instance(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    group: str
    on_demand: bool
    created_at: float
    # Of the settings whose change rotates a managed VM.
    launch_hash: str = ""
    provider_id: str = ""
    # What the provider last said to a health check, or "missing".
    state: str = ""
    agent_registered: bool = False
    drain_started_at: float | None = None
    delete_at: float | None = None
    deleted_at: float | None = None


class Store:
    def __init__(self, path: Path | None = None) -> None:
        try:
            self._db = sqlite3.connect(path or ":memory:", isolation_level=None, timeout=0)
            # Two shards on one database would undo each other's work.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._db.execute("PRAGMA journal_mode = WAL")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            hint = " Is another shard using it?" if "locked" in str(error) else ""
            raise UserError(f"Cannot open the shard's database {path}: {error}.{hint}") from None
        if version > SCHEMA_VERSION:
            self._db.close()
            raise UserError(f"{path} was written by a later release (schema {version}). Upgrade to open it.")

    def close(self) -> None:
        self._db.close()

    def insert(self, instance: Instance) -> bool:
        """False if the id is taken, even by a deleted instance."""
        row = (instance.id, instance.group, msgspec.json.encode(instance))
        return self._db.execute("INSERT OR IGNORE INTO instances VALUES (?, ?, 0, ?)", row).rowcount == 1

    def update(self, instance_id: str, **changes: object) -> Instance | None:
        """Change a live instance, if it still is one."""
        if (instance := self.instance(instance_id)) is None:
            return None
        instance = msgspec.structs.replace(instance, **changes)
        row = (instance.deleted_at is not None, msgspec.json.encode(instance), instance_id)
        self._db.execute("UPDATE instances SET deleted = ?, body = ? WHERE id = ?", row)
        return instance

    def purge(self, instance_id: str) -> None:
        self._db.execute("DELETE FROM instances WHERE id = ?", (instance_id,))

    def instance(self, instance_id: str) -> Instance | None:
        return next(iter(self._select("NOT deleted AND id = ?", instance_id)), None)

    def instances(self, group: str | None = None) -> list[Instance]:
        """Live ones, oldest first."""
        if group is None:
            return self._select("NOT deleted")
        return self._select("deleted = 0 AND group_key = ?", group)

    def deleted_instances(self) -> list[Instance]:
        return self._select("deleted")

    def _select(self, condition: str, *values: str) -> list[Instance]:
        rows = self._db.execute(f"SELECT body FROM instances WHERE {condition} ORDER BY rowid", values)
        return [msgspec.json.decode(body, type=Instance) for (body,) in rows]

    def groups(self) -> dict[tuple[str, str], GroupSettings]:
        rows = self._db.execute("SELECT tenant, key, body FROM groups")
        return {(tenant, key): msgspec.json.decode(body, type=GroupSettings) for tenant, key, body in rows}

    def put_group(self, tenant: str, key: str, settings: GroupSettings) -> None:
        row = (tenant, key, msgspec.json.encode(settings))
        self._db.execute("INSERT OR REPLACE INTO groups VALUES (?, ?, ?)", row)

    def drop_group(self, tenant: str, key: str) -> None:
        self._db.execute("DELETE FROM groups WHERE tenant = ? AND key = ?", (tenant, key))

    def use_nonce(self, digest: str, public_key: bytes) -> bytes | None:
        """Return the key that used this nonce before, if one has."""
        row = self._db.execute("SELECT public_key FROM nonces WHERE digest = ?", (digest,)).fetchone()
        if row:
            return bytes(row[0])
        self._db.execute("INSERT INTO nonces VALUES (?, ?)", (digest, public_key))
        return None
