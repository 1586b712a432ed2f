"""The gRPC server of the hooks. It has its own threads, so that no controller can hold up CloudNativePG."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2

from cnpg_nstance.cnpg.parameters import ParameterError
from cnpg_nstance.cnpg.payloads import PayloadError
from cnpg_nstance.cnpg.placement import Placements
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.hooks.services import Answer, Hooks, RestartHeld
from cnpg_nstance.hooks.unix_socket import claim_socket
from cnpg_nstance.hooks.watchdog import Watchdog
from cnpg_nstance.text.addresses import split_address
from cnpg_nstance.text.wording import quoted

if TYPE_CHECKING:
    from cnpg_nstance.hooks.tls import Certificates

log = logging.getLogger(__name__)

# Two objects of the 1.5 MiB that etcd stores at most fit into this.
MAX_REQUEST_BYTES = 4 << 20
# A call takes a millisecond, and CloudNativePG makes five at once: past either of these, one has stalled.
CALL_SECONDS = 10
_MOST_CALLS = 256
# Started only when needed. There are more than calls, so that stalled ones never hold them all.
_THREADS = _MOST_CALLS + 32
_OPTIONS = (("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_REQUEST_BYTES))


@dataclass(frozen=True)
class TlsListener:
    address: str
    server_cert: Path
    server_key: Path
    client_cert: Path  # the operator's own certificate, or the CA that issues it
    fallback_client_cert: Path | None = None  # its own, for as long as `client_cert` is unusable


class BadCertificate(UserError):
    """The listener can start once a file has been corrected."""


class HookServer:
    def __init__(
        self,
        config: Config | None,
        placements: Placements,
        *,
        tls: TlsListener | None = None,
        plugin_path: Path | None = None,
        observe: Callable[[str, float], None] | None = None,
        call_seconds: float = CALL_SECONDS,
    ) -> None:
        """`observe` gets each CNPG-I call's method name and seconds, on the thread that served it."""
        self._hooks = Hooks(config, placements)
        self._tls = tls
        self._plugin_path = plugin_path
        self._observe = observe
        self._certificates: Certificates | None = None
        self._server: grpc.Server | None = None
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="hook")
        self._watchdog = Watchdog(call_seconds, _MOST_CALLS)
        self._health = health.HealthServicer()
        self._health_watchers: set[grpc.ServicerContext] = set()
        self.port: int | None = None  # of the TLS listener, once started

    def start(self) -> None:
        """Returns once calls are answered. Raises UserError for a bad file or a busy address."""
        if self._tls:
            # Imported here: the sidecar, whose start the operator waits for, needs no cryptography.
            from cnpg_nstance.hooks.tls import Certificates

            # gRPC has no setting for the TLS version, but this leaves TLS 1.2 without a usable cipher. It is
            # read once, on a process's first use of gRPC, so each call is checked as well.
            os.environ["GRPC_SSL_CIPHER_SUITES"] = "ECDHE-PSK-CHACHA20-POLY1305"
            tls = self._tls
            try:
                self._certificates = Certificates(
                    tls.server_cert, tls.server_key, tls.client_cert, tls.fallback_client_cert
                )
            except UserError as error:
                raise BadCertificate(str(error)) from None
        server = grpc.server(self._threads, options=_OPTIONS)
        self._add_services(server)
        with contextlib.ExitStack() as stack:
            socket_path = self._plugin_path and stack.enter_context(claim_socket(self._plugin_path))
            if self._tls and self._certificates:
                self.port = _listen(server, self._tls.address, self._certificates.credentials())
            if socket_path:
                try:
                    server.add_insecure_port(f"unix:{quote(os.fsencode(socket_path))}")
                except RuntimeError:
                    raise UserError(
                        f"Cannot make the socket {socket_path}. Is its directory writable?"
                    ) from None
            server.start()
        self._watchdog.start()
        self._server = server

    def stop(self, grace: float) -> None:
        """Takes no new call, and blocks until those in flight are done or `grace` seconds have passed."""
        server, self._server = self._server, None
        if server is None:
            return
        self._health.enter_graceful_shutdown()
        stopped = server.stop(grace)
        for watcher in self._health_watchers.copy():
            watcher.cancel()  # a health watch never ends by itself
        stopped.wait()
        self._watchdog.stop()
        self._threads.shutdown(wait=False)

    def use(self, config: Config) -> None:
        self._hooks.config = config

    def certificate_expiry(self) -> dict[str, float]:
        """When the "server" and the trusted "client" certificate expire, in Unix time. Empty without TLS."""
        return self._certificates.expiry() if self._certificates else {}

    def _add_services(self, server: grpc.Server) -> None:
        services: dict[str, dict[str, grpc.RpcMethodHandler[Any, Any]]] = {
            service: {rpc: self._handler(rpc, answer) for rpc, answer in answers.items()}
            for service, answers in self._hooks.services().items()
        }
        for service in services:
            self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        services[health.SERVICE_NAME] = self._health_handlers()
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(service, handlers)
                for service, handlers in services.items()
            ]
        )

    def _handler(self, rpc: str, answer: Answer) -> "grpc.RpcMethodHandler[bytes, bytes]":
        def handle(request: bytes, context: grpc.ServicerContext) -> bytes:
            started = time.perf_counter()
            try:
                return answer(request)
            except (PayloadError, ParameterError, DecodeError) as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except RestartHeld as error:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            finally:
                self._record(rpc, time.perf_counter() - started)

        return grpc.stream_unary_rpc_method_handler(self._guarded(handle))

    def _health_handlers(self) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        def watch(request: health_pb2.HealthCheckRequest, context: grpc.ServicerContext, send: Any) -> Any:
            self._health_watchers.add(context)
            if not context.add_callback(lambda: self._health_watchers.discard(context)):
                self._health_watchers.discard(context)
            return self._health.Watch(request, context, send)

        # As in gRPC's own servicer: an open watch then holds none of the hooks' threads.
        guarded_watch = self._guarded(watch)
        vars(guarded_watch)["experimental_non_blocking"] = True
        codec = (health_pb2.HealthCheckRequest.FromString, health_pb2.HealthCheckResponse.SerializeToString)
        return {
            "Check": grpc.stream_unary_rpc_method_handler(self._guarded(self._health.Check), *codec),
            "Watch": grpc.stream_stream_rpc_method_handler(guarded_watch, *codec),
        }

    def _guarded(self, handle: Callable[..., Any]) -> Callable[..., Any]:
        """Takes a call's one request as a stream, which is the same on the wire.

        gRPC shows us a unary call only once its request is whole: too late to end one that stalls.
        """

        def guarded(requests: Iterator[Any], context: grpc.ServicerContext, *rest: Any) -> Any:
            self._watchdog.watch(context)
            try:
                self._require_tls_13(context)
                if (request := next(requests, None)) is None:
                    context.abort(grpc.StatusCode.UNIMPLEMENTED, "The call needs one request message.")
                return handle(request, context, *rest)
            finally:
                self._watchdog.forget(context)

        return guarded

    def _require_tls_13(self, context: grpc.ServicerContext) -> None:
        if self._tls:
            peer: Mapping[str, object] = context.auth_context()
            if "x509_pem_cert" in peer and peer.get("ssl_tls_version") != [b"TLSv1.3"]:
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "TLS 1.3 is required.")

    def _record(self, rpc: str, seconds: float) -> None:
        try:
            if self._observe:
                self._observe(rpc, seconds)
        except Exception:
            log.exception("Could not record the time of a %s call", rpc)


def _listen(server: grpc.Server, address: str, credentials: grpc.ServerCredentials) -> int:
    try:
        host, port = split_address(address)
    except ValueError:
        raise UserError(f"--server-address must be HOST:PORT or :PORT, not {quoted(address)}.") from None
    try:
        return server.add_secure_port(address if host else f"[::]:{port}", credentials)
    except RuntimeError:
        raise UserError(
            f"Cannot listen on {address}: the port is in use, or the host is not this one. "
            "Choose another --server-address."
        ) from None
