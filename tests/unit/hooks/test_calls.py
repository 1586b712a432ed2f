"""Pre and Post, bad payloads, and every call from a Go client."""

import base64
import json

import grpc
import jsonpatch
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cnpg_nstance import __version__, names
from cnpg_nstance.hooks.server import MAX_REQUEST_BYTES
from tests.harness.hooks import DEADLINE, Operator, cluster, encoded, grpcurl, job, pod, tls_target

BAD = {"instancetype": "large"}
INVALID = grpc.StatusCode.INVALID_ARGUMENT
LIFECYCLE = "cnpgi.operator_lifecycle.v1.OperatorLifecycle"
RECONCILER = "cnpgi.reconciler.v1.ReconcilerHooks"
FUZZ = settings(
    derandomize=True, max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def status_of(call, *arguments):
    try:
        call(*arguments)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("rpc", ["Pre", "Post"])
def test_reconciler_hooks_continue_and_wake(operator, controller, rpc):
    assert operator.reconcile(rpc, cluster()) == "CONTINUE"
    assert controller.woken == [("bank", "ledger")]


def test_pre_refuses_bad_parameters_of_a_cluster_that_never_started(operator):
    new = cluster(BAD, status={"conditions": [{"type": "Initialized", "status": "False"}]})
    with pytest.raises(grpc.RpcError, match="instanceType") as refusal:
        operator.reconcile("Pre", new)
    assert refusal.value.code() == INVALID
    assert operator.reconcile("Post", new) == "CONTINUE"
    assert operator.reconcile("Pre", new, {"kind": "Backup"}) == "CONTINUE"
    new["spec"]["plugins"][1]["enabled"] = False
    assert operator.reconcile("Pre", new) == "CONTINUE"


@pytest.mark.parametrize("parameters", [BAD, {"shards": ["a"]}])
@pytest.mark.parametrize(
    "status",
    [
        {"targetPrimary": "ledger-1"},
        {"latestGeneratedNode": 1},
        {"conditions": [{"type": "Initialized", "status": "True", "reason": "Done"}]},
    ],
)
def test_pre_never_holds_up_a_cluster_that_has_started(operator, parameters, status):
    assert operator.reconcile("Pre", cluster(parameters, status=status)) == "CONTINUE"


def test_a_broken_controller_or_metric_fails_no_hook(serve, controller, plugin_path):
    observed = []

    def observe(rpc, seconds):
        observed.append((rpc, seconds > 0))
        raise RuntimeError

    controller.woken = None
    serve(plugin_path=plugin_path, observe=observe)
    with Operator.over_socket(plugin_path) as operator:
        assert operator.reconcile("Pre", cluster()) == "CONTINUE"
        assert operator.patch(cluster(), pod())
    assert observed == [("Pre", True), ("LifecycleHook", True)]


@pytest.mark.parametrize(
    "payload",
    [b"", b"{", b"null", b"[]", b"{}", b"\xff\xfe", b'{"kind":"Pod"}', b'{"x":' + b"[" * 200_000],
    ids=lambda payload: repr(payload[:16]),
)
def test_a_malformed_payload_is_invalid_and_the_server_carries_on(operator, payload):
    assert status_of(operator.patch, payload, pod()) == INVALID
    assert status_of(operator.patch, cluster(), payload) == INVALID
    assert status_of(operator.reconcile, "Pre", payload) == INVALID
    assert operator.patch(cluster(), pod())


@pytest.mark.parametrize("message", [b"", b"\xff\xff\xff"])
@pytest.mark.parametrize("rpc", [f"/{LIFECYCLE}/LifecycleHook", f"/{RECONCILER}/Pre", f"/{RECONCILER}/Post"])
def test_a_malformed_message_is_invalid(operator, rpc, message):
    assert status_of(operator.channel.unary_unary(rpc), message, DEADLINE) == INVALID


def test_an_oversized_payload_is_refused(operator):
    assert (
        status_of(operator.patch, cluster(), b" " * MAX_REQUEST_BYTES) == grpc.StatusCode.RESOURCE_EXHAUSTED
    )
    assert operator.patch(cluster(description="x" * 1_500_000), pod(unknown=["x" * 1_500_000]))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=3,
)


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@FUZZ
@given(st.sampled_from([pod, job]), st.data())
def test_any_wrong_value_is_invalid_or_gives_a_patch_that_applies(operator, make, data):
    pair = json.loads(encoded([cluster({"template": "x"}), make(tolerations=[{}], nodeSelector={"a": "b"})]))
    parent, key = data.draw(st.sampled_from(list(slots(pair))))
    parent[key] = data.draw(JSON)
    assert status_of(operator.reconcile, "Pre", pair[0]) in (grpc.StatusCode.OK, INVALID)
    if status_of(operator.patch, *pair) != INVALID:
        result = jsonpatch.apply_patch(pair[1], operator.patch(*pair) or [])
        assert operator.patch(pair[0], result) is None


@FUZZ
@given(st.integers(0, 400), st.integers(0, 8), st.binary(max_size=8))
def test_any_damaged_bytes_are_answered(operator, at, length, damage):
    whole = [encoded(cluster()), encoded(pod())]
    damaged = [each[:at] + damage + each[at + length :] for each in whole]
    assert status_of(operator.patch, damaged[0], whole[1]) in (grpc.StatusCode.OK, INVALID)
    assert status_of(operator.patch, whole[0], damaged[1]) in (grpc.StatusCode.OK, INVALID)


@pytest.mark.parametrize("transport", ["mtls", "socket"])
def test_a_go_client_completes_every_call(serve, files, plugin_path, tmp_path, transport):
    port = serve(files, plugin_path=plugin_path).port
    target = {
        "mtls": tls_target(port, files.server_cert, files.client_cert, files.client_key),
        "socket": ["-plaintext", f"unix://{plugin_path / names.PLUGIN}"],
    }[transport]
    of, target_pod = (base64.b64encode(encoded(each)).decode() for each in (cluster(), pod()))

    metadata = grpcurl(target, "cnpgi.identity.v1.Identity/GetPluginMetadata")
    assert (metadata["name"], metadata["version"]) == ("cnpg.nstance.dev", __version__)
    assert grpcurl(target, "cnpgi.identity.v1.Identity/GetPluginCapabilities")["capabilities"] == [
        {"service": {"type": "TYPE_LIFECYCLE_SERVICE"}},
        {"service": {"type": "TYPE_RECONCILER_HOOKS"}},
    ]
    assert grpcurl(target, "cnpgi.identity.v1.Identity/Probe") == {"ready": True}
    assert grpcurl(target, f"{LIFECYCLE}/GetCapabilities")["lifecycleCapabilities"] == [
        {"kind": "Pod", "operationTypes": [{"type": "TYPE_CREATE"}, {"type": "TYPE_EVALUATE"}]},
        {"group": "batch", "kind": "Job", "operationTypes": [{"type": "TYPE_CREATE"}]},
    ]
    request = {
        "operationType": {"type": "TYPE_CREATE"},
        "clusterDefinition": of,
        "objectDefinition": target_pod,
    }
    patch = base64.b64decode(grpcurl(target, f"{LIFECYCLE}/LifecycleHook", request)["jsonPatch"])
    assert jsonpatch.apply_patch(pod(), patch.decode())["spec"]["schedulingGates"] == [{"name": names.GATE}]
    assert grpcurl(target, f"{RECONCILER}/GetCapabilities")["reconcilerCapabilities"] == [
        {"kind": "KIND_CLUSTER"},
        {"kind": "KIND_BACKUP"},
    ]
    for rpc in ("Pre", "Post"):
        request = {"clusterDefinition": of, "resourceDefinition": of}
        assert grpcurl(target, f"{RECONCILER}/{rpc}", request) == {"behavior": "BEHAVIOR_CONTINUE"}
    health = tmp_path / "health.proto"
    health.write_text(
        'syntax = "proto3"; package grpc.health.v1; message Ask {} message Told { int32 status = 1; }'
        "service Health { rpc Check(Ask) returns (Told); }"
    )
    assert grpcurl(target, "grpc.health.v1.Health/Check", proto=health) == {"status": 1}
