"""Claims the path of the sidecar's socket. gRPC itself would unlink a socket that is in use."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from cnpg_nstance import names
from cnpg_nstance.errors import UserError

_MAX_PATH_BYTES = 107


@contextlib.contextmanager
def claim_socket(directory: Path) -> Iterator[Path]:
    """Yields a path that nothing listens on, and keeps other copies of the plugin off it meanwhile."""
    path = directory.absolute() / names.PLUGIN
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise UserError(
            f"{path} is over the {_MAX_PATH_BYTES} bytes of a socket's path. Shorten --plugin-path."
        )
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # No lock file: CloudNativePG takes every entry of this directory for a plugin.
            lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            _remove_if_stale(path)
        except OSError as error:
            raise UserError(f"Cannot make the socket {path}: {error.strerror}.") from None
        yield path


def _remove_if_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise UserError(f"{path} exists and is not a socket. Remove it, or choose another --plugin-path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            path.unlink(missing_ok=True)
            return
        except BlockingIOError:
            pass  # its backlog is full, so it is alive
    raise UserError(f"Another process is serving {path}. Stop it, or choose another --plugin-path.")
