"""What a new Node has to have before an instance goes there, and who counts as a whole instance."""

import pytest
from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.cnpg.objects import Needs
from cnpg_nstance.config.model import ShardConfig
from cnpg_nstance.kube.nodes import DEDICATED
from cnpg_nstance.kube.scheduling import ZONE_ID_LABEL, Taint, Toleration
from cnpg_nstance.kube.volumes import read_volume
from cnpg_nstance.postgres.plan.model.actions import (
    Amend,
    CreateVm,
    DeleteClaim,
    EditNode,
    LiftGate,
    Report,
    StopPod,
)
from cnpg_nstance.postgres.plan.model.timers import Timer
from cnpg_nstance.postgres.record import Notes
from cnpg_nstance.text.values import format_time
from tests.harness.snapshots import CONFIG, GIB, NOW, Scene, pinned_to

ROLE = "node-role.kubernetes.io/postgres"


def waiting(needs):
    return Scene(1).pending(1).with_("pods", 1, needs=needs)


def said(scene):
    """A plan writes a record's notes before its status, so a misfit shows in the plan after the first."""
    for n, record in scene.records.items():
        for amend in (each for each in scene.actions(Amend) if each.record is record):
            if Timer.MISFIT in amend.notes.timers:
                scene.with_("records", n, notes=amend.notes)
    return {each.status.reason: each.status.message for each in scene.actions(Report) if each.status.reason}


def test_the_recommended_selector_is_met_by_a_label_that_we_add():
    scene = waiting(Needs(terms=pinned_to(ROLE, "")))
    assert scene.actions(LiftGate)
    scene.with_("nodes", 1, labels={k: v for k, v in scene.nodes[1].labels.items() if k != ROLE})
    assert [edit.labels for edit in scene.actions(EditNode)] == [{ROLE: ""}]
    assert (scene.actions(LiftGate), "DoesNotFit" in said(scene)) == ([], False)


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        (Needs(terms=pinned_to("disk", "nvme")), ("disk=nvme", "node_labels")),
        (Needs((("memory", 9 * GIB),)), ("9216Mi of memory", "offers 8192Mi", "larger instanceType")),
        (Needs((("hugepages-2Mi", 2 * GIB),)), ("2048Mi of hugepages-2Mi", "reserve the huge pages")),
        (Needs((("ephemeral-storage", GIB),)), ("1024Mi of ephemeral-storage", "larger disk")),
        (Needs((("example.test/fpga", 1000),)), ("1 of example.test/fpga", "device plugin")),
    ],
)
def test_a_misfit_names_what_is_lacking_and_its_remedy(needs, words):
    scene = waiting(needs).with_facts(resources=frozenset(["example.test/fpga"]))
    assert [word for word in words if word not in said(scene)["DoesNotFit"]] == []
    assert scene.actions(LiftGate) == []


def test_a_taint_that_stays_is_named_with_its_remedy():
    scene = waiting(Needs()).with_("nodes", 1, taints=(DEDICATED, Taint("team", "NoSchedule")))
    assert "DoesNotFit" not in said(scene)
    scene.with_("records", 1, notes=Notes(timers={"taint": NOW - 60}))
    assert (
        "taint team of Node node1. Add it to the Cluster's affinity.tolerations" in said(scene)["DoesNotFit"]
    )


@pytest.mark.parametrize("discards", [False, True])
def test_a_request_that_no_node_lists_is_left_to_the_scheduler_unless_that_risks_the_volumes(discards):
    scene = waiting(Needs((("topolvm.io/capacity", 1000),))).with_cluster(discards_unschedulable=discards)
    scene.with_("records", 1, notes=Notes(timers={"scheduler": NOW - 60}))
    assert bool(scene.actions(LiftGate)) != discards


def test_a_move_waits_for_a_start_up_taint_that_its_pod_tolerates_and_then_for_the_daemons():
    def cordons():
        return any(edit.cordon for edit in scene.actions(EditNode))

    scene = Scene(1).with_cluster(parameters={"instanceType": "large"}).add_vm(2, "db-1", "a", "large")
    scene.with_("pods", 1, needs=Needs(tolerations=(Toleration(operator="Exists"),)))
    assert cordons()
    scene.with_("nodes", 2, taints=(DEDICATED, Taint("ebs.csi.aws.com/agent-not-ready", "NoExecute")))
    assert not cordons()
    scene.with_("records", 2, notes=Notes(timers={"taint": NOW - 300}))
    scene.with_("records", 1, notes=Notes(timers={"hand-over": NOW - 300}))
    assert "agent-not-ready" in said(scene)["NewVM"]
    scene.with_("nodes", 2, taints=(DEDICATED,)).with_("records", 2, notes=Notes(timers={"taint": NOW - 30}))
    assert not cordons()
    scene.with_("records", 2, notes=Notes(timers={"settling": NOW - 4}))
    assert cordons()


@pytest.mark.parametrize("source", ["nodes", "config"])
def test_a_zones_id_places_a_vm_as_its_name_would(source):
    ids = {"a": "az3", "b": "az1", "c": "az2"}
    shards = {zone: ShardConfig("127.0.0.1:1", "127.0.0.1:1", zone, zone_id=ids[zone]) for zone in ids}
    config = type(CONFIG)(**vars(CONFIG) | {"shards": shards})
    facts = {"zone_ids": ids} if source == "nodes" else {"config": config}
    for zone, zone_id in ids.items():
        terms = pinned_to(ZONE_ID_LABEL, zone_id)
        new = Scene(2, started=False).with_cluster(node_terms=terms).with_facts(**facts)
        assert [buy.spec.shard for buy in new.actions(CreateVm)] == [zone, zone]
        homeless = Scene(1).pending(1).without("records", 1).with_("volumes", 1, terms=terms)
        assert [buy.spec.shard for buy in homeless.with_facts(**facts).actions(CreateVm)] == [zone]


def test_a_zone_whose_id_is_unknown_is_the_one_left_for_an_id_that_is_not_found():
    scene = Scene(1, started=False).with_cluster(node_terms=pinned_to(ZONE_ID_LABEL, "az9"))
    assert [
        buy.spec.shard for buy in scene.with_facts(zone_ids={"a": "az1", "c": "az2"}).actions(CreateVm)
    ] == ["b"]


def test_anti_affinity_on_a_zones_id_is_one_on_the_zone():
    affinity = {"podAntiAffinityType": "required", "topologyKey": ZONE_ID_LABEL}
    cluster = read_cluster({"metadata": {"name": "db"}, "spec": {"affinity": affinity}})
    assert (cluster.one_per_zone, cluster.pod_rules) == (True, ())


@pytest.mark.parametrize(
    ("annotations", "status", "keeps"),
    [
        ({}, {}, False),
        ({"pv.kubernetes.io/provisioned-by": "local-volume-provisioner-node1"}, {}, False),
        ({"pv.kubernetes.io/provisioned-by": "rancher.io/local-path"}, {}, True),
        ({"pv.kubernetes.io/bound-by-controller": "yes"}, {}, True),
        ({}, {"phase": "Released"}, True),
        ({}, {"lastPhaseTransitionTime": format_time(NOW + 3600)}, True),
    ],
)
def test_an_unclaimed_local_volume_keeps_its_vm_only_if_it_ever_had_a_claim(annotations, status, keeps):
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node1"]}]}
    spec = {
        "persistentVolumeReclaimPolicy": "Retain",
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    metadata = {"name": "disk", "annotations": annotations, "creationTimestamp": format_time(NOW)}
    status = {"phase": "Available", "lastPhaseTransitionTime": format_time(NOW + 1), **status}
    assert (
        read_volume({"metadata": metadata, "spec": spec, "status": status}).holds_data_on(["node1"]) == keeps
    )


def joining(**options):
    """Replica db-2 is cloned by an init container of its own pod."""
    scene = Scene(2, **options).with_("pods", 2, ready=False, initialising=True)
    return scene.with_("claims", 2, initialised=False)


def test_a_joining_pod_makes_way_for_a_primary_that_it_shuts_out():
    assert joining().actions(DeleteClaim) == []
    scene = joining().without("pods", 1)
    assert [each.claim.meta.name for each in scene.actions(DeleteClaim)] == ["db-2"]
    scene.with_("claims", 2, deleting=True)
    assert [each.pod.meta.name for each in scene.actions(StopPod)] == ["db-2"]


def test_a_pod_that_has_finished_its_clone_keeps_it():
    assert joining().without("pods", 1).with_("pods", 2, initialising=False).actions(DeleteClaim) == []


def test_a_joining_pod_is_no_copy_of_the_data():
    scene = joining(local=True).without("pods", 1).without("nodes", 1).with_spec(1, gone=True)
    assert "DataLost" in said(scene)
    assert scene.actions(DeleteClaim) == []


@pytest.mark.parametrize("cloned", [False, True])
def test_a_long_clone_in_a_pod_is_no_failure_to_start(cloned):
    scene = joining().with_("records", 2, notes=Notes(untried=True, timers={"start": NOW - 7200}))
    scene.claims[2] = replace(scene.claims[2], initialised=cloned)
    assert any(Timer.UNSTARTABLE in each.notes.timers for each in scene.actions(Amend)) == cloned
