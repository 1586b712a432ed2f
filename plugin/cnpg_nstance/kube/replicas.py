"""Storage systems that keep volumes' data on the Nodes, and say in custom resources on which."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from cnpg_nstance.kube.resources import Json, Resource

LONGHORN = "driver.longhorn.io"
MAYASTOR = "io.openebs.csi-mayastor"


class Store(Struct, frozen=True, gc=False):
    """A replica, or a pool of them."""

    name: str
    node: str  # empty if it has no data on any Node


@dataclass(frozen=True)
class Catalog:
    driver: str
    resource: Resource
    read: Callable[[Json], Store]


def _read_replica(obj: Json) -> Store:
    """A failed one counts too: Longhorn salvages a volume from those."""
    return Store(obj["metadata"]["name"], obj.get("spec", {}).get("nodeID", ""))


def _read_pool(obj: Json) -> Store:
    """A pool that is not online reports no use, whatever it holds."""
    status = obj.get("status") or {}
    empty = status.get("used") == 0 and status.get("pool_status") == "Online"
    return Store(obj["metadata"]["name"], "" if empty else obj.get("spec", {}).get("node", ""))


CATALOGS = (
    Catalog(LONGHORN, Resource("longhorn.io/v1beta2", "Replica", "replicas"), _read_replica),
    Catalog(MAYASTOR, Resource("openebs.io/v1beta3", "DiskPool", "diskpools"), _read_pool),
    Catalog(MAYASTOR, Resource("openebs.io/v1beta2", "DiskPool", "diskpools"), _read_pool),
)
