"""The object from which the admission policy reads the config's allow lists."""

import asyncio
import json

import pytest

from cnpg_nstance import names
from cnpg_nstance.config.model import Allow
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import PARAMETER_RULES
from cnpg_nstance.serve.admission_rules import POLL_SECONDS, keep_published, rules_of
from tests.harness.virtual.fleet import reconfigure
from tests.harness.virtual.script import holds_for, on_virtual_clock, until, within

KEY = (PARAMETER_RULES, "", names.PARAMETER_RULES)


class Publisher:
    """`keep_published` over a transport that lists its writes, and answers `refusals` by method."""

    def __init__(self, stage, refusals=None):
        self._stage, self.refusals, self.writes = stage, refusals or {}, []
        self.task = asyncio.create_task(keep_published(KubeApi(self), lambda: stage.config))

    async def request(self, method, *rest):
        if method in self.refusals:
            return self.refusals[method], json.dumps({"message": "no"}).encode()
        self.writes += [method] * (method != "GET")
        return await self._stage.server.request(method, *rest)

    def is_current(self):
        return (self._stage.store.get(*KEY) or {}).get("spec") == rules_of(self._stage.config)


@on_virtual_clock()
async def test_it_is_written_only_when_it_is_missing_or_differs(stage):
    first = Publisher(stage)
    await until(first.is_current, "the rules")
    first.task.cancel()
    second = Publisher(stage)
    assert await holds_for(300, lambda: not second.writes)

    stage.store.patch(*KEY, {"spec": {"shards": ["other"]}})
    assert await within(POLL_SECONDS + 1, second.is_current) is not None
    stage.store.delete(*KEY)
    assert await within(POLL_SECONDS + 1, second.is_current) is not None
    reconfigure(stage, allow=Allow(instance_types=("small",)))
    assert await within(POLL_SECONDS + 1, second.is_current) is not None
    assert (first.writes, second.writes) == (["POST"], ["PUT", "POST", "PUT"])


@pytest.mark.parametrize("refusals", [{"GET": 403}, {"GET": 404}, {"POST": 403}, {"GET": 503}], ids=str)
@on_virtual_clock()
async def test_a_missing_permission_or_crd_is_logged_once_and_outlasted(stage, caplog, refusals):
    publisher = Publisher(stage, refusals)
    assert await holds_for(300, lambda: not publisher.task.done() and not publisher.is_current())
    assert caplog.text.count("cannot publish") == 1
    publisher.refusals = {}
    await until(publisher.is_current, "the rules")
