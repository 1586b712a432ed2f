import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cnpg_nstance import names
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.errors import UserError
from tests.harness.hooks import DEADLINE, Operator, cluster, pod
from tests.harness.wait import wait_for


def answers(plugin_path):
    with Operator.over_socket(plugin_path) as operator:
        try:
            return operator.probe()
        except grpc.RpcError:
            return False


def test_a_stale_socket_is_replaced_and_nothing_else_is_left_for_the_operator_to_find(serve, plugin_path):
    with socket.socket(socket.AF_UNIX) as crashed:
        crashed.bind(str(plugin_path / names.PLUGIN))
    serve(plugin_path=plugin_path)
    assert answers(plugin_path)
    assert [each.name for each in plugin_path.iterdir()] == [names.PLUGIN]


def test_a_live_socket_is_not_taken(serve, plugin_path):
    serve(plugin_path=plugin_path)
    with pytest.raises(UserError, match="Another process"):
        serve(plugin_path=plugin_path)
    assert answers(plugin_path)


def test_a_file_in_the_sockets_place_is_kept(serve, plugin_path):
    (plugin_path / names.PLUGIN).write_text("mine")
    with pytest.raises(UserError, match="not a socket"):
        serve(plugin_path=plugin_path)
    assert (plugin_path / names.PLUGIN).read_text() == "mine"


def test_the_sockets_directory_is_made_and_may_have_any_name_that_fits(serve, plugin_path):
    serve(plugin_path=plugin_path / "a b%20?#")
    assert (plugin_path / "a b%20?#" / names.PLUGIN).is_socket()
    with pytest.raises(UserError, match="107 bytes"):
        serve(plugin_path=plugin_path / ("x" * 100))


def test_a_port_is_never_shared(serve, files, plugin_path):
    address = f"127.0.0.1:{serve(files).port}"
    with pytest.raises(UserError, match=address):
        serve(files, address, plugin_path=plugin_path)
    assert list(plugin_path.iterdir()) == []


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:99999", "https://127.0.0.1:1"])
def test_a_bad_address_is_named(serve, files, address):
    with pytest.raises(UserError, match="HOST:PORT"):
        serve(files, address)


def test_stop_finishes_the_call_in_flight(serve, controller, plugin_path):
    release = threading.Event()
    controller.answer = lambda: release.wait(DEADLINE) and Placement.READY
    server = serve(plugin_path=plugin_path)
    with Operator.over_socket(plugin_path) as operator, ThreadPoolExecutor() as threads:
        call = threads.submit(operator.patch, cluster(), pod())
        wait_for(lambda: controller.asked, "the call to arrive")
        stop = threads.submit(server.stop, DEADLINE)
        wait_for(lambda: not answers(plugin_path), "new calls to be refused")
        assert not stop.done()
        release.set()
        assert call.result()
        stop.result()


def test_health_watchers_hold_up_neither_hooks_nor_stop(serve, plugin_path):
    server = serve(plugin_path=plugin_path)
    with Operator.over_socket(plugin_path) as operator, ThreadPoolExecutor() as threads:
        health = health_pb2_grpc.HealthStub(operator.channel)
        watches = [health.Watch(health_pb2.HealthCheckRequest(), timeout=2 * DEADLINE) for _ in range(40)]
        assert {next(watch).status for watch in watches} == {health_pb2.HealthCheckResponse.SERVING}
        assert operator.probe()
        threads.submit(server.stop, 10 * DEADLINE).result(DEADLINE)
