"""The sandbox's folder. It may hold the user's files too, which we never touch."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cnpg_nstance.errors import UserError

_LOGS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "audit", "operator", "plugin")
# A socket's whole path holds about 100 bytes.
_LONGEST_SOCKET_FOLDER = 60


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.summary = self.root / "sandbox.json"
        self.config = self.root / "config.yaml"
        self.logs = self.root / "logs"
        self.state = self.root / ".sandbox" / "state"
        # Held while a sandbox runs, and proof that the other files are an earlier sandbox's.
        self._lock = self.state.parent / "lock"

    @property
    def control_socket(self) -> Path:
        return (self.state / "run").resolve() / "control"

    @property
    def plugin_sockets(self) -> Path:
        return (self.state / "run").resolve() / "plugins"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Starts empty. Afterwards only the logs and the config remain."""
        with ExitStack() as stack:
            try:
                self._claim(stack)
            except OSError as error:
                raise UserError(f"Cannot use {error.filename or self.root}: {error.strerror}.") from None
            yield

    def _claim(self, stack: ExitStack) -> None:
        files = [self.summary, self.config, *(self.logs / f"{name}.log" for name in _LOGS)]
        if not self._lock.exists() and (found := [each for each in (*files, self.state) if each.exists()]):
            raise UserError(f"{found[0]} is not a sandbox's, and would be overwritten. Choose another --dir.")
        self._lock.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            fcntl.flock(stack.enter_context(self._lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"A sandbox is running in {self.root}. Stop it, or choose another --dir."
            ) from None
        for file in files:
            file.unlink(missing_ok=True)
        shutil.rmtree(self.state, ignore_errors=True)
        self.logs.mkdir(exist_ok=True)
        self.state.mkdir()
        stack.callback(shutil.rmtree, self.state, ignore_errors=True)
        stack.callback(self.summary.unlink, missing_ok=True)
        run = self.state / "run"
        if len(bytes(run)) > _LONGEST_SOCKET_FOLDER:
            run.symlink_to(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandbox-")))
        self.plugin_sockets.mkdir(parents=True)
