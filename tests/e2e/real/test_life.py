"""A Cluster's whole life, with clients at work whenever it is awake."""

from cnpg_nstance import names
from cnpg_nstance.kube.meta import holds
from tests.e2e import events
from tests.e2e.database import Database
from tests.e2e.expectations import assert_unharmed, promotions


def test_main_job(new_stack):
    # Short boots: there are six in a row, and nothing here depends on their length.
    stack = new_stack(boot_seconds=5)
    db = Database(stack)
    assert len({db.vm_of(name).zone for name in db.pods}) == 3

    assert_unharmed(db, events.play(db, events.resize))
    assert [vm.instance_type for vm in stack.cloud.live()] == ["large"] * 3
    assert promotions(db) == 1

    assert_unharmed(db, events.play(db, events.notice_for_the_primary))
    assert promotions(db) == 2

    stack.wait(lambda: holds(db.cluster, names.SETTLED_CONDITION), "the Settled condition")
    lines = [(each.cause, each.outcome, each.seconds_without_primary > 0) for each in db.history()]
    moves = [("resize", False), ("resize", False), ("resize", True), ("notice", True)]
    assert lines == [(cause, "completed", was_down) for cause, was_down in moves]

    db.hibernate()
    stack.wait(lambda: not db.leftovers(), lambda: f"the release of {db.leftovers()}")
    db.wake()
    db.await_settled()
    assert_unharmed(db, events.play(db, lambda db: None))

    db.delete()
    stack.wait(lambda: not db.leftovers(), lambda: f"the release of {db.leftovers()}")
    stack.wait(lambda: not stack.watches.volumes.values(), "the volumes to go")
    assert not any(vm.powered for vm in stack.cloud.vms.values() if vm.instance_id)
    assert stack.call(stack.cloud.groups()) == []
    assert not any(vm.pods_at_end for vm in stack.cloud.vms.values())
