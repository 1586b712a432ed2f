"""PostgreSQL's settings in a Cluster: which of them take a restart, and what their values mean."""

import hashlib
import re

import msgspec

from cnpg_nstance.kube.resources import Json

# A standby needs at least its primary's value. So when one is lowered, the primary restarts first, in place.
# These are PostgreSQL's defaults, or CloudNativePG's where it has one.
HOT_STANDBY = {
    "max_connections": 100,
    "max_locks_per_transaction": 64,
    "max_prepared_transactions": 0,
    "max_wal_senders": 10,
    "max_worker_processes": 32,
}
# The others that PostgreSQL reads only as it starts, less those that CloudNativePG lets nobody set.
_AT_START = re.compile(
    r"shared_buffers|wal_(buffers|decode_buffer_size|level|log_hints)|huge_page(s|_size)"
    r"|(dynamic_)?shared_memory_type|min_dynamic_shared_memory|(superuser_)?reserved_connections"
    r"|max_(files_per_process|replication_slots|active_replication_origins|logical_replication_workers"
    r"|pred_locks_per_transaction|notify_queue_pages)|autovacuum_(worker_slots|(multixact_)?freeze_max_age)"
    r"|(commit_timestamp|multixact_member|multixact_offset|notify|serializable|(sub)?transaction)_buffers"
    r"|track_(activity_query_size|commit_timestamp)|io_(method|max_concurrency|max_combine_limit)"
    r"|autovacuum_max_workers|old_snapshot_threshold|pg_stat_statements\.max"
)
# CloudNativePG preloads each of these once a setting of it is there. Their settings reload.
_MANAGED_EXTENSIONS = ("auto_explain", "pg_failover_slots", "pg_stat_statements", "pgaudit")
_MEMORY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(B|kB|MB|GB|TB|)\s*")
_BYTES = {"B": 1, "kB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30, "TB": 1 << 40, "": 8192}


def settings_of(spec: Json) -> dict[str, str]:
    found = (spec.get("postgresql") or {}).get("parameters") or {}
    return {name.lower(): str(value) for name, value in found.items()}


def read_at_start(spec: Json) -> dict[str, str]:
    """The settings whose change takes a restart. One of an extension that we do not know may, too."""
    settings, found = settings_of(spec), {}
    libraries = {*((spec.get("postgresql") or {}).get("shared_preload_libraries") or ())}
    for name, value in settings.items():
        extension = name.partition(".")[0] if "." in name else ""
        if extension in _MANAGED_EXTENSIONS:
            libraries.add(extension)
        if name in HOT_STANDBY or _AT_START.fullmatch(name) or extension not in ("", *_MANAGED_EXTENSIONS):
            found[name] = value
    return found | ({"shared_preload_libraries": ",".join(sorted(libraries))} if libraries else {})


def digest(spec: Json) -> str:
    """Of those settings. Empty if there is none."""
    found = read_at_start(spec)
    return hashlib.sha256(msgspec.json.encode(found, order="sorted")).hexdigest()[:12] if found else ""


def lowered(old: Json, new: Json) -> list[str]:
    """The hot-standby settings that are lower in the new spec."""
    before, after = settings_of(old), settings_of(new)
    return [
        name
        for name, default in HOT_STANDBY.items()
        if whole_number(after.get(name), default) < whole_number(before.get(name), default)
    ]


def whole_number(text: str | None, default: int) -> int:
    return int(found[1]) if (found := re.fullmatch(r"\s*([0-9]{1,9})\s*", text or "")) else default


def buffer_bytes(text: str) -> int:
    """Of a value of shared_buffers, where a bare number counts pages. Zero if it is no such value."""
    return int(float(found[1]) * _BYTES[found[2]]) if (found := _MEMORY.fullmatch(text)) else 0
