"""NstanceMachines, on-demand Pods and drains, with the plugin's own process under its own role."""

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.kinds import MACHINES, NSTANCE_MACHINES, POOLS
from cnpg_nstance.kube.resources import CLAIMS, DISRUPTION_BUDGETS, NODES, PODS
from tests.harness.wait import wait_for
from tests.sandbox.clusterapi.user import CLUSTER, A, B, C, User

GROUP = "nstance.dev/on-demand-group"


def cordoned(user, node):
    wait_for(lambda: user.kube.get(NODES, "", node)["spec"].get("unschedulable"), f"a cordon on {node}")


def refusals(user, pod):
    """How often a disruption budget has refused to let it go."""
    asked = [each for each in user.sandbox.plugin_writes() if each["responseStatus"]["code"] == 429]
    return sum((r["objectRef"]["namespace"], r["objectRef"]["name"]) == (user.namespace, pod) for r in asked)


def test_a_machine_is_linked_to_its_node_and_drained_before_deletion(user):
    user.empty_group()
    with user.sandbox.fault("hold_boot", user.group):
        user.machine(failure_domain=B, instanceType="large")
        assert not user.reaches(NSTANCE_MACHINES, "vm", "NotRunning")["status"]["ready"]
    machine = user.reaches(NSTANCE_MACHINES, "vm", "Running")
    [vm] = user.ledger()
    assert (vm["shard"], vm["instance_type"], vm["instance_id"]) == (
        B,
        "large",
        machine["status"]["instanceID"],
    )
    assert machine["spec"]["providerID"] == user.kube.get(NODES, "", vm["node"])["spec"]["providerID"]
    assert machine["status"]["initialization"]["provisioned"]
    assert wait_for(lambda: user.status(MACHINES, "vm").get("nodeRef"), "nodeRef") == {"name": vm["node"]}

    user.protected_pod("guest", vm["node"])
    user.delete(NSTANCE_MACHINES, "vm")
    assert "guest" in str(user.reaches(NSTANCE_MACHINES, "vm", "Draining")["status"])
    assert user.vms()
    user.delete(DISRUPTION_BUDGETS, "guest")
    user.gone(NSTANCE_MACHINES, "vm")
    assert not user.vms()
    assert not user.get(PODS, "guest")
    assert not user.kube.get(NODES, "", vm["node"])


def test_nothing_happens_in_a_paused_cluster(user):
    user.empty_group([A])
    other = User(user.kube, group=user.group)
    other.create(kinds.CAPI_CLUSTERS, CLUSTER, {"paused": True})
    user.machine("before")
    user.reaches(NSTANCE_MACHINES, "before", "Running")  # by now the pause is known
    other.machine()
    user.machine("after")
    user.reaches(NSTANCE_MACHINES, "after", "Running")
    assert other.status(NSTANCE_MACHINES, "vm") == {}
    other.edit(kinds.CAPI_CLUSTERS, CLUSTER, paused=False)
    other.reaches(NSTANCE_MACHINES, "vm", "Running")


def test_no_copy_touches_the_originals_vm(user):
    user.empty_group([A])
    user.machine()
    original = user.reaches(NSTANCE_MACHINES, "vm", "Running")
    other, status = User(user.kube), original["status"]
    unclaimed = {name: value for name, value in status.items() if name != "claim"}
    for name, copied in (("bare", {}), ("whole", status), ("unclaimed", unclaimed)):
        paused = {kinds.PAUSED_ANNOTATION: ""}
        other.create(
            NSTANCE_MACHINES, name, original["spec"], finalizers=[kinds.MACHINE_FINALIZER], annotations=paused
        )
        other.set_status(NSTANCE_MACHINES, name, **copied)
        other.annotate(NSTANCE_MACHINES, name, {kinds.PAUSED_ANNOTATION: None})
        other.reaches(NSTANCE_MACHINES, name, "Copied")
        other.delete(NSTANCE_MACHINES, name)
        other.gone(NSTANCE_MACHINES, name)
    assert [vm["ended_by"] for vm in user.ledger()] == [None]
    assert not user.kube.get(NODES, "", status["nodeName"])["spec"].get("unschedulable")


def test_an_annotated_pod_runs_on_its_vm_and_gives_it_back(user):
    user.empty_group()
    user.pod("job", {GROUP: user.group, "nstance.dev/on-demand-instance-type": "large"})
    node = user.running("job")
    assert [(vm["node"], vm["instance_type"]) for vm in user.ledger()] == [(node, "large")]
    assert {"key": kinds.ON_DEMAND, "effect": "NoSchedule"} in user.kube.get(NODES, "", node)["spec"][
        "taints"
    ]
    assert user.get(MACHINES, "on-demand-job")["spec"]["clusterName"] == CLUSTER
    assert user.get(kinds.CAPI_CLUSTERS, CLUSTER)
    owners = user.get(NSTANCE_MACHINES, "on-demand-job")["metadata"]["ownerReferences"]
    assert not any(owner.get("controller") for owner in owners)

    with user.sandbox.fault("hold_shutdown", user.namespace):
        user.annotate(PODS, "job", {GROUP: None})
        user.delete(PODS, "job")
        spelled = {"on-demand.nstance.dev/group": user.group, "on-demand.nstance.dev/instance-type": "large"}
        user.pod("later", spelled)
        node = user.running("later")  # by now the controller has seen the deletion
        assert (node, "large") in [(vm["node"], vm["instance_type"]) for vm in user.vms()]
        assert "deletionTimestamp" not in user.get(NSTANCE_MACHINES, "on-demand-job")["metadata"]
    user.gone(PODS, "job")
    user.set_status(PODS, "later", phase="Succeeded")
    user.has_vms({})
    user.gone(NSTANCE_MACHINES, "on-demand-later")
    assert user.kube.list(MACHINES, user.namespace) == []
    wait_for(lambda: not user.get(PODS, "later")["metadata"].get("finalizers"), "the finalizer to go")


def test_a_pod_of_the_same_name_gets_a_new_vm(user):
    user.empty_group([A])
    user.pod("job", {GROUP: user.group})
    first = user.running("job")
    user.protected_pod("guest", first)  # keeps the first NstanceMachine around
    user.delete(PODS, "job")
    user.gone(PODS, "job")
    user.pod("job", {GROUP: user.group})
    user.event("NameInUse")
    user.delete(DISRUPTION_BUDGETS, "guest")
    second = user.running("job")
    assert [(vm["node"], vm["ended_by"]) for vm in user.ledger()] == [(first, "terminated"), (second, None)]


def test_a_pods_vm_starts_in_the_zone_of_its_volume(user):
    user.empty_group()
    user.create(
        CLAIMS, "data", {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    )
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    user.pod("first", volumes=volumes, nodeSelector={"kubernetes.io/hostname": f"worker-{C}"})
    user.running("first")
    user.delete(PODS, "first")
    user.pod("job", {GROUP: user.group}, volumes=volumes)
    node = user.running("job")
    assert [(vm["node"], vm["shard"]) for vm in user.ledger()] == [(node, C)]
    assert user.get(MACHINES, "on-demand-job")["spec"]["failureDomain"] == C


def test_a_pod_without_the_gate_is_bound_if_it_still_can_be(user):
    user.empty_group([A])
    # Annotated only once created, so that the admission policy adds no gate.
    user.pod("waiting", schedulerName="nobody")
    user.pod("placed", nodeName=f"worker-{A}")
    for name in ("placed", "waiting"):
        user.annotate(PODS, name, {GROUP: user.group})
    assert kinds.ON_DEMAND in user.event("ScheduledElsewhere")
    node = user.running("waiting")
    assert [vm["node"] for vm in user.ledger()] == [node]


def test_a_pod_whose_vm_is_taken_away_gets_no_other(user):
    user.empty_group([A])
    user.pod("job", {GROUP: user.group})
    user.running("job")
    with user.sandbox.fault("hold_shutdown", user.namespace):
        user.delete(NSTANCE_MACHINES, "on-demand-job")
        user.reaches(NSTANCE_MACHINES, "on-demand-job", "Draining")
    user.gone(PODS, "job")
    user.gone(NSTANCE_MACHINES, "on-demand-job")
    assert [vm["ended_by"] for vm in user.ledger()] == ["terminated"]


def test_a_cancelled_request_frees_the_pod_and_the_vm(user):
    user.empty_group([A])
    with user.sandbox.fault("never_join", user.group):
        user.pod("job", {GROUP: user.group})
        wait_for(user.vms, "a VM")
    user.annotate(PODS, "job", {GROUP: None})
    user.running("job")
    user.gone(NSTANCE_MACHINES, "on-demand-job")
    assert not user.vms()


def test_notices_are_drained_side_by_side_and_refusals_retried(user):
    user.pool(2, [A])
    user.has_vms({A: 2})
    slow, quick = user.vms()
    user.protected_pod("guarded", slow["node"])
    user.pod("free", nodeName=quick["node"])
    user.sandbox.drain(slow["node"], quick["node"])
    wait_for(lambda: user.calls("AcknowledgeDrained", quick["instance_id"]), "the first acknowledgement")
    assert not user.get(PODS, "free")
    cordoned(user, slow["node"])
    wait_for(lambda: refusals(user, "guarded") >= 2, "a second eviction")
    assert not user.calls("AcknowledgeDrained", slow["instance_id"])
    user.delete(DISRUPTION_BUDGETS, "guarded")
    wait_for(lambda: user.calls("AcknowledgeDrained", slow["instance_id"]), "the second acknowledgement")
    assert not user.get(PODS, "guarded")


def test_a_settled_system_writes_nothing_after_a_restart(user):
    user.pool(1, [A])
    user.pod("job", {GROUP: user.group})
    user.running("job")
    instance_id = user.reaches(NSTANCE_MACHINES, "on-demand-job", "Running")["status"]["instanceID"]

    def pool_has_settled():
        pool = user.get(POOLS, "pool")
        current = pool["status"].get("observedGeneration") == pool["metadata"]["generation"]
        return current and pool["status"]["ready"] and pool["spec"].get("providerIDList")

    wait_for(pool_has_settled, "the pool's Node")
    wait_for(lambda: user.status(MACHINES, "on-demand-job").get("nodeRef"), "nodeRef")
    user.sandbox.stop_plugin()

    def writes():
        about = [each["objectRef"] for each in user.sandbox.plugin_writes()]
        return [each for each in about if each.get("namespace") == user.namespace], user.calls(
            "UpsertGroup", user.group
        )

    before, polls = writes(), len(user.calls("GetInstanceStatus", instance_id))
    user.start_mode()
    wait_for(lambda: len(user.calls("GetInstanceStatus", instance_id)) > polls, "a look at the VM")
    later = User(user.kube)
    later.pool(0, [A])
    later.reaches(POOLS, "pool", "Reconciled")  # queued behind everything that was there
    assert writes() == before
