"""The settings that each simulated server has started with, and a primary's restart in place."""

import re

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.text.values import parse_quantity

# A sample of those that take a restart, with their defaults.
_AT_START = {"shared_buffers": "128MB", "max_connections": "100", "wal_buffers": "-1"}


class Settings:
    def __init__(self) -> None:
        self.restarting = ""
        """The UID of the pod whose server is shutting down, to start again in place."""
        self._started_with: dict[str, dict[str, str]] = {}  # by pod UID

    def note_running(self, uids: set[str], cluster: Json) -> None:
        self._started_with = {uid: self._started_with.get(uid) or _wanted(cluster) for uid in uids}

    def is_pending(self, uid: str, cluster: Json) -> bool:
        return self._started_with.get(uid) not in (None, _wanted(cluster))

    def is_decreased(self, uid: str, cluster: Json) -> bool:
        running, wanted = self._started_with.get(uid), _wanted(cluster)
        return running is not None and int(wanted["max_connections"]) < int(running["max_connections"])

    def can_run(self, uid: str, cluster: Json, node: Json | None) -> bool:
        """A server does not start with more buffers than its Node has memory."""
        size = re.fullmatch(r"(\d+)([MG])B", _wanted(cluster)["shared_buffers"])
        memory = (node or {}).get("status", {}).get("allocatable", {}).get("memory")
        fits = not (size and memory) or parse_quantity(f"{size[1]}{size[2]}i") <= parse_quantity(memory)
        return fits or uid in self._started_with


def _wanted(cluster: Json) -> dict[str, str]:
    own = cluster["spec"].get("postgresql", {}).get("parameters") or {}
    return {name: own.get(name, default) for name, default in _AT_START.items()}
