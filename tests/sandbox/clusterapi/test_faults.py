"""What the sandbox's shards cannot be made to do: the controllers over shards in this process."""

import asyncio
import base64
import contextlib
import threading
import time

import pytest
import yaml

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.kinds import MACHINE_POOLS, MACHINES, NSTANCE_MACHINES, POOLS, SHARD_GROUPS
from cnpg_nstance.clusterapi.objects import reference_to
from cnpg_nstance.config.model import Allow
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.meta import condition
from cnpg_nstance.kube.resources import CRDS, EVENTS, NODES, PODS, SECRETS, VOLUMES
from cnpg_nstance.shardserver.settings import StaticGroup
from cnpg_nstance.text.values import format_time, parse_time
from tests.harness.kube import new_plane
from tests.harness.shards import TENANT, new_id
from tests.harness.wait import wait_for
from tests.sandbox.clusterapi.rig import Rig
from tests.sandbox.clusterapi.user import CLUSTER, HOME, A, B, drop_the_plugins_role

FINALIZED = (POOLS, SHARD_GROUPS, NSTANCE_MACHINES, PODS)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with new_plane(tmp_path_factory.mktemp("faults")) as plane:
        drop_the_plugins_role(plane)
        yield plane


@pytest.fixture
def rig(plane):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    rig = Rig(plane, loop)
    try:
        yield rig
        for task in reversed(rig.tasks):
            rig.cancel(task)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    for kind in (*FINALIZED, MACHINE_POOLS, MACHINES, NODES):
        for obj in plane.kube.list(kind):
            with contextlib.suppress(Exception):  # the garbage collector is at work too
                plane.kube.patch(kind, HOME, obj["metadata"]["name"], {"metadata": {"finalizers": None}})
            plane.kube.delete(kind, HOME, obj["metadata"]["name"], grace=0)


def test_a_crash_during_create_and_a_lost_reply_make_one_vm_each(rig):
    cloud = rig.add_shard()
    cloud.accepting.clear()
    rig.start()
    rig.machine("crashed")
    wait_for(lambda: cloud.launches, "the create")
    stored = rig.status(NSTANCE_MACHINES, "crashed")["instanceID"]
    rig.cancel(rig.manager)
    rig.loop.call_soon_threadsafe(cloud.accepting.set)
    wait_for(cloud.ids, "the VM")

    rig.stubs[A].lose_replies.add("CreateInstance")
    rig.start()
    rig.machine("unanswered")
    ids = [
        rig.reaches(NSTANCE_MACHINES, name, "WaitingForNode")["status"]["instanceID"]
        for name in ("crashed", "unanswered")
    ]
    assert cloud.ids() == ids == [stored, ids[1]]
    assert cloud.launches == 2
    assert not rig.stubs[A].lose_replies


def test_a_refused_launch_moves_on_to_the_next_shard(rig):
    clouds = {name: rig.add_shard(name) for name in (A, B)}
    for cloud in clouds.values():
        cloud.errors["launch"] = "sold out"
    rig.start()
    rig.machine()
    assert "sold out" in rig.event("LaunchFailed")
    wait_for(lambda: all(cloud.launches for cloud in clouds.values()), "a try on each shard")
    for cloud in clouds.values():
        cloud.errors.clear()
    status = rig.reaches(NSTANCE_MACHINES, "vm", "WaitingForNode")["status"]
    assert [*clouds[A].ids(), *clouds[B].ids()] == [status["instanceID"]]


def test_the_stock_operators_machine_is_adopted_and_kept_through_cloud_errors(rig):
    cloud, instance_id = rig.add_shard(), new_id()
    rig.do(rig.shard().create_instance(instance_id, rig.group))
    pod = rig.pod("old", nodeName="elsewhere")
    rig.annotate(PODS, "old", {"nstance.dev/on-demand-group": rig.group})
    owner = {
        "apiVersion": "v1",
        "kind": "Pod",
        "name": "old",
        "uid": pod["metadata"]["uid"],
        "controller": True,
    }
    name = "on-demand-old"
    rig.create(
        NSTANCE_MACHINES,
        name,
        {"group": rig.group},
        finalizers=[kinds.MACHINE_FINALIZER],
        ownerReferences=[owner],
    )
    rig.set_status(NSTANCE_MACHINES, name, instanceID=instance_id, shard=A)
    rig.node(instance_id, "")
    rig.start()
    assert rig.reaches(NSTANCE_MACHINES, name, "WaitingForNode")["status"]["nodeName"] == instance_id
    wait_for(lambda: rig.get(PODS, "old")["metadata"].get("finalizers"), "the Pod's finalizer")
    assert cloud.launches == 1

    cloud.errors["status"] = "instance not found"
    rig.set_status(PODS, "old", phase="Succeeded")
    rig.reaches(NSTANCE_MACHINES, name, "ProviderError")
    assert cloud.ids() == [instance_id]
    cloud.errors.clear()
    rig.kube.delete(NODES, "", instance_id)
    rig.gone(NSTANCE_MACHINES, name)
    assert cloud.ids() == []


def test_a_vanished_vm_is_released_once_its_node_is_gone(rig):
    cloud = rig.add_shard()
    rig.start()
    rig.machine()
    instance_id = rig.reaches(NSTANCE_MACHINES, "vm", "WaitingForNode")["status"]["instanceID"]
    rig.node(instance_id, "")
    cloud.vms.clear()
    rig.kube.delete(NSTANCE_MACHINES, HOME, "vm")
    assert "delete its Node" in str(rig.reaches(NSTANCE_MACHINES, "vm", "ProviderError")["status"])
    assert rig.calls("AcknowledgeDrained") == []
    rig.kube.delete(NODES, "", instance_id)
    rig.gone(NSTANCE_MACHINES, "vm")
    assert rig.calls("AcknowledgeDrained") == [instance_id]


def test_only_what_is_proved_gone_is_cleared_away(rig):
    """One test for both proofs, since each takes ten seconds."""
    rig.add_shard()
    rig.upsert("imported", 0)
    spec = {"shards": [A], "template": "postgres"}
    rig.create(POOLS, "mine", {"group": "mine", **spec, "template": "missing"})
    rig.create(POOLS, "stamped", {"group": "stamped", **spec, "template": "missing"})
    stamp = {"metadata": {"annotations": kinds.MANAGED}}
    rig.kube.request(
        "PATCH", POOLS.path(HOME, "stamped"), stamp, "application/merge-patch+json", fieldManager="stock"
    )
    rig.start()
    rig.machine(failure_domain=A)
    instance_id = rig.reaches(NSTANCE_MACHINES, "vm", "WaitingForNode")["status"]["instanceID"]
    rig.kube.patch(
        NSTANCE_MACHINES,
        HOME,
        "vm",
        [{"op": "add", "path": "/metadata/finalizers/-", "value": "test.example/hold"}],
    )
    rig.reaches(POOLS, "imported", "Reconciled")

    rig.do(rig.cores[A].spot_notice(instance_id, 120))
    rig.do(rig.shard().delete_group("imported"))
    rig.gone(MACHINES, "vm")
    deleted = condition(rig.get(NSTANCE_MACHINES, "vm"), "ServerDeleted")
    assert (deleted["status"], deleted["reason"]) == ("True", "SpotTerminating")
    assert rig.calls("CreateInstance") == [instance_id]
    for kind, name in ((POOLS, "imported"), (MACHINE_POOLS, "imported"), (SHARD_GROUPS, f"imported--{A}")):
        rig.gone(kind, name)
    assert rig.calls("UpsertGroup").count("imported") == 1  # ours, above
    for name in ("mine", "stamped"):
        assert "deletionTimestamp" not in rig.get(POOLS, name)["metadata"]
    wait_for(lambda: not rig.clouds[A].ids(), "the shard's own replacement to go")


@pytest.mark.parametrize("generation", ["old", "new"])
def test_a_static_group_scales_but_keeps_its_shape(rig, generation):
    static = {TENANT: {"web": StaticGroup(template="postgres", size=1)}}
    cloud = rig.add_shard(size=None, groups=static, generation=generation)
    rig.stubs[A].hang = True
    rig.start()
    rig.create(SHARD_GROUPS, "probe", {"group": "probe", "shard": A, "size": 0, "template": "postgres"})
    rig.reaches(SHARD_GROUPS, "probe", "ShardUnreachable")  # the first sync has failed
    rig.stubs[A].hang = False
    assert rig.reaches(POOLS, "web", "Reconciled")["status"]["isStatic"]
    for change in ({"template": "other"}, {"template": None}, {"subnetPool": "other"}, {"shards": [A, B]}):
        with pytest.raises(Refused, match="static"):
            rig.edit(POOLS, "web", **change)
    rig.edit(MACHINE_POOLS, "web", replicas=2)
    wait_for(lambda: len(cloud.ids()) == 2, "a second VM")
    assert rig.status(POOLS, "web")["isStatic"]

    rig.delete(SHARD_GROUPS, "probe")
    rig.gone(SHARD_GROUPS, "probe")
    assert rig.calls("DeleteGroup") == ["probe"]


def test_an_unknown_template_does_not_break_an_old_shard(rig):
    rig.add_shard(generation="old")
    rig.create(SHARD_GROUPS, "changed", {"group": "web", "shard": A, "size": 0, "template": "missing"})
    fresh = {"group": "new", "shard": A, "size": 0, "template": "missing", "subnetPool": "default"}
    rig.create(SHARD_GROUPS, "new", fresh)
    rig.start()
    for name in ("changed", "new"):
        rig.reaches(SHARD_GROUPS, name, "ProviderError")
    rig.upsert("other", 0)
    assert rig.groups().keys() == {"web", "other"}


def test_unset_replicas_change_nothing(rig):
    cloud = rig.add_shard(size=2)
    body = kinds.machine_pool(CLUSTER, HOME, "web", None, {})
    # The sandbox's minimal CRD has a default, in place of Cluster API's webhook.
    default = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/replicas/default"
    if "replicas" in rig.kube.create(MACHINE_POOLS, body, dry_run=True)["spec"]:
        rig.kube.patch(CRDS, "", "machinepools.cluster.x-k8s.io", [{"op": "remove", "path": default}])
    wait_for(lambda: "replicas" not in rig.kube.create(MACHINE_POOLS, body, dry_run=True)["spec"], "the CRD")
    rig.kube.create(MACHINE_POOLS, body)
    rig.create(POOLS, "web", {"group": "web", "shards": [A]})
    rig.start()
    assert "sets no replicas" in str(rig.reaches(POOLS, "web", "Reconciling")["status"])
    assert len(cloud.ids()) == 2
    assert rig.calls("UpsertGroup") == ["web"]  # ours, above


def test_a_new_pool_does_not_take_a_silent_shard_for_an_empty_one(rig):
    cloud = rig.add_shard(size=2)
    rig.stubs[A].hang = True
    rig.create(POOLS, "web", {"group": "web", "shards": [A]})
    rig.start()
    assert "size is unknown" in str(rig.reaches(POOLS, "web", "Reconciling")["status"])
    rig.stubs[A].hang = False
    rig.reaches(POOLS, "web", "Reconciled")
    assert (rig.get(MACHINE_POOLS, "web")["spec"]["replicas"], len(cloud.ids())) == (2, 2)

    rival = kinds.machine_pool(CLUSTER, HOME, "web", 0, {})
    rival["metadata"]["name"] = "another"
    rig.kube.create(MACHINE_POOLS, rival)
    assert "another, web" in str(rig.reaches(POOLS, "web", "Invalid")["status"])
    assert len(cloud.ids()) == 2


def test_a_duplicate_pools_shard_group_goes_without_its_vms(rig):
    rig.add_shard(A, size=1)
    cloud = rig.add_shard(B, size=1)
    rig.pool(1, [A], name="first")
    twin = rig.create(POOLS, "twin", {"group": "web", "shards": [A, B]})
    owner = reference_to(POOLS, twin) | {"controller": True}
    rig.create(SHARD_GROUPS, "twin", {"group": "web", "shard": B, "size": 1}, ownerReferences=[owner])
    rig.start()
    rig.reaches(POOLS, "twin", "DuplicateGroup")
    wait_for(lambda: rig.get(SHARD_GROUPS, "twin")["metadata"].get("finalizers"), "its finalizer")
    rig.delete(POOLS, "twin")
    rig.gone(SHARD_GROUPS, "twin")
    assert (rig.calls("DeleteGroup", B), len(cloud.ids())) == ([], 1)


def test_the_stock_operators_machine_of_a_long_named_pod_goes_when_that_ends(rig):
    rig.add_shard()
    name = "p" * 60
    pod = rig.pod(name, nodeName="elsewhere")
    rig.set_status(PODS, name, phase="Succeeded")
    owner = reference_to(PODS, pod) | {"controller": True}
    rig.create(NSTANCE_MACHINES, f"on-demand-{name}", {"group": "absent"}, ownerReferences=[owner])
    rig.start()
    rig.gone(NSTANCE_MACHINES, f"on-demand-{name}")


def test_only_an_empty_or_absent_node_is_acknowledged(rig):
    cloud, database = rig.add_shard(), "cnpg-" + "0f" * 12
    rig.upsert(database, 0)
    ids = {name: new_id() for name in ("database", "occupied", "absent")}
    for name, instance_id in ids.items():
        rig.do(rig.shard().create_instance(instance_id, database if name == "database" else rig.group))
        if name != "absent":
            rig.node(name, f"dev:///{rig.do(rig.shard().instance_status(instance_id)).provider_id}")
    rig.pod("guest", nodeName="occupied")
    rig.kube.patch(
        NODES,
        "",
        "occupied",
        {"status": {"conditions": [{"type": "Ready", "status": "True"}]}},
        subresource="status",
    )
    for instance_id in ids.values():
        rig.do(rig.cores[A].spot_notice(instance_id, 120))
    rig.start()
    wait_for(lambda: "deletionTimestamp" in rig.get(PODS, "guest")["metadata"], "the eviction")
    wait_for(lambda: ids["absent"] not in cloud.ids(), "an acknowledgement")
    assert set(rig.calls("AcknowledgeDrained")) == {ids["absent"]}
    rig.kube.delete(PODS, HOME, "guest", grace=0)
    wait_for(lambda: ids["occupied"] not in cloud.ids(), "the other acknowledgement")
    assert ids["database"] not in rig.calls("AcknowledgeDrained")
    assert not rig.kube.get(NODES, "", "database")["spec"].get("unschedulable")


def test_a_machine_waits_for_its_attached_and_its_local_volumes(rig):
    cloud = rig.add_shard()
    rig.start()
    rig.machine()
    status = wait_for(
        lambda: (found := rig.status(NSTANCE_MACHINES, "vm")).get("providerID") and found, "a VM"
    )
    rig.node("node", f"dev:///{status['providerID']}")

    def attach(volumes):
        rig.kube.patch(NODES, "", "node", {"status": {"volumesAttached": volumes}}, subresource="status")

    attach([{"name": "disk", "devicePath": ""}])
    rig.delete(NSTANCE_MACHINES, "vm")
    assert "volumes to detach" in str(rig.reaches(NSTANCE_MACHINES, "vm", "Draining")["status"])
    assert status["instanceID"] in cloud.ids()
    on_it = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node"]}]}
    local = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "persistentVolumeReclaimPolicy": "Retain",
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [on_it]}},
    }
    rig.kube.create(VOLUMES, {"metadata": {"name": "data"}, "spec": local})
    attach(None)
    wait_for(lambda: "node-local volume data" in str(rig.status(NSTANCE_MACHINES, "vm")), "the next wait")
    assert status["instanceID"] in cloud.ids()
    rig.kube.delete(VOLUMES, "", "data")
    rig.gone(NSTANCE_MACHINES, "vm")
    assert not cloud.ids()


def test_a_pod_gets_no_instance_type_that_is_not_allowed(rig):
    cloud = rig.add_shard()
    rig.start(allow=Allow(instance_types=("small",)))
    asked = {"nstance.dev/on-demand-group": rig.group, "nstance.dev/on-demand-instance-type": "large"}
    rig.pod("greedy", asked)
    wait_for(lambda: "allow.instance_types" in str(rig.kube.list(EVENTS, HOME)), "the refusal")
    assert (rig.kube.list(NSTANCE_MACHINES, HOME), list(cloud.ids())) == ([], [])


def test_the_kubeconfig_is_renewed_on_a_timer(rig):
    name, due = f"{CLUSTER}-kubeconfig", time.time() + 3
    rig.delete(SECRETS, name)
    metadata = {
        "namespace": HOME,
        "name": name,
        "annotations": {kinds.TOKEN_EXPIRY_ANNOTATION: format_time(due + 600)},
    }
    rig.kube.create(SECRETS, {"metadata": metadata})
    rig.add_shard()
    rig.start()
    secret = wait_for(lambda: "data" in (found := rig.get(SECRETS, name)) and found, "a new token")
    assert parse_time(secret["metadata"]["annotations"][kinds.TOKEN_EXPIRY_ANNOTATION]) >= int(due) + 3600
    assert secret["metadata"]["labels"] == {kinds.CLUSTER_LABEL: CLUSTER}
    token = yaml.safe_load(base64.b64decode(secret["data"]["value"]))["users"][0]["user"]["token"]
    review = rig.kube.request(
        "POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token}}
    )
    assert review["status"]["user"]["username"] == f"system:serviceaccount:{HOME}:nstance-capi-workload"


def test_a_missing_crd_is_named_and_waited_for(rig, caplog):
    crd = rig.kube.get(CRDS, "", f"nstanceclusters.{kinds.INFRASTRUCTURE}")
    name = crd["metadata"]["name"]
    rig.kube.delete(CRDS, "", name)
    wait_for(lambda: not rig.kube.get(CRDS, "", name), "the CRD to go")
    cloud, noticed = rig.add_shard(), new_id()
    rig.do(rig.shard().create_instance(noticed, rig.group))
    rig.do(rig.cores[A].spot_notice(noticed, 1200))
    rig.start()
    wait_for(lambda: "Install the CRD of NstanceCluster" in caplog.text, "the log line")
    wait_for(lambda: noticed not in cloud.ids(), "a drain meanwhile")
    rig.kube.create(CRDS, {"metadata": {"name": name}, "spec": crd["spec"]})
    rig.reaches(kinds.NSTANCE_CLUSTERS, CLUSTER, "Provisioned")
