"""One JSON object per log line, naming the Cluster and the VM that it is about."""

import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from cnpg_nstance.text.values import format_time
from cnpg_nstance.text.wording import printable

_subject: ContextVar[dict[str, str] | None] = ContextVar("subject", default=None)


def about_cluster(namespace: str, name: str) -> AbstractContextManager[None]:
    return _about({"namespace": namespace, "cluster": name})


def about_vm(*instance_ids: str) -> AbstractContextManager[None]:
    """Only the first becomes a field of the line."""
    return _about({"vm": instance_ids[0]} if instance_ids else {})


@contextmanager
def _about(fields: dict[str, str]) -> Iterator[None]:
    subject = (_subject.get() or {}) | fields
    token = _subject.set(subject)
    try:
        yield
    except Exception as error:
        # It is logged further up, where its subject is no longer known.
        vars(error).setdefault("log_subject", subject)
        raise
    finally:
        _subject.reset(token)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(record.created, micro=True),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": printable(record.getMessage()),
        }
        line |= _subject.get() or getattr(sys.exception(), "log_subject", {})
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    # Libraries stay at warnings: their debug output can hold credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("cnpg_nstance").setLevel(level.upper())
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_error
    # gRPC's C library writes its own lines, in plain text. It reads this on first use.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def _log_thread_error(death: threading.ExceptHookArgs) -> None:
    logging.getLogger(__name__).error("a thread failed", exc_info=death.exc_value)
