"""CloudNativePG's own `manager` program."""

import os
import socket
from pathlib import Path

from cnpg_nstance import names
from cnpg_nstance.sandbox import pki
from cnpg_nstance.sandbox.controlplane import NAMESPACE, ControlPlane
from cnpg_nstance.sandbox.folder import Folder
from cnpg_nstance.sandbox.processes import Child, free_ports
from cnpg_nstance.sandbox.statusports import ARCHITECTURE


def start_manager(
    program: Path, plane: ControlPlane, folder: Folder, other_plugins: tuple[Path, ...]
) -> Child:
    home = folder.state / "manager"
    (home / "operator").mkdir(parents=True)
    # It only hashes this file, to tell whether instances need a newer instance manager.
    (home / "operator" / f"manager_{ARCHITECTURE}").write_text("simulated")
    pki.write_server_pair(home / "apiserver.crt", home / "apiserver.key")
    # It learns the plugins' names from this folder once, so they must be there before any plugin is.
    if not (ours := folder.plugin_sockets / names.PLUGIN).exists():
        with socket.socket(socket.AF_UNIX) as placeholder:
            placeholder.bind(os.fspath(ours))
    for path in other_plugins:
        (folder.plugin_sockets / path.name).symlink_to(path)
    env = {
        "KUBECONFIG": os.fspath(plane.kubeconfig),
        "OPERATOR_NAMESPACE": NAMESPACE,
        "WEBHOOK_CERT_DIR": os.fspath(home),
        "PLUGIN_SOCKET_DIR": os.fspath(folder.plugin_sockets),
    }
    flags = ["--metrics-bind-address=0", f"--webhook-port={free_ports(1)[0]}"]
    return plane.children.start("operator", [program, "controller", *flags], env=env, cwd=home)


def manager_ready(manager: Child) -> bool:
    lines = manager.output().splitlines()
    return any("Starting workers" in line and '"controller":"cluster"' in line for line in lines)
