"""Child processes that cannot outlive their parent."""

import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from cnpg_nstance.errors import UserError

LOOPBACK = "127.0.0.1"
START_TIMEOUT = 240.0


class PortTaken(UserError):
    """Another process took a port between our choosing it and the child's binding it: start again."""


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@dataclass(frozen=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def check(self) -> None:
        """Raises if it has exited."""
        if self.process.poll() is None:
            return
        tail = "\n".join(self.output().splitlines()[-8:])
        kind = PortTaken if "address already in use" in tail.lower() else UserError
        raise kind(f"{self.name} exited with status {self.process.returncode}. {self.log} ends:\n{tail}")

    def wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise self.too_slow()
            time.sleep(0.05)

    def too_slow(self) -> UserError:
        return UserError(f"{self.name} was not ready after {START_TIMEOUT:.0f} s. See {self.log}.")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Children:
    """A process group of its own, led by a shell that kills the group when our pipe to it closes.

    The kernel closes the pipe however we end, so not even SIGKILL leaves a child behind.
    """

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._children: list[Child] = []
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "read -r line; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )

    def start(
        self,
        name: str,
        argv: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Child:
        log = self._logs / f"{name}.log"
        with log.open("ab") as output:
            try:
                process = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                    cwd=cwd,
                    process_group=self._leader.pid,
                )
            except OSError as error:
                raise UserError(f"Cannot run {argv[0]}: {error.strerror}.") from None
        self._children.append(Child(name, process, log))
        return self._children[-1]

    def check(self, but: str) -> None:
        for child in self._children:
            if child.name != but:
                child.check()

    def kill(self, *names: str) -> None:
        for child in self._children:
            if child.name in names:
                child.kill()

    def close(self) -> None:
        for child in reversed(self._children):
            child.kill()
        self._leader.communicate()
