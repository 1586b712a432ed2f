"""Everything that a run needs from the network, fetched before it is cut off from it."""

import os
from pathlib import Path

import msgspec

from cnpg_nstance.sandbox.tools import KUBERNETES, fetch
from tests.e2e.host import images
from tests.e2e.host.debian import root_with

VARIABLE = "CNPG_NSTANCE_E2E"
_NODE_PACKAGES = ("containerd", "runc", "containernetworking-plugins", "iptables", "iproute2", "mount")


class Assets(msgspec.Struct, frozen=True):
    """Paths, but for the images' names."""

    kubernetes: str
    coredns: str
    helm: str
    node_root: str
    image_store: str
    operator_manifest: str
    postgres_image: str
    postgres_root: str
    # Empty without PGBOUNCER.
    pgbouncer_image: str


def prepare():
    manager, manifest = (Path(os.environ[name]).resolve() for name in ("CNPG_MANAGER", "CNPG_MANIFEST"))
    operator = images.operator(manager, manifest)
    program = os.environ.get("PGBOUNCER")
    optional = [images.pgbouncer(Path(program).resolve())] if program else []
    node_root = root_with("debian-node", *_NODE_PACKAGES)
    postgres, postgres_image = images.postgres()
    store = images.store(node_root, [images.pause(), operator, postgres, images.plugin(), *optional])
    return Assets(
        kubernetes=str(fetch(*KUBERNETES)),
        coredns=str(fetch("coredns==1.8.4") / "coredns"),
        helm=str(fetch("kubernetes-helm==3.19.0") / "helm"),
        node_root=str(node_root),
        image_store=str(store),
        operator_manifest=str(manifest),
        postgres_image=postgres_image,
        postgres_root=str(images.postgres_root()),
        pgbouncer_image=images.PGBOUNCER if program else "",
    )


def prepared():
    """Inside the outer namespace, what `prepare` returned outside it."""
    return msgspec.json.decode(os.environ[VARIABLE], type=Assets)
