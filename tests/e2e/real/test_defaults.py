"""With no option set, no commit is lost to a stale replica, or to the end of the only copy's VM."""

import time

from cnpg_nstance.kube.resources import Resource
from cnpg_nstance.sandbox.objects import condition, deleting, fenced, ready
from tests.e2e import events
from tests.e2e.database import NAMESPACE, Database
from tests.e2e.expectations import assert_unharmed, promotions

WRITERS = ("held", "fresh")
POSTGRES_PORT = 5432
QUOTAS = Resource("v1", "ResourceQuota", "resourcequotas")


def cut_off(db, replica, on):
    db.step(f"{'drop' if on else 'pass'} the WAL of {replica}")
    db.stack.call(db.vm_of(replica).drop_packets(on=on, peer_port=POSTGRES_PORT))


def test_a_ready_replica_that_gets_no_wal_is_not_promoted_while_the_primary_waits_for_its_vm(new_stack):
    db = Database(new_stack(), instances=2)
    old, (replica,) = db.primary, db.replicas

    def event(db):
        cut_off(db, replica, on=True)
        db.stack.cloud.boot_seconds = 150
        db.give_notice(db.vm_of(old), 60)
        db.stack.wait(lambda: "CommitsAtRisk" in db.reasons(), "the fence to outlast its usual time")
        assert ready(db.pods[replica])
        db.stack.wait(lambda: not fenced(db.cluster, old), "the primary to be back")
        cut_off(db, replica, on=False)

    assert_unharmed(db, events.play(db, event, WRITERS))
    assert (db.primary, promotions(db)) == (old, 0)


def test_a_replica_that_moved_meanwhile_is_not_promoted_while_the_primarys_zone_is_sold_out(new_stack):
    db = Database(new_stack(), instances=2)
    old, (replica,), cloud = db.primary, db.replicas, db.stack.cloud

    def event(db):
        cloud.boot_seconds, cloud.sold_out = 60, {db.vm_of(old).zone}
        db.give_notice(db.vm_of(replica), 60)
        time.sleep(20)  # a part of the event, and no wait for anything
        db.give_notice(db.vm_of(old), 60)
        db.stack.wait(lambda: "CommitsAtRisk" in db.reasons(), "a Ready replica beside the fenced primary")
        assert not db.stack.happens_within(60, lambda: not fenced(db.cluster, old))
        cloud.boot_seconds, cloud.sold_out = 5, set()

    assert_unharmed(db, events.play(db, event, WRITERS))
    assert (db.primary, promotions(db)) == (old, 0)


def test_a_replica_with_the_last_wal_takes_over_from_a_primary_that_gets_no_vm(new_stack):
    """A person's cordon on the replica's Node bars a switchover."""
    db = Database(new_stack(), instances=2)
    old, (replica,), cloud = db.primary, db.replicas, db.stack.cloud

    def event(db):
        db.stack.kubectl("cordon", db.vm_of(replica).name)
        cloud.sold_out = {db.vm_of(old).zone}
        db.give_notice(db.vm_of(old), 60)
        db.stack.wait(lambda: db.primary == replica, "the failover")
        cloud.sold_out = set()
        db.stack.kubectl("uncordon", db.vm_of(replica).name)

    assert_unharmed(db, events.play(db, event, WRITERS))
    assert promotions(db) == 1


def test_a_host_path_volume_keeps_its_vm_through_hibernation_and_is_rescued_from_a_notice(new_stack):
    db = Database(new_stack(), instances=1, storage="host-path")
    vm = db.vm_of(db.primary)

    def sleep_and_wake(db):
        db.hibernate()
        db.stack.wait(lambda: "VolumeRetained" in db.reasons(), "the VM to be kept")
        assert not db.stack.happens_within(20, lambda: vm.ended_by)
        db.wake()

    assert_unharmed(db, events.play(db, sleep_and_wake, ("fresh",)))
    assert db.vm_of(db.primary) is vm
    assert_unharmed(db, events.play(db, lambda db: db.give_notice(vm, 300), WRITERS))


def test_the_only_copy_on_a_local_volume_is_rescued_from_a_notice(new_stack):
    db = Database(new_stack(), instances=1, storage="local")
    assert_unharmed(db, events.play(db, lambda db: db.give_notice(db.vm_of(db.primary), 300)))
    assert (promotions(db), db.cluster["spec"]["instances"]) == (1, 1)


def test_a_quota_holds_a_resize_only_if_it_would_refuse_the_next_pod(new_stack):
    db = Database(new_stack(), instances=1)
    kube, pod = db.stack.kube, db.pods[db.primary]
    metadata = {"namespace": NAMESPACE, "name": "team"}
    kube.create(QUOTAS, {"metadata": metadata, "spec": {"hard": {"limits.memory": "20Gi", "pods": "1"}}})
    db.stack.wait(lambda: kube.get(QUOTAS, NAMESPACE, "team").get("status", {}).get("used"), "the quota")

    def event(db):
        db.resize()
        db.stack.wait(lambda: "PodRefused" in db.reasons(), "the hold")
        (record,) = db.stack.watches.records.values()
        assert "must specify limits.memory" in condition(record, "Waiting")["message"]
        assert db.pods[db.primary]["metadata"]["uid"] == pod["metadata"]["uid"]
        assert not deleting(db.pods[db.primary])
        # The running pod fills what is left of the quota.
        kube.patch(QUOTAS, NAMESPACE, "team", {"spec": {"hard": {"limits.memory": None}}})

    assert_unharmed(db, events.play(db, event, WRITERS))


def test_a_local_temporary_tablespace_is_replaced_in_a_move(new_stack):
    scratch = {"name": "scratch", "temporary": True, "storage": {"size": "1Gi", "storageClass": "local"}}
    db = Database(new_stack(), instances=1, tablespaces=[scratch])
    use = "CREATE TEMP TABLE t TABLESPACE scratch AS SELECT 1; SELECT count(*) FROM t"
    db.stack.wait(
        lambda: "scratch" in db.psql(db.primary, "SELECT spcname FROM pg_tablespace"), "the tablespace"
    )
    assert db.psql(db.primary, use).split()[-1] == "1"
    assert_unharmed(db, events.play(db, events.notice_for_the_primary, WRITERS))
    assert db.psql(db.primary, use).split()[-1] == "1"
