"""`demo`: a sandbox in a temporary folder, for as long as the story takes."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.transport import connect
from cnpg_nstance.sandbox import tools
from cnpg_nstance.sandbox.demo_display import Display
from cnpg_nstance.sandbox.demo_story import Story
from cnpg_nstance.sandbox.folder import Folder
from cnpg_nstance.sandbox.processes import Child, Children

_STOP_SECONDS = 30


def run() -> bool:
    """False if it was interrupted. Raises UserError if a step fails, and then keeps the logs."""
    display = Display()
    display.say("Starting a sandbox. Real: Kubernetes' control plane and the plugin.")
    display.say("Simulated: the Nstance shards, their VMs, CloudNativePG and PostgreSQL.")
    try:
        tools.fetch(*tools.KUBERNETES)  # here, where its progress bar can be seen
        asyncio.run(_in_a_sandbox(display))
    except (KeyboardInterrupt, asyncio.CancelledError):
        return False
    return True


async def _in_a_sandbox(display: Display) -> None:
    task = asyncio.current_task()
    assert task is not None
    # Through the loop, so that a second Ctrl-C cannot cut the clean-up short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    folder, failed = Folder(Path(tempfile.mkdtemp(prefix="cnpg-nstance-demo-"))), False
    try:
        with closing(Children(folder.root)) as children:
            argv = [sys.executable, "-P", "-m", "cnpg_nstance", "sandbox", "up", f"--dir={folder.root}"]
            await _tell_in(children.start("sandbox", argv), folder, display)
    except (UserError, KubeError) as error:
        failed = True
        raise UserError(f"{error}\nThe demo failed. Its logs are in {folder.root}.") from None
    finally:
        shutil.rmtree(folder.state if failed else folder.root, ignore_errors=True)


async def _tell_in(sandbox: Child, folder: Folder, display: Display) -> None:
    try:
        while not folder.summary.exists():  # it gives up by itself if it cannot start
            sandbox.check()
            await asyncio.sleep(0.1)
        async with connect(json.loads(folder.summary.read_text())["kubeconfig"]) as api:
            await Story(api, folder.root, display).tell()
    except (UserError, KubeError):
        sandbox.check()  # its end would be the real cause
        raise
    finally:
        sandbox.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            sandbox.process.wait(_STOP_SECONDS)
