"""Hook inputs shaped like CloudNativePG's, and clients for a hook server."""

import json
import subprocess

import grpc

from cnpg_nstance import names
from cnpg_nstance.certificates import SERVER_NAME
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.config.model import Config, Defaults, ShardConfig
from cnpg_nstance.sandbox.tools import fetch
from cnpg_nstance.wire import cnpgi_identity_pb2 as identity
from cnpg_nstance.wire import cnpgi_identity_pb2_grpc, cnpgi_lifecycle_pb2_grpc, cnpgi_reconciler_pb2_grpc
from cnpg_nstance.wire import cnpgi_lifecycle_pb2 as lifecycle
from cnpg_nstance.wire import cnpgi_reconciler_pb2 as reconciler
from tests.harness.paths import ROOT

UID = "3f0a9d52-61c7-4b8e-a1d4-27c95be0f613"
CONFIG = Config(
    "prod",
    "db",
    {"a": ShardConfig("127.0.0.1:1", "127.0.0.1:2", "a")},
    defaults=Defaults(template="postgres"),
)
DEADLINE = 60


def cluster(parameters=None, *, status=None, **spec):
    stanza = {"name": names.PLUGIN, "parameters": parameters}
    return {
        "apiVersion": "postgresql.cnpg.io/v1",
        "kind": "Cluster",
        "metadata": {"name": "ledger", "namespace": "bank", "uid": UID},
        "spec": {"instances": 3, "plugins": [{"name": "backup.example"}, stanza], **spec},
        "status": status or {},
    }


def pod(main="postgres", **spec):
    container = {
        "name": main,
        "image": "postgres",
        "volumeMounts": [{"name": "pgdata", "mountPath": "/data"}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": "ledger-1",
            "labels": {"cnpg.io/cluster": "ledger", "cnpg.io/instanceName": "ledger-1"},
        },
        "spec": {
            "containers": [{"name": "exporter", "image": "exporter"}, container],
            "volumes": [{"name": "pgdata", "persistentVolumeClaim": {"claimName": "ledger-1"}}],
            **spec,
        },
    }


def job(role="join", **spec):
    template = pod(role, restartPolicy="Never", **spec)
    labels = template["metadata"]["labels"] | {"cnpg.io/jobRole": role}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": f"ledger-1-{role}", "labels": labels},
        "spec": {"template": {"metadata": {"labels": labels}, "spec": template["spec"]}},
    }


def pod_spec(workload):
    return workload["spec"]["template"]["spec"] if workload["kind"] == "Job" else workload["spec"]


def encoded(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


class Controller:
    """Stands where the controller does: `answer` is a Placement, or a function that gives one."""

    def __init__(self):
        self.answer = Placement.WAITING
        self.asked = []
        self.woken = []
        self.shares = {}  # by instance

    def placement(self, *instance):
        self.asked.append(instance)
        return self.answer() if callable(self.answer) else self.answer

    def wake(self, namespace, cluster):
        self.woken.append((namespace, cluster))

    def share(self, namespace, cluster, instance):
        return self.shares.get(instance)

    def hold_pass(self, config, cluster):
        return 0

    def hold_restart(self, config, cluster, pod):
        return None


class Operator:
    """Calls the hooks over one connection of its own."""

    OPTIONS = (("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0))

    def __init__(self, channel):
        self.channel = channel
        self._identity = cnpgi_identity_pb2_grpc.IdentityStub(channel)
        self._lifecycle = cnpgi_lifecycle_pb2_grpc.OperatorLifecycleStub(channel)
        self._reconciler = cnpgi_reconciler_pb2_grpc.ReconcilerHooksStub(channel)

    @classmethod
    def over_socket(cls, directory):
        return cls(grpc.insecure_channel(f"unix:{directory}/{names.PLUGIN}", cls.OPTIONS))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def probe(self):
        return self._identity.Probe(identity.ProbeRequest(), timeout=DEADLINE).ready

    def patch(self, cluster, target, verb="CREATE"):
        request = lifecycle.OperatorLifecycleRequest(
            operation_type={"type": f"TYPE_{verb}"},
            cluster_definition=encoded(cluster),
            object_definition=encoded(target),
        )
        patch = self._lifecycle.LifecycleHook(request, timeout=DEADLINE).json_patch
        return json.loads(patch) if patch else None

    def reconcile(self, rpc, cluster, resource=None):
        request = reconciler.ReconcilerHooksRequest(
            cluster_definition=encoded(cluster), resource_definition=encoded(resource or cluster)
        )
        result = getattr(self._reconciler, rpc)(request, timeout=DEADLINE)
        return result.Behavior.Name(result.behavior).removeprefix("BEHAVIOR_")


def grpcurl(target, rpc, request=None, *, proto=None):
    """Calls with a Go client, as CloudNativePG is. `target` is the flags and address."""
    protos = [proto] if proto else sorted((ROOT / "proto").glob("cnpgi_*.proto"))
    sources = [flag for each in protos for flag in ("-import-path", each.parent, "-proto", each.name)]
    result = subprocess.run(
        [fetch("grpcurl==1.9.3") / "grpcurl", *sources, "-connect-timeout=30", "-d", "@", *target, rpc],
        input=json.dumps(request or {}),
        capture_output=True,
        text=True,
        env={},
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def tls_target(port, trusted, cert, key):
    return ["-cacert", trusted, "-servername", SERVER_NAME, "-cert", cert, "-key", key, f"127.0.0.1:{port}"]
