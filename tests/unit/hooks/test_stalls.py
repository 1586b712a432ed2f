"""Calls whose request never arrives."""

import threading

import grpc
import pytest

from tests.harness.hooks import DEADLINE, Operator, cluster, pod

RPCS = (
    "/cnpgi.operator_lifecycle.v1.OperatorLifecycle/LifecycleHook",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
)


@pytest.fixture
def stall():
    """Opens a call and sends only its headers."""
    test_over = threading.Event()
    yield lambda client, rpc: client.channel.stream_unary(rpc).future(iter(test_over.wait, True))
    test_over.set()


def test_more_stalled_calls_than_threads_hold_up_no_hook(serve, plugin_path, stall):
    serve(plugin_path=plugin_path, call_seconds=10 * DEADLINE)
    with Operator.over_socket(plugin_path) as client:
        stalled = [stall(client, rpc) for rpc in RPCS * 130]
        assert client.patch(cluster(), pod())  # on the same connection, so it arrives after them
        assert not stalled[-1].done()


def test_stalled_calls_are_ended(serve, plugin_path, stall, caplog):
    serve(plugin_path=plugin_path, call_seconds=0.2)
    with Operator.over_socket(plugin_path) as client:
        stalled = [stall(client, rpc) for rpc in RPCS]
        assert {call.exception(DEADLINE).code() for call in stalled} == {grpc.StatusCode.CANCELLED}
    assert "ERROR" not in caplog.text


@pytest.mark.parametrize("rpc", RPCS)
def test_a_call_that_ends_without_a_request_is_refused(operator, rpc):
    call = operator.channel.stream_unary(rpc).future(iter(()))
    assert call.exception(DEADLINE).code() == grpc.StatusCode.UNIMPLEMENTED
