"""What a check has to say."""

from dataclasses import dataclass
from enum import StrEnum

from cnpg_nstance.kube.resources import Json


class Level(StrEnum):
    OK = "ok"
    WARNING = "warn"
    FAILURE = "FAIL"


@dataclass(frozen=True)
class Finding:
    level: Level
    message: str
    fix: str = ""
    manifest: Json | None = None  # applying it is the fix


def ok(message: str) -> Finding:
    return Finding(Level.OK, message)


def warning(message: str, fix: str) -> Finding:
    return Finding(Level.WARNING, message, fix)


def failure(message: str, fix: str, manifest: Json | None = None) -> Finding:
    return Finding(Level.FAILURE, message, fix, manifest)
