"""A whole real stack, put together. Its cloud and watches run on an event loop in a thread of their own."""

import asyncio
import logging
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cnpg_nstance.kube.transport import connect
from cnpg_nstance.sandbox.objects import name_of, node_of, ready
from tests.e2e.host import assets
from tests.e2e.host.outer import REPORTS, RUN
from tests.e2e.stack import install
from tests.e2e.stack.cloud import ZONES, Cloud
from tests.e2e.stack.controlplane import control_plane
from tests.e2e.stack.network import free_network
from tests.e2e.stack.storage import Storage
from tests.e2e.stack.timeline import Timeline
from tests.e2e.stack.vm import Site
from tests.e2e.stack.watches import Watches
from tests.harness.wait import wait_for

BOOT_SECONDS = 20
# For any one wait. A single smart shutdown takes 180 s.
PATIENCE_SECONDS = 480


@contextmanager
def real_stack(name, plugin=install.service, boot_seconds=BOOT_SECONDS):
    """`plugin` is one of the ways in `install`. The timeline and the logs stay in REPORTS, under `name`."""
    logs = REPORTS / name
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    with ExitStack() as parts:
        handler = logging.FileHandler(logs / "stack.log")
        logging.root.addHandler(handler)
        parts.callback(logging.root.removeHandler, handler)
        prepared = assets.prepared()
        network = parts.enter_context(free_network(prepared.node_root))
        state = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="", dir=RUN)))
        plane, apiserver = parts.enter_context(control_plane(prepared, network, state, logs))
        stack = Stack(Site(prepared, network, plane.kubeconfig, state, logs), plane, apiserver)
        parts.callback(stack.timeline.sort)
        parts.enter_context(stack.running(boot_seconds))
        stack.set_up(plugin)
        yield stack


class Stack:
    def __init__(self, site, plane, apiserver):
        self.assets, self.state, self.logs = site.assets, site.state, site.logs
        self.kube, self.kubectl, self.kubeconfig = plane.kube, plane.run_kubectl, plane.kubeconfig
        self.timeline = Timeline(site.logs)
        self.cloud = self.watches = None
        # The first has the operator and the clients, and no test takes it away.
        self.workers = []
        self._site, self._apiserver = site, apiserver
        self._ended = Future()

    @contextmanager
    def running(self, boot_seconds):
        started = threading.Event()

        def run():
            try:
                self._ended.set_result(asyncio.run(self._run(boot_seconds, started)))
            except Exception as error:
                self._ended.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self.wait(started.is_set, "the shards")
        try:
            yield
        finally:
            if not self._ended.done():
                self._loop.call_soon_threadsafe(self._stop.set)
            self._ended.result()

    def set_up(self, plugin):
        first = self.add_worker(ZONES[0])
        install.operator(self)
        self.wait(lambda: any(map(node_of, self.watches.pods.values())), "the operator's pod to be placed")
        self.kubectl("cordon", first.name)
        # Without the plugin, three instances need three ordinary Nodes. Two are enough for its replicas.
        for zone in ZONES if plugin is install.without_plugin else ZONES[1:]:
            self.add_worker(zone)
        self.wait(self._workers_are_ready, "the ordinary Nodes")
        plugin(self)
        install.await_rollout(self, install.OPERATOR)

    def call(self, coroutine):
        """Runs one of the cloud's methods."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def wait(self, condition, what, timeout=PATIENCE_SECONDS):
        def checked():
            if self._ended.done():
                self._ended.result()  # a part of the stack has failed
            return condition()

        return wait_for(checked, what, timeout, longest_pause=0.2)

    def happens_within(self, seconds, condition):
        """For what may never happen, where that is a result and no error."""
        deadline = time.monotonic() + seconds
        self.wait(lambda: condition() or time.monotonic() > deadline, "the time to pass")
        return bool(condition())

    def stall_api_server(self, seconds):
        """No request gets an answer meanwhile."""
        self._apiserver.send_signal(signal.SIGSTOP)
        try:
            time.sleep(seconds)  # the length of the fault, and no wait for anything
        finally:
            self._apiserver.send_signal(signal.SIGCONT)

    def add_worker(self, zone):
        self.workers.append(self.call(self.cloud.add_worker(zone)))
        return self.workers[-1]

    def _workers_are_ready(self):
        up = {name_of(node) for node in self.watches.nodes.values() if ready(node)}
        return up >= {vm.name for vm in self.workers}

    async def _run(self, boot_seconds, started):
        self._loop, self._stop, tasks = asyncio.get_running_loop(), asyncio.Event(), []
        async with connect(self.kubeconfig) as api, asyncio.TaskGroup() as group:

            def spawn(coroutine):
                tasks.append(group.create_task(coroutine))
                return tasks[-1]

            self.watches = Watches(api)
            self.timeline.follow(self.watches)
            self.cloud = Cloud(self._site, self.watches, self.timeline, spawn, boot_seconds)
            storage = Storage(api, self.watches, self.cloud)
            spawn(self.watches.run())
            spawn(storage.run())
            await storage.add_classes()
            async with self.cloud.running():
                started.set()
                await self._stop.wait()
            for task in tasks:
                task.cancel()
