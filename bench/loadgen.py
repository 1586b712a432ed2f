"""Calls gRPC methods with ready-made HTTP/2 frames, so that the load generator costs far less than a call."""

import socket
import ssl
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

from cnpg_nstance.certificates import SERVER_NAME, CertificateFiles

PROBE = "/cnpgi.identity.v1.Identity/Probe"
HOOK = "/cnpgi.operator_lifecycle.v1.OperatorLifecycle/LifecycleHook"

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_FRAME_SIZE = 16384


@dataclass(frozen=True)
class Target:
    port: int
    certificates: CertificateFiles


class CallFailed(Exception):
    pass


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


class Connection:
    """One call at a time, as on each of CloudNativePG's connections."""

    def __init__(self, target: Target) -> None:
        files = target.certificates
        tls = ssl.create_default_context(cafile=files.server_cert)
        tls.load_cert_chain(files.client_cert, files.client_key)
        tls.set_alpn_protocols(["h2"])
        plain = socket.create_connection(("127.0.0.1", target.port), timeout=30)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = tls.wrap_socket(plain, server_hostname=SERVER_NAME)
        self._reader = self._socket.makefile("rb")
        self._stream = -1
        self._window = 65535
        wide_open = _frame(_WINDOW, 0, 0, (2**31 - 1 - 65535).to_bytes(4))
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0) + wide_open)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def call(self, method: str, message: bytes) -> bytes:
        fields = {":method": "POST", ":scheme": "https", ":path": method, ":authority": SERVER_NAME}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        headers = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items()).encode()
        body = b"\0" + len(message).to_bytes(4) + message
        while self._window < len(body):
            self._read()
        self._window -= len(body)
        self._stream += 2
        frames = [_frame(_HEADERS, _END_HEADERS, self._stream, headers)]
        for at in range(0, len(body), _FRAME_SIZE):
            last = at + _FRAME_SIZE >= len(body)
            frames.append(_frame(_DATA, _END_STREAM * last, self._stream, body[at : at + _FRAME_SIZE]))
        self._socket.sendall(b"".join(frames))

        answer = b""
        while True:
            kind, flags, stream, payload = self._read()
            if stream == self._stream and kind == _DATA:
                answer += payload
            elif stream == self._stream and (kind == _RESET or (kind == _HEADERS and flags & _END_STREAM)):
                if not answer:  # an error comes as trailers alone
                    raise CallFailed(repr(payload))
                return answer[5:]

    def _read(self) -> tuple[int, int, int, bytes]:
        head = self._reader.read(9)
        if len(head) < 9:
            raise ConnectionResetError
        kind, flags, stream = struct.unpack(">BBI", head[3:])
        payload = self._reader.read(int.from_bytes(head[:3]))
        if kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._socket.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
        elif kind == _WINDOW and stream == 0:
            self._window += int.from_bytes(payload)
        return kind, flags, stream, payload


def saturate(target: Target, method: str, message: bytes, connections: int, seconds: float) -> list[float]:
    """Each call's duration, calling as fast as the server answers."""

    def hammer(connection: Connection) -> list[float]:
        durations = []
        end = time.perf_counter() + seconds
        while (started := time.perf_counter()) < end:
            connection.call(method, message)
            durations.append(time.perf_counter() - started)
        connection.close()
        return durations

    opened = [Connection(target) for _ in range(connections)]
    with ThreadPoolExecutor(connections) as threads:
        return [duration for durations in threads.map(hammer, opened) for duration in durations]


def sample(target: Target, message: bytes, stop: Event, seconds: float = 3600) -> tuple[list[float], int]:
    """Fifty hook calls a second until `stop`. Returns their durations, and how many failed."""
    connection, durations, failed = Connection(target), [], 0
    end = time.monotonic() + seconds
    while not stop.wait(0.02) and time.monotonic() < end:
        started = time.perf_counter()
        try:
            connection.call(HOOK, message)
        except (CallFailed, OSError):
            failed += 1
            connection = Connection(target)
        durations.append(time.perf_counter() - started)
    return durations, failed
