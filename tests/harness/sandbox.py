"""A running `sandbox up --no-plugin`, with the plugin's process and every fault in the test's hands."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import yaml

from cnpg_nstance import names
from cnpg_nstance.kube.merge_patch import merged
from cnpg_nstance.sandbox import control
from cnpg_nstance.sandbox.folder import Folder
from cnpg_nstance.sandbox.processes import START_TIMEOUT, Children
from cnpg_nstance.wire import cnpgi_identity_pb2 as identity
from cnpg_nstance.wire import cnpgi_identity_pb2_grpc, cnpgi_lifecycle_pb2_grpc, cnpgi_reconciler_pb2_grpc
from cnpg_nstance.wire import cnpgi_lifecycle_pb2 as lifecycle
from cnpg_nstance.wire import cnpgi_reconciler_pb2 as reconciler
from tests.harness.kube import Plane
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for

COMMAND = (sys.executable, "-m", "cnpg_nstance")
MANAGER = os.environ.get("CNPG_MANAGER")
# Sorts before ours, so its patches come first.
SECOND_PLUGIN = "archiver.test.example"
# Commands get no other part of our environment, but must run the source that is under test.
_SOURCE = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}


class Sandbox(Plane):
    """A context manager. `flags` go to `sandbox up`; `folder` must be new or an earlier sandbox's.

    One that is `as_shipped` is started by the real command, and so has no second plugin and fewer levers.
    """

    def __init__(self, folder, *flags, operator=MANAGER, with_plugin=False, as_shipped=False):
        self.folder = Folder(Path(folder))
        self.folder.root.mkdir(parents=True, exist_ok=True)
        self.plugin = None
        self.plugin_log = self.folder.logs / "plugin.log"
        # Both operators know SECOND_PLUGIN by this socket. A test serves on it when it wants to.
        self.second_plugin_socket = Path(tempfile.mkdtemp(prefix="second-")) / SECOND_PLUGIN
        for_tests = (sys.executable, "-m", "tests.harness.sandbox_up", self.second_plugin_socket)
        self._up = (*COMMAND, "sandbox", "up") if as_shipped else for_tests
        self._flags = list(flags)
        self._flags += [f"--operator={operator}"] if operator else []
        self._flags += [] if with_plugin else ["--no-plugin"]

    def __enter__(self):
        self._own = Children(self.folder.root)
        self._plugins = Children(self.folder.logs)
        self.up = self._own.start("sandbox", [*self._up, f"--dir={self.folder.root}", *self._flags], cwd=ROOT)
        try:
            earlier = self.up.output().count("is ready")
            self.up.wait_until(lambda: self.up.output().count("is ready") > earlier)
        except BaseException:
            self.__exit__()
            raise
        summary = json.loads(self.folder.summary.read_text())
        self.plugin_command = summary["plugin_command"]
        super().__init__(
            Path(summary["kubeconfig"]),
            Path(self.plugin_command[self.plugin_command.index("--kubeconfig") + 1]),
            Path(summary["kubectl"]),
            self.folder.logs / "audit.log",
        )
        return self

    def __exit__(self, *_):
        with closing(self._own):
            self._plugins.close()
            self.up.process.terminate()
            self.up.process.wait(60)
        shutil.rmtree(self.second_plugin_socket.parent)

    # The plugin

    def start_plugin(self, *flags, config=None, env=None, wait=True):
        """`config` is merged into the sandbox's, and None in it removes a key. Returns the process."""
        assert not self.plugin_running, "stop the running plugin first"
        argv = [*self.plugin_command, *flags]
        if config:
            changed = self.folder.state / "test-config.yaml"
            changed.write_text(yaml.safe_dump(merged(yaml.safe_load(self.folder.config.read_text()), config)))
            argv[argv.index("--config") + 1] = changed
        child = self._plugins.start("plugin", argv, env=_SOURCE | (env or {}), cwd=Path("/"))
        self.plugin = child.process
        if wait:
            child.wait_until(self.plugin_answers)
        return self.plugin

    def stop_plugin(self, how=signal.SIGTERM):
        """Returns its exit status, or None if none was started."""
        if self.plugin:
            self.plugin.send_signal(how)
            return self.plugin.wait(START_TIMEOUT)
        return None

    def kill_plugin(self):
        self.stop_plugin(signal.SIGKILL)

    def restart_plugin(self, *flags, **options):
        self.stop_plugin()
        return self.start_plugin(*flags, **options)

    def ensure_plugin(self):
        """Leaves a plugin running with the sandbox's own config and flags."""
        if not self.plugin_running or self.plugin.args != self.plugin_command:
            self.restart_plugin()

    @property
    def plugin_running(self):
        return self.plugin is not None and self.plugin.poll() is None

    def plugin_answers(self):
        socket = self.folder.plugin_sockets / names.PLUGIN
        with grpc.insecure_channel(f"unix:{socket}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
            try:
                cnpgi_identity_pb2_grpc.IdentityStub(channel).Probe(identity.ProbeRequest(), timeout=5)
            except grpc.RpcError:
                return False
        return True

    @contextmanager
    def second_plugin(self, patch=lambda obj: []):
        """Serves SECOND_PLUGIN for the length of the block, and yields it."""
        plugin = SecondPlugin(patch)
        with ThreadPoolExecutor(4) as threads:
            server = grpc.server(threads)
            cnpgi_identity_pb2_grpc.add_IdentityServicer_to_server(plugin, server)
            cnpgi_lifecycle_pb2_grpc.add_OperatorLifecycleServicer_to_server(plugin, server)
            cnpgi_reconciler_pb2_grpc.add_ReconcilerHooksServicer_to_server(plugin, server)
            server.add_insecure_port(f"unix:{self.second_plugin_socket}")
            server.start()
            try:
                yield plugin
            finally:
                server.stop(None).wait()

    def run(self, *args):
        """Runs `cnpg-nstance ARGS` as the admin, and returns the finished process."""
        env = _SOURCE | {"KUBECONFIG": str(self.kubeconfig)}
        return subprocess.run([*COMMAND, *map(str, args)], env=env, capture_output=True, text=True)

    # The cloud and the shards

    def vms(self):
        return self._ask("vms")

    def ledger(self):
        """Every VM ever launched, as the fields of `simulated.cloud.Vm` and `node`."""
        return self._ask("ledger")

    def shard_calls(self):
        """{shard, rpc, subject, time, tenant}, oldest first. The subject is an instance id or group key."""
        return self._ask("calls")

    def groups(self):
        return self._ask("groups")

    def drain(self, *nodes, deadline=300):
        """A spot notice: the cloud takes the VM at the deadline."""
        self._ask("drain", nodes=nodes, deadline=deadline)

    def kill(self, node):
        self._ask("kill", node=node)

    def wait_for_node(self, instance_id):
        def node():
            return next((vm["node"] for vm in self.vms() if vm["instance_id"] == instance_id), "")

        return wait_for(node, f"the Node of {instance_id}")

    # Clients of a Cluster

    def connect(self, namespace, cluster, **clients):
        """Takes the fields of `simulated.clients.Clients`. With none, all clients leave."""
        self._ask("connect", namespace=namespace, cluster=cluster, clients=clients)

    def set_lag(self, namespace, cluster, instance, seconds):
        self._ask("lag", namespace=namespace, cluster=cluster, instance=instance, seconds=seconds)

    def tally(self, namespace, cluster):
        """The fields of `simulated.clients.Tally`."""
        return self._ask("tally", namespace=namespace, cluster=cluster)

    # Faults

    def set_fault(self, name, scope, on):
        """`cnpg_nstance.sandbox.faults` lists the names and the scopes."""
        self._ask("fault", name=name, scope=scope, on=on)

    @contextmanager
    def fault(self, name, scope="*"):
        self.set_fault(name, scope, True)
        try:
            yield
        finally:
            self.set_fault(name, scope, False)

    def set_shard(self, name, state):
        """The state is up, down, frozen or failover."""
        self._ask("shard", name=name, state=state)

    @contextmanager
    def shard(self, name, state):
        self.set_shard(name, state)
        try:
            yield
        finally:
            self.set_shard(name, "up")

    def skip_delays(self, *steps):
        self._ask("skip_delays", steps=steps)

    def _ask(self, action, **arguments):
        return control.ask(self.folder.root, action, **arguments)


class SecondPlugin:
    """Answers Pod CREATE and EVALUATE and Job CREATE with the JSON patch `patch(object)`."""

    def __init__(self, patch):
        self.patch = patch
        # Pre fails with this text.
        self.refusal = ""
        self.calls = []

    def GetPluginMetadata(self, request, context):
        return identity.GetPluginMetadataResponse(name=SECOND_PLUGIN, version="1")

    def GetPluginCapabilities(self, request, context):
        services = ("TYPE_LIFECYCLE_SERVICE", "TYPE_RECONCILER_HOOKS")
        return identity.GetPluginCapabilitiesResponse(
            capabilities=[{"service": {"type": s}} for s in services]
        )

    def Probe(self, request, context):
        return identity.ProbeResponse(ready=True)

    def GetCapabilities(self, request, context):
        if isinstance(request, reconciler.ReconcilerHooksCapabilitiesRequest):
            return reconciler.ReconcilerHooksCapabilitiesResult(
                reconciler_capabilities=[{"kind": "KIND_CLUSTER"}]
            )
        create, evaluate = {"type": "TYPE_CREATE"}, {"type": "TYPE_EVALUATE"}
        return lifecycle.OperatorLifecycleCapabilitiesResponse(
            lifecycle_capabilities=[
                {"kind": "Pod", "operation_types": [create, evaluate]},
                {"group": "batch", "kind": "Job", "operation_types": [create]},
            ]
        )

    def LifecycleHook(self, request, context):
        obj = json.loads(request.object_definition)
        verb = lifecycle.OperatorOperationType.Type.Name(request.operation_type.type).removeprefix("TYPE_")
        self.calls.append((verb, obj["kind"], obj["metadata"]["name"]))
        patch = self.patch(obj)
        return lifecycle.OperatorLifecycleResponse(json_patch=json.dumps(patch).encode() if patch else b"")

    def Pre(self, request, context):
        if self.refusal:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, self.refusal)
        return self.Post(request, context)

    def Post(self, request, context):
        return reconciler.ReconcilerHooksResult(behavior="BEHAVIOR_CONTINUE")
