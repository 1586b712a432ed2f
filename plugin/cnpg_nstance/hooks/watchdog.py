"""Ends stalled calls. gRPC gives a call a thread when its headers arrive, and waits for the rest for ever."""

import logging
import threading
import time

import grpc

log = logging.getLogger(__name__)


class Watchdog:
    """Cancels a call that has lasted `seconds`, and the oldest call when more than `most_calls` are open."""

    def __init__(self, seconds: float, most_calls: int) -> None:
        self._seconds = seconds
        self._most_calls = most_calls
        self._deadlines: dict[grpc.ServicerContext, float] = {}  # oldest first
        self._cancelled = 0  # since the last warning
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="hook-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def watch(self, call: grpc.ServicerContext) -> None:
        with self._lock:
            self._deadlines[call] = time.monotonic() + self._seconds
            if len(self._deadlines) > self._most_calls:
                self._cancel(next(iter(self._deadlines)))

    def forget(self, call: grpc.ServicerContext) -> None:
        with self._lock:
            self._deadlines.pop(call, None)

    def _run(self) -> None:
        while not self._stopping.wait(self._seconds / 10):
            with self._lock:
                now = time.monotonic()
                for call in [call for call, deadline in self._deadlines.items() if deadline <= now]:
                    self._cancel(call)
                cancelled, self._cancelled = self._cancelled, 0
            if cancelled:
                log.warning("Cancelled %d stalled hook calls: check the network to the operator", cancelled)

    def _cancel(self, call: grpc.ServicerContext) -> None:
        del self._deadlines[call]
        self._cancelled += 1
        call.cancel()
