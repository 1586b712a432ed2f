"""A Cluster's life in the sandbox, while the plugin is killed after seeded numbers of writes."""

import json
import random
import time
from contextlib import contextmanager

from cnpg_nstance.kube.meta import holds
from cnpg_nstance.kube.resources import CLAIMS
from tests.harness.database import PATIENCE

MOST_WRITES_BETWEEN_KILLS = 8


class Killer:
    def __init__(self, sandbox, seed, kills_per_step):
        self.kills = 0
        self._sandbox = sandbox
        self._random = random.Random(seed)
        self._kills_per_step = kills_per_step

    @contextmanager
    def until(self, done):
        """The block starts a step. Then the plugin is killed and restarted while the step is not done."""
        counts = [self._random.randint(1, MOST_WRITES_BETWEEN_KILLS) for _ in range(self._kills_per_step)]
        with self._sandbox.audit_log.open("rb") as audit:
            audit.readlines()
            yield
            for count in counts:
                if not _writes_come(audit, count, done):
                    return
                self._sandbox.kill_plugin()
                self.kills += not done()
                _new_writes(audit)
                self._sandbox.start_plugin(wait=False)


def _writes_come(audit, count, done):
    """Polls far faster than `wait_for` does, so that the kill lands close to the write."""
    started = asked = time.monotonic()
    while (count := count - _new_writes(audit)) > 0:
        time.sleep(0.002)
        if (now := time.monotonic()) > asked + 0.5:
            asked = now
            if done() or now > started + PATIENCE:
                return _new_writes(audit) >= count
    return True


def _new_writes(audit):
    whole, _, partial = audit.read().rpartition(b"\n")
    audit.seek(-len(partial), 1)
    verbs = (json.loads(line)["verb"] for line in whole.splitlines() if line.startswith(b'{"kind":"Event"'))
    return sum(verb not in ("get", "list", "watch") for verb in verbs)


@contextmanager
def _ending_with(db, killing_until, instances, *, bought, leaving=(), promotions=0):
    """Holds a step to its result: that many instances on a VM each, none of them on a Node in `leaving`."""

    def launched():
        return sum(vm["on_demand"] for vm in db.watcher.ledger())

    def done():
        nodes = set(db.nodes().values())
        counts = {len(nodes), len(db.vms()), len(db.records()), instances}
        return len(counts) == 1 and nodes.isdisjoint(leaving) and (not instances or db.is_healthy())

    earlier, mark, claims = launched(), db.watcher.mark(), db.uids(CLAIMS)
    with killing_until(done):
        yield
    db.wait(done, f"{instances} instances, each with one VM")
    if instances:
        db.settled()
        assert len(db.watcher.since(mark).primaries) == promotions
        assert all(claims.get(name, uid) == uid for name, uid in db.uids(CLAIMS).items())
    assert launched() - earlier == bought
    db.watcher.check()


def create(db, until):
    with _ending_with(db, until, 2, bought=2, promotions=1):
        db.create(2)


def scale_up(db, until):
    with _ending_with(db, until, 3, bought=1):
        db.change(instances=3)


def resize(db, until):
    mark, zones = db.watcher.mark(), db.zones()
    with _ending_with(db, until, 3, bought=3, leaving=db.nodes().values(), promotions=1):
        db.ask_for(instanceType="large")
    assert db.watcher.since(mark).most_down == 1
    assert db.zones() == zones


def drain(db, until):
    node = db.nodes()[db.primary()]
    with _ending_with(db, until, 3, bought=1, leaving=[node], promotions=1):
        db.sandbox.drain(node)


def loss(db, until):
    node = db.nodes()[db.primary()]
    with _ending_with(db, until, 3, bought=1, leaving=[node], promotions=1):
        db.sandbox.kill(node)


def scale_down(db, until):
    fewer = len(db.nodes()) - 1
    with _ending_with(db, until, fewer, bought=0):
        db.change(instances=fewer)


def hibernate(db, until):
    claims = db.uids(CLAIMS)
    with _ending_with(db, until, 0, bought=0):
        db.annotate("cnpg.io/hibernation", "on")
    assert holds(db.cluster(), "cnpg.io/hibernation")
    assert db.uids(CLAIMS) == claims


def wake(db, until):
    with _ending_with(db, until, 2, bought=2):
        db.wake()


def delete(db, until):
    with _ending_with(db, until, 0, bought=0):
        db.delete()


STEPS = (create, scale_up, resize, drain, loss, scale_down, hibernate, wake, delete)
