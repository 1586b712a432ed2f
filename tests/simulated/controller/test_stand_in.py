"""A replica that cannot manage VMs holds the Lease only to say why, and only until a better one comes."""

import asyncio

from cnpg_nstance import names
from cnpg_nstance.commands.plugin_state import read_leader
from cnpg_nstance.kube.lease import ACT_SECONDS, Lease, new_identity
from cnpg_nstance.serve.lease_note import Report
from tests.harness.virtual.script import until
from tests.harness.virtual.story import story


class Contender:
    def __init__(self, stage, *, stand_in):
        self.lease = Lease(stage.api, "default", names.LEASE, new_identity(), stage.clock)
        self.lease.stand_in, self.terms = stand_in, 0
        self.task = asyncio.create_task(self.lease.lead(self._act))

    async def _act(self):
        self.terms += 1


@story()
async def test_a_stand_in_leaves_a_free_lease_to_a_replica_that_can_work(stage):
    hindered = Contender(stage, stand_in=True)
    await asyncio.sleep(1.5)
    able = Contender(stage, stand_in=False)
    await asyncio.sleep(60)
    assert (hindered.terms, able.terms, able.lease.held()) == (0, 1, True)


@story()
async def test_a_stand_in_is_relieved_only_by_a_better_one_and_never_acts_beside_it(stage):
    first, second = Contender(stage, stand_in=True), Contender(stage, stand_in=True)
    await asyncio.sleep(60)
    assert first.terms + second.terms == 1
    able = Contender(stage, stand_in=False)
    for _ in range(20 * ACT_SECONDS):
        assert sum(each.lease.held() for each in (first, second, able)) <= 1
        await asyncio.sleep(0.1)
    assert (able.lease.held(), first.terms + second.terms) == (True, 1)


@story()
async def test_a_replica_without_a_config_writes_only_to_a_lease_that_nobody_holds(stage):
    able = Contender(stage, stand_in=False)
    await until(able.lease.held, "a leader")
    broken = Lease(stage.api, "default", names.LEASE, new_identity(), lambda: stage.clock() + 3600)
    assert not await broken.leave_note(Report("a typo").encode(), replace=True)
    assert (await read_leader(stage.api, stage.clock())).trouble == ""
    able.task.cancel()
    await asyncio.sleep(1)
    assert await broken.leave_note(Report("a typo").encode(), replace=True)
    assert "a typo" in (await read_leader(stage.api, stage.clock())).trouble
    await until(Contender(stage, stand_in=False).lease.held, "the next leader")
    assert (await read_leader(stage.api, stage.clock())).trouble == ""
