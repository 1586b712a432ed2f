"""A TCP proxy on loopback that can fail in the ways a network does."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._state = "up"
        self._open = []
        self._silent = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def down(self):
        """Ends every connection, new ones too."""
        with self._lock:
            self._state = "down"
            for each in self._open:
                _end(each)

    def hang(self):
        """Every connection, new ones too, stays open and never passes another byte."""
        with self._lock:
            self._state = "hanging"
            self._silent.update(self._open)

    def up(self):
        """New connections work. Those that hang go on hanging."""
        self._state = "up"

    def close(self):
        self.down()
        for each in (self._listener, *self._open):
            _end(each)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._lock:
                    if self._state == "down":
                        near.close()
                        continue
                    self._open.append(near)
                    if self._state == "up":
                        self._open.append(far := socket.create_connection(self._target))
                        for ends in ((near, far), (far, near)):
                            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                            threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(65536)) and source not in self._silent:
                sink.sendall(data)
        if source not in self._silent:
            _end(sink)


def _end(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
