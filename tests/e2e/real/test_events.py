"""One event each, from `events.EVENTS`, which the plugin must bring a database through unharmed."""

from tests.e2e import events
from tests.e2e.expectations import assert_unharmed, promotions
from tests.e2e.stack import install


def test_the_loss_of_the_plugins_leader_during_a_move(happen):
    db, outcome = happen("leader-loss")
    assert_unharmed(db, outcome)
    assert promotions(db) == 1
    assert install.leader(db.stack)["spec"]["nodeName"] in {vm.name for vm in db.stack.workers if vm.powered}
    # The new leader bought nothing twice.
    bought = [vm.instance_type for vm in db.stack.cloud.vms.values() if vm.instance_id]
    assert bought == ["small", "small", "large", "large"]


def test_synchronous_replication(happen):
    db, outcome = happen("resize-sync")
    assert_unharmed(db, outcome)
    assert promotions(db) == 1
    assert db.psql(db.primary, "SELECT DISTINCT sync_state FROM pg_stat_replication").split() == ["quorum"]


def test_local_volumes(happen):
    db, outcome = happen("notice-local")
    assert_unharmed(db, outcome)
    # The first instance's data went with its VM, so another was cloned in its place.
    discards = [each.text for each in db.stack.timeline.entries if "Discarding the volumes" in each.text]
    assert discards
    assert all("of db-1:" in each for each in discards)
    assert (len(db.pods), promotions(db)) == (3, 1)


def test_a_single_instance(new_stack):
    """With no connection open, so that its smart shutdown has nothing to wait for."""
    db = events.EVENTS["resize-single"].create(new_stack())
    assert_unharmed(db, events.play(db, lambda db: None))
    assert_unharmed(db, events.play(db, events.resize, ["fresh"]))
    assert_unharmed(db, events.play(db, lambda db: None))
    assert [vm.instance_type for vm in db.stack.cloud.live()] == ["large"]
    assert promotions(db) == 0


def test_the_sidecar_install(happen):
    db, outcome = happen("notice-sidecar")
    assert_unharmed(db, outcome)
    assert promotions(db) == 1


def test_the_helm_install(happen):
    db, outcome = happen("notice-helm")
    assert_unharmed(db, outcome)
    assert promotions(db) == 1
