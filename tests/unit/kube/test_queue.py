import asyncio

import pytest

from cnpg_nstance.kube.errors import Unavailable
from cnpg_nstance.kube.queue import WorkQueue
from tests.harness.shards import in_loop


async def second_turn(first_turn):
    """How many of 100 queued keys run between an urgent key's first turn and its second."""
    queue, order, done = WorkQueue(), [], asyncio.Event()

    async def handle(key):
        order.append(key)
        if order == ["urgent"]:
            return first_turn(queue)
        if len(order) == 2:
            await asyncio.sleep(0.1)  # on the loop's own clock, so after the urgent key's timer
        if len(order) == 102:
            done.set()
        return None

    for key in range(100):
        queue.add(key)
    queue.add("urgent", urgent=True)
    running = asyncio.create_task(queue.run(handle, workers=1))
    await done.wait()
    running.cancel()
    return order.index("urgent", 1) - 1


def fail(queue):
    raise Unavailable("down")


@pytest.mark.parametrize(
    ("first_turn", "overtaken_by"),
    [(lambda queue: 0.01, 1), (fail, 1), (lambda queue: queue.add("urgent"), 0)],
    ids=["timer", "retry", "event"],
)
@in_loop
async def test_an_urgent_key_comes_back_first(first_turn, overtaken_by):
    assert await second_turn(first_turn) == overtaken_by


@in_loop
async def test_a_key_that_is_no_longer_urgent_waits_its_turn():
    assert await second_turn(lambda queue: queue.set_urgent("urgent", False) or 0.01) == 100


@in_loop
async def test_a_key_can_go_ahead_of_the_urgent_ones():
    queue, handled = WorkQueue(), asyncio.Queue()
    for key in ("one", "two", "news"):
        queue.add(key, urgent=True)
    queue.add_first("news")
    running = asyncio.create_task(queue.run(handled.put, workers=1))
    assert [await handled.get() for _ in range(3)] == ["news", "one", "two"]
    running.cancel()
