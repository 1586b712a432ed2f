"""Kubernetes Events, sent in the background: losing one must never hold up real work."""

import asyncio
import logging
import time
from collections.abc import Callable

from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.resources import EVENTS, Json, Resource
from cnpg_nstance.text.values import format_time
from cnpg_nstance.text.wording import printable

log = logging.getLogger(__name__)

BACKLOG = 5000
REPEAT_SECONDS = 60
MESSAGE_LIMIT = 1000


class Events:
    def __init__(self, api: KubeApi, clock: Callable[[], float] = time.time) -> None:
        self._api = api
        self._clock = clock
        self._backlog: asyncio.Queue[Json] = asyncio.Queue(BACKLOG)
        self._recent: dict[tuple[str, ...], float] = {}

    def emit(
        self,
        kind: Resource,
        about: Meta,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        ending: str = "",
        occasion: str = "",
    ) -> None:
        """Queue an Event, unless the same one went out for the same occasion within the last minute.

        A long message is cut short, but its `ending` is kept.
        """
        now, key = self._clock(), (about.uid, reason, message, ending, occasion)
        ending = printable(ending)[: MESSAGE_LIMIT // 2]
        while self._recent and now - self._recent[oldest := next(iter(self._recent))] > REPEAT_SECONDS:
            del self._recent[oldest]
        if key in self._recent or self._backlog.full():
            return
        self._recent[key] = now
        self._backlog.put_nowait(
            {
                "metadata": {"namespace": about.namespace, "generateName": f"{about.name}."},
                "involvedObject": {
                    "apiVersion": kind.api_version,
                    "kind": kind.kind,
                    "namespace": about.namespace,
                    "name": about.name,
                    "uid": about.uid,
                },
                "type": "Warning" if warning else "Normal",
                "reason": printable(reason),
                "message": printable(message)[: MESSAGE_LIMIT - len(ending)] + ending,
                "source": {"component": "cnpg-nstance"},
                "firstTimestamp": format_time(now),
                "lastTimestamp": format_time(now),
                "count": 1,
            }
        )

    async def run(self) -> None:
        while True:
            event = await self._backlog.get()
            try:
                await self._api.create(EVENTS, event)
            except KubeError as error:
                log.debug("dropped Event %s: %s", event["reason"], error)
