"""The planner's decisions, case by case."""

import re

import pytest
from msgspec.structs import replace

from cnpg_nstance.cnpg.fences import Fences, OwnFence
from cnpg_nstance.cnpg.objects import Job
from cnpg_nstance.kube.scheduling import ZONE_LABEL
from cnpg_nstance.kube.volumes import StorageClass
from cnpg_nstance.nstance.sighting import Seen, Sighting
from cnpg_nstance.postgres.plan.model import actions as do
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.plan.model.snapshot import Contact
from tests.harness.paths import ROOT
from tests.harness.snapshots import GIB, NOW, Scene, meta, notice, pinned_to

LARGE = {"instanceType": "large"}


def reasons(scene):
    found = {report.status.reason for report in scene.actions(do.Report)}
    return (found | {wait.reason for wait in scene.plan().waits}) - {""}


def bought(scene):
    return sorted((buy.spec.shard, buy.spec.instance) for buy in scene.actions(do.CreateVm))


def stopped(scene):
    return [(stop.pod.meta.name, stop.how) for stop in scene.actions(do.StopPod)]


def amended(scene, n):
    return next((each.spec for each in scene.actions(do.Amend) if each.record is scene.records[n]), None)


def calls(scene):
    return [(each.record.meta.name, each.call) for each in scene.actions(do.AskShard)]


def resizing(instances=3, n=2):
    """Instance n has its new VM, and its old Node is cordoned."""
    scene = Scene(instances).with_cluster(parameters=LARGE)
    return scene.add_vm(9, f"db-{n}", "abc"[n - 1], "large").cordoned(n)


def test_a_cluster_that_waits_for_a_slot_does_not_poll():
    plan = Scene().with_cluster(parameters=LARGE).with_facts(move_slot_free=False).plan()
    assert (plan.awaits_slot, plan.recheck, plan.questions, plan.needs_fresh_read) == (
        True,
        None,
        None,
        False,
    )


def test_a_settled_cluster_needs_nothing():
    plan = Scene().plan()
    assert (plan, plan.scene.departures) == (do.Plan(scene=plan.scene), ())


@pytest.mark.parametrize(
    ("cluster", "facts", "zones"),
    [
        ({}, {}, "abc"),
        ({"parameters": {"shards": "b"}}, {}, "bbb"),
        ({"node_terms": pinned_to(ZONE_LABEL, "c")}, {}, "ccc"),
        ({}, {"shards_down": dict.fromkeys("ab", "down")}, "ccc"),
        ({"one_per_zone": True}, {"shards_down": {"a": "down"}}, "bc"),
        ({"max_zone_skew": 1}, {"shards_down": {"a": "down"}}, "bc"),
        ({"max_zone_skew": 2}, {"shards_down": dict.fromkeys("ab", "down")}, "cc"),
        ({"parameters": {"shards": "a"}}, {"room": 2}, "aa"),
        ({"parameters": {"colour": "red"}}, {}, ""),
    ],
)
def test_where_a_new_clusters_vms_go(cluster, facts, zones):
    scene = Scene(started=False).with_cluster(**cluster).with_facts(**facts)
    assert "".join(shard for shard, _ in bought(scene)) == zones
    assert bool(reasons(scene)) == (len(zones) < 3)


def test_a_volumes_zone_outranks_the_shards_parameter():
    scene = Scene(2).with_cluster(parameters={"shards": "c"})
    for kind in ("records", "nodes", "pods"):
        scene.without(kind, 1, 2)
    assert bought(scene) == [("a", "db-1"), ("b", "db-2")]


@pytest.mark.parametrize(
    ("parameters", "moves"),
    [
        ({"instanceType": "small"}, False),
        ({"shards": "a"}, False),
        ({"rebuildReplicas": "true"}, False),
        ({"instanceType": "large"}, True),
        ({"template": "other"}, True),
        ({"subnetPool": "db"}, True),
        ({"revision": "2"}, True),
    ],
)
def test_which_parameters_move(parameters, moves):
    assert bought(Scene().with_cluster(parameters=parameters)) == ([("b", "db-2")] if moves else [])


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        (Reason.PAUSED, lambda s: s.with_cluster(paused=True)),
        (Reason.RECONCILIATION_DISABLED, lambda s: s.with_cluster(reconciliation_disabled=True)),
        (Reason.FENCED, lambda s: s.with_cluster(fences=Fences(("db-3",)))),
        (Reason.MAJOR_UPGRADE, lambda s: s.with_cluster(upgrading=True)),
        (Reason.HIBERNATING, lambda s: s.with_cluster(hibernating=True)),
        (Reason.CLUSTER_UNHEALTHY, lambda s: s.with_cluster(phase="Failing over")),
        (Reason.CLUSTER_UNHEALTHY, lambda s: s.with_cluster(target_primary="db-3")),
        (Reason.CLUSTER_UNHEALTHY, lambda s: s.with_("pods", 3, ready=False)),
        (Reason.CLUSTER_UNHEALTHY, lambda s: s.with_("nodes", 3, ready=False)),
        (Reason.NEEDS_APPROVAL, lambda s: s.with_cluster(synchronous_replicas=2)),
        (Reason.BACKUP_RUNNING, lambda s: s.with_facts(backups=("nightly",))),
        (Reason.BEING_DELETED, lambda s: s.with_facts(being_removed=True)),
        (Reason.TOO_MANY_MOVES, lambda s: s.with_facts(move_slot_free=False)),
        (Reason.JOB_RUNNING, lambda s: s.with_facts(jobs=(Job(meta("db-3-join"), "db", "db-3"),))),
    ],
)
def test_what_holds_a_planned_move_before_its_vm_and_before_its_eviction(reason, change):
    before = change(Scene().with_cluster(parameters=LARGE))
    assert (bought(before), reason in reasons(before)) == ([], True)
    assert stopped(resizing()) == [("db-2", do.Stop.EVICT)]
    assert stopped(change(resizing())) == []


def test_a_new_vm_with_no_room_beside_its_daemons_stops_no_pod():
    scene = resizing().with_("nodes", 9, allocatable={"memory": 3 * GIB})
    assert (stopped(scene), Reason.DOES_NOT_FIT in reasons(scene)) == ([], True)
    assert [edit.cordon for edit in scene.actions(do.EditNode) if edit.node.meta.name == "node2"] == [False]


def test_a_restarting_pod_does_not_lose_its_vm_to_an_unchecked_one():
    scene = Scene().with_cluster(parameters=LARGE).add_vm(9, "db-2", "b", "large", labelled=False)
    assert "db-vm2" not in [
        release.record.meta.name for release in scene.without("pods", 2).actions(do.Release)
    ]


def test_an_instance_that_cannot_be_scheduled_moves_though_the_cluster_is_unhealthy():
    scene = Scene().with_cluster(parameters=LARGE, phase="Waiting").pending(3)
    assert bought(scene.with_("nodes", 3, allocatable={"memory": GIB})) == [("c", "db-3")]


def fenced(scene):
    return [name for each in scene.actions(do.SetFences) for name in each.fences.own]


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(("instances", "n"), [(1, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize(
    ("seconds_left", "seconds_since", "stops"),
    [(31, 89, False), (30, 90, True), (10, 0, False), (5, 5, True)],
)
def test_when_a_deadline_stops_an_instance_that_has_no_new_vm(
    local, instances, n, seconds_left, seconds_since, stops
):
    scene = (
        Scene(instances, local=local)
        .with_spec(n, notice=notice(seconds_left, NOW - seconds_since))
        .cordoned(n)
    )
    assert (fenced(scene), stopped(scene)) == ([f"db-{n}"] * stops, [])
    assert stops or scene.plan().recheck < seconds_left


def overdue_primary(**facts):
    return Scene(2).with_spec(1, notice=notice(30, NOW - 90)).cordoned(1).with_facts(**facts)


def with_our_fence(scene, seconds_ago, *others):
    own = {"db-1": OwnFence("uid-db-1", NOW - seconds_ago)}
    return scene.with_cluster(fences=Fences((*others, "db-1"), own))


def test_the_pod_is_deleted_once_the_instance_has_had_time_to_see_its_fence():
    assert stopped(with_our_fence(overdue_primary(), 1)) == []
    (stop,) = with_our_fence(overdue_primary(), 2).actions(do.StopPod)
    # Should it have missed the fence, it is killed in time for its volumes to detach.
    assert (stop.pod.meta.name, stop.how, stop.grace) == ("db-1", do.Stop.DELETE, 20)


def test_without_the_right_to_fence_the_pod_is_only_deleted():
    scene = overdue_primary(can_fence=False)
    assert (fenced(scene), stopped(scene)) == ([], [("db-1", do.Stop.DELETE)])


@pytest.mark.parametrize("theirs", ["db-1", "*"])
def test_a_persons_fence_serves_and_is_never_taken_for_ours(theirs):
    scene = overdue_primary().with_cluster(fences=Fences((theirs,)))
    assert (scene.actions(do.SetFences), stopped(scene)) == ([], [("db-1", do.Stop.DELETE)])


def test_a_fence_whose_stop_was_called_off_is_lifted_and_a_persons_stays():
    (action,) = with_our_fence(Scene(), 1, "db-3").plan().actions
    assert action.fences == Fences(("db-3",))


@pytest.mark.parametrize(
    ("found_at", "seconds_ago", "lifted", "warns"),
    [
        ("", 60, False, False),
        ("10.0.0.1", 60, False, False),
        ("10.0.0.2", 60, True, False),
        ("", 3600, False, False),
    ],
)
def test_a_primary_stays_fenced_until_it_is_found_again(found_at, seconds_ago, lifted, warns):
    new_pod = replace(meta("db-1"), uid="another")
    scene = (
        Scene(2).with_("pods", 1, meta=new_pod, ready=False, ip="10.0.0.2").with_cluster(primary_ip=found_at)
    )
    lifts = with_our_fence(scene, seconds_ago).actions(do.SetFences)
    assert [(each.fences, bool(each.why and each.why.warning)) for each in lifts] == [
        (Fences(), warns)
    ] * lifted


@pytest.mark.parametrize(
    ("seen", "count", "seconds", "node_ready", "gone"),
    [
        (Seen.ABSENT, 3, 10, False, True),
        (Seen.ABSENT, 2, 60, False, False),
        (Seen.ABSENT, 9, 9, False, False),
        (Seen.ABSENT, 9, 60, True, False),
        (Seen.UNCLEAR, 99, 3600, False, False),
        (Seen.UNREACHABLE, 99, 3600, False, False),
        (Seen.STARTING, 99, 3600, False, False),
    ],
)
def test_what_proves_a_loss(seen, count, seconds, node_ready, gone):
    sighting = Sighting(seen, at=NOW, since=NOW - seconds, count=count)
    scene = Scene().with_("nodes", 2, ready=node_ready).seen(2, sighting)
    assert any(amend.spec.gone for amend in scene.actions(do.Amend)) == gone


def test_a_replica_under_notice_waits_for_a_switchover_that_is_due():
    def scene():
        return Scene().with_spec(2, notice=notice(900)).cordoned(2).add_vm(9, "db-2", "b")

    assert stopped(scene()) == [("db-2", do.Stop.EVICT)]
    assert stopped(scene().with_spec(1, notice=notice(900)).cordoned(1)) == []


def test_the_primary_is_cordoned_after_the_replicas_that_leave_with_it():
    scene = Scene().with_spec(1, notice=notice(900)).with_spec(3, notice=notice(900))
    assert [edit.node.meta.name for edit in scene.actions(do.EditNode)] == ["node3", "node1"]


def test_any_other_answer_starts_the_proof_again():
    sighting = Sighting()
    for at, seen in enumerate([Seen.ABSENT] * 8 + [Seen.UNCLEAR] + [Seen.ABSENT] * 8):
        sighting = sighting.then(Sighting(seen), at)
        assert not sighting.proves_gone


def test_not_founds_from_an_earlier_scare_prove_nothing():
    earlier = Sighting(Seen.ABSENT, at=NOW - 600, since=NOW - 620, count=5)
    assert not earlier.then(Sighting(Seen.ABSENT), NOW).proves_gone
    scene = Scene().with_("nodes", 2, ready=False).seen(2, earlier)
    assert (amended(scene, 2), calls(scene)) == (scene.records[2].spec, [("db-vm2", do.Call.OBSERVE)])


def test_assume_lost_is_spent_once_the_node_returns():
    spec = amended(Scene().with_spec(2, assume_lost=True), 2)
    assert (spec.assume_lost, spec.replace) == (False, True)
    assert amended(Scene().with_spec(2, assume_lost=True).with_("nodes", 2, ready=False), 2) is None


@pytest.mark.parametrize(
    ("stored", "heard", "taken"),
    [(None, 300, True), (300, 120, True), (120, 300, False), (-60, 300, True), (None, -400, False)],
)
def test_which_notice_counts(stored, heard, taken):
    scene = Scene().with_spec(2, notice=stored and notice(stored)).with_("nodes", 2, ready=False).cordoned(2)
    scene.contacts[2] = Contact(notice=notice(heard))
    assert getattr(amended(scene, 2), "notice", None) == (notice(heard) if taken else None)


@pytest.mark.parametrize(("mode", "learnt"), [("instances", "i-2"), ("groups", None)])
def test_a_cloud_may_reuse_the_id_of_a_lost_vm(mode, learnt):
    scene = Scene().add_vm(9, "db-2", "b").without("nodes", 2, 9).with_spec(2, gone=True, mode=mode)
    scene.with_spec(9, provider_id="", node_name="", mode=mode).seen(9, Sighting(Seen.ALIVE, "", ("i-2",)))
    assert getattr(amended(scene, 9), "provider_id", None) == learnt


def test_a_new_vm_with_a_lost_ones_host_name_does_not_have_its_data():
    scene = Scene(local=True).add_vm(9, "db-2", "b").with_spec(9, node_aliases=("node2",))
    scene.with_spec(2, gone=True).without("nodes", 2).pending(2)
    assert scene.actions(do.LiftGate) == []
    assert [each.claim.meta.name for each in scene.actions(do.DeleteClaim)] == ["db-2"]


def test_a_pod_that_strayed_onto_such_a_vm_makes_way_for_the_rebuild():
    scene = Scene(local=True).add_vm(9, "db-2", "b").with_spec(9, node_aliases=("node2",))
    scene.with_spec(2, gone=True).without("nodes", 2).with_("pods", 2, node="node9", ready=False)
    assert stopped(scene) == [("db-2", do.Stop.DELETE)]


def test_a_volume_label_that_all_nodes_share_moves_no_instance():
    scene = Scene(local=True)
    for n in (1, 2, 3):
        scene.with_spec(n, node_aliases=("nvme",)).with_("volumes", n, hosts=frozenset(["nvme"]))
    assert scene.without("pods", 2).actions(do.Release | do.CreateVm) == []
    # Only a timer is stored. The scene's own edits have outdated the seal.
    (amend,) = scene.actions(do.Amend)
    assert replace(amend.spec, seal="") == replace(amend.record.spec, seal="")
    assert amend.notes == replace(amend.record.notes, timers={"no-pod": NOW})


def test_a_vm_that_keeps_a_set_aside_volume_is_no_spare():
    scene = Scene(local=True).without("pods", 3)
    scene.with_("claims", 3, meta=meta("db-3", owner_uid=""), detached=True)
    assert bought(scene) == [("c", "")]


def test_a_deadlines_cordon_waits_for_no_read_and_no_other_write():
    scene = Scene().pending(3).with_("pods", 3, unschedulable=True)
    assert scene.plan().needs_fresh_read
    scene.contacts[1] = Contact(notice=notice(300))
    assert (scene.plan().actions[0].cordon, scene.plan().needs_fresh_read) == (True, False)


@pytest.mark.parametrize("mode", ["instances", "groups"])
def test_a_lapsed_notice_becomes_a_planned_move_only_if_the_new_vm_cannot_be_given_back(mode):
    scene = Scene().with_spec(2, notice=notice(-400), mode=mode, group="own").cordoned(2)
    spec = amended(scene.add_vm(9, "db-2", "b").with_spec(9, mode=mode, group="own"), 2)
    assert (spec.notice, spec.replace) == (None, mode == "groups")


@pytest.mark.parametrize(
    ("by_us", "seconds", "gone"), [(True, 10, True), (False, 300, False), (False, 400, True)]
)
def test_another_leaders_create_may_still_be_queued(by_us, seconds, gone):
    scene = Scene().add_vm(9, "", "a").with_spec(9, provider_id="", node_name="").without("nodes", 9)
    scene.contacts[9] = Contact(Sighting(Seen.ABSENT, at=NOW, since=NOW - seconds, count=5), launched=by_us)
    assert getattr(amended(scene.with_("records", 9, deleting=True), 9), "gone", False) == gone


def test_a_name_that_a_storage_driver_gives_the_node_is_recorded():
    scene = Scene()
    labels = {**scene.nodes[2].labels, "openebs.io/nodeid": "disk-7", "example.com/db-node": "true"}
    assert amended(scene.with_("nodes", 2, labels=labels), 2).node_aliases == ("disk-7",)


def test_a_claim_that_was_set_aside_gets_no_vm():
    scene = Scene().with_cluster(instances=2).without("pods", 3).without("records", 3).without("nodes", 3)
    assert bought(scene) == [("c", "db-3")]
    assert bought(scene.with_("claims", 3, meta=meta("db-3", owner_uid=""), detached=True)) == []


def joining():
    """db-3 has a pod and an unbound claim, and no VM."""
    scene = Scene().pending(3).with_("claims", 3, volume="").with_cluster(one_per_zone=True)
    return scene.without("records", 3).without("nodes", 3)


def test_a_storage_class_does_not_outrank_required_anti_affinity():
    scene = joining().with_facts(
        storage_classes={"class": StorageClass("class", True, pinned_to(ZONE_LABEL, "a"))}
    )
    assert bought(scene) == []
    assert [note.value.split(":")[0] for note in scene.actions(do.AnnotatePod)] == [Reason.NO_SHARD]


def test_a_spare_that_breaks_required_anti_affinity_is_not_taken():
    assert bought(joining().add_vm(9, "", "c")) == []
    assert bought(joining().add_vm(9, "", "a")) == [("c", "db-3")]


def test_a_group_is_dropped_before_a_vm_is_bought_into_it():
    scene = Scene(1).with_spec(1, gone=True).with_("records", 1, deleting=True)
    actions = scene.without("nodes", 1).without("pods", 1).plan().actions
    assert [type(action) for action in actions[:2]] == [do.AskShard, do.CreateVm]


def test_a_record_that_stays_keeps_no_size_one_group_running():
    scene = Scene(1, local=True).with_spec(1, gone=True, mode="groups").without("nodes", 1).pending(1)
    assert Reason.DATA_LOST in reasons(scene)
    assert calls(scene) == [("db-vm1", do.Call.DROP_GROUP)]


def test_gated_replicas_make_way_for_a_primary_without_a_pod():
    def scene():
        waiting = Scene().pending(2).without("pods", 1, 3)
        return waiting.without("records", 2).without("nodes", 2)

    assert stopped(scene()) == [("db-2", do.Stop.DELETE)]
    assert stopped(scene().with_cluster(target_primary="db-2")) == []


def test_every_reason_has_its_remedy_in_the_docs():
    page = (ROOT / "docs/waiting.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) >= set(Reason)
