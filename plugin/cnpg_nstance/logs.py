"""One JSON object per log line, naming the Cluster that it is about."""

import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cnpg_nstance.values import format_time
from cnpg_nstance.wording import printable

_cluster: ContextVar[tuple[str, str] | None] = ContextVar("cluster", default=None)


@contextmanager
def about_cluster(namespace: str, name: str) -> Iterator[None]:
    token = _cluster.set((namespace, name))
    try:
        yield
    except Exception as error:
        # It is logged further up, where the Cluster is no longer known.
        vars(error)["about_cluster"] = (namespace, name)
        raise
    finally:
        _cluster.reset(token)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(record.created, micro=True),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": printable(record.getMessage()),
        }
        if cluster := _cluster.get() or getattr(sys.exception(), "about_cluster", None):
            line["namespace"], line["cluster"] = cluster
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    # Libraries stay at warnings: their debug output can hold credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("cnpg_nstance").setLevel(level.upper())
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_error
    # gRPC's C library writes its own lines, in plain text. It reads this on first use.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def _log_thread_error(death: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("a thread failed", exc_info=death.exc_value)
