"""Kubernetes failures, typed by what the caller does about them."""

import re
from typing import NamedTuple

# How the API server words a refusal by RBAC, unlike one by a webhook or a quota.
_BY_RBAC = re.compile(r'cannot (\w+) resource "([\w/]+)"')


class Permission(NamedTuple):
    verb: str
    resource: str


class KubeError(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def missing_permission(self) -> Permission | None:
        found = _BY_RBAC.search(str(self)) if self.status == 403 else None
        return Permission(*found.groups()) if found else None


class Unavailable(KubeError):
    """No usable answer. A write may or may not have happened: read again, later."""


class NotFound(KubeError):
    """The object, or its whole kind, is not there."""


class Conflict(KubeError):
    """It exists already, or changed since we read it: read again and decide again."""


class Expired(KubeError):
    """A watch or a paged list fell too far behind: list again."""


class Throttled(KubeError):
    """Not now, as when a disruption budget refuses an eviction: ask again later."""


class Refused(KubeError):
    """Forbidden or invalid. It stays so until a person changes something."""


def error_for(status: int, message: str) -> KubeError:
    known = {401: Unavailable, 404: NotFound, 409: Conflict, 410: Expired, 429: Throttled}
    return known.get(status, Refused if 400 <= status < 500 else Unavailable)(message, status)
