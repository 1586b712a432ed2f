"""Pools, shard groups and imports, with the plugin's own process under its own role."""

import time

import pytest

from cnpg_nstance.clusterapi import kinds
from cnpg_nstance.clusterapi.kinds import MACHINE_POOLS, NSTANCE_CLUSTERS, POOLS, SHARD_GROUPS
from cnpg_nstance.clusterapi.sync import SETTLE
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import LEASES, NODES
from cnpg_nstance.text.values import format_time
from tests.harness.wait import wait_for
from tests.sandbox.clusterapi.user import CLUSTER, ZONES, A, B, C, User


def published(user, count, name="pool"):
    def ids():
        found = (user.get(POOLS, name) or {}).get("spec", {}).get("providerIDList", [])
        return len(found) == count == user.status(POOLS, name).get("replicas") and [found]

    return wait_for(ids, lambda: f"{count} provider ids: {user.get(POOLS, name)}")[0]


def test_it_holds_the_stock_operators_lease_and_bootstraps_the_cluster(user):
    cluster = user.home.reaches(NSTANCE_CLUSTERS, CLUSTER, "Provisioned")
    assert cluster["status"]["initialization"] == {"provisioned": True}
    assert cluster["spec"]["controlPlaneEndpoint"]["host"] == "127.0.0.1"
    wait_for(lambda: user.has_secret(f"{CLUSTER}-kubeconfig"), "the kubeconfig")
    assert user.home.get(kinds.CAPI_CLUSTERS, CLUSTER)["spec"]["infrastructureRef"]["name"] == CLUSTER
    assert user.home.get(LEASES, "nstance-operator-leader-election")["spec"]["holderIdentity"]


def test_five_replicas_spread_as_two_two_one_and_go_again(user):
    user.pool(5, ZONES)
    user.has_vms({A: 2, B: 2, C: 1})
    nodes = [user.kube.get(NODES, "", vm["node"]) for vm in user.vms()]
    assert published(user, 5) == sorted(node["spec"]["providerID"] for node in nodes)
    pool = user.reaches(POOLS, "pool", "Reconciled")
    assert pool["status"]["ready"]
    assert pool["status"]["initialization"]["provisioned"]
    assert kinds.MANAGED_BY not in pool["metadata"].get("annotations", {})
    assert user.event("SyncSucceeded")

    user.edit(MACHINE_POOLS, "pool", replicas=0)
    user.has_vms({})
    assert published(user, 0) == []
    assert len(user.ledger()) == 5

    user.delete(POOLS, "pool")
    user.gone(POOLS, "pool")
    assert user.kube.list(SHARD_GROUPS, user.namespace) == []
    assert user.group not in [group["key"] for group in user.sandbox.groups()]
    assert user.get(MACHINE_POOLS, "pool")


def test_an_import_waits_for_every_shard_and_moves_nothing(user):
    home, group, database = user.home, user.group, "cnpg-" + "ab" * 12
    with user.sandbox.shard(C, "down"):  # so that no import gets between these two steps
        user.upsert(B, 4, instance_type="large", vars={"ALL": "1", "ZONE": "b"})
        user.has_vms({B: 4})
        user.sandbox.set_shard(B, "down")
    with user.sandbox.shard(B, "down"):
        user.upsert(A, 1, instance_type="small", vars={"ALL": "1", "ZONE": "a"})
        user.upsert(A, 0, group=database)
        user.has_vms({A: 1, B: 4})
        due = time.monotonic() + SETTLE + 1
        wait_for(lambda: time.monotonic() > due, "the time by which it would have been imported")
        assert not home.get(POOLS, group)

    pool = home.reaches(POOLS, group, "Reconciled")
    published(home, 5, group)
    pool["spec"].pop("providerIDList", None)
    common = {"template": "postgres", "subnetPool": "default", "vars": {"ALL": "1"}}
    assert pool["spec"] == {"group": group, "shards": [A, B], **common}
    machine_pool = home.get(MACHINE_POOLS, group)
    assert (machine_pool["spec"]["replicas"], machine_pool["metadata"]["generation"]) == (5, 1)
    assert len(user.calls("UpsertGroup", group)) == 2  # ours, above
    assert not home.get(POOLS, database)

    home.edit(POOLS, group, vars={"ALL": "2"})
    home.edit(MACHINE_POOLS, group, replicas=6)
    user.has_vms({A: 2, B: 4})
    published(home, 6, group)
    assert len(user.ledger()) == 6
    assert home.get(POOLS, group)["spec"]["vars"] == {"ALL": "2"}
    assert [g["vars"]["ALL"] for g in user.sandbox.groups() if g["key"] == group] == ["2", "2"]


def test_a_pool_over_a_running_group_starts_from_its_size(user):
    with user.sandbox.shard(C, "down"):  # so that no import gets there first
        user.upsert(A, 2)
        user.create(POOLS, "pool", {"group": user.group, "shards": [A]})
        user.reaches(POOLS, "pool", "Reconciled")
    assert user.get(MACHINE_POOLS, "pool")["spec"]["replicas"] == 2

    user.edit(POOLS, "pool", shards=[A, B])
    assert "From 2 in zone-a to 1 in zone-a, 1 in zone-b" in user.event("Rebalancing")
    user.reaches(SHARD_GROUPS, f"{user.group}--{B}", "ProviderError")  # a new group needs a template
    assert user.get(SHARD_GROUPS, f"{user.group}--{A}")["spec"]["size"] == 2
    user.edit(POOLS, "pool", template="postgres")
    user.has_vms({A: 1, B: 1})
    user.edit(POOLS, "pool", shards=[B])
    user.has_vms({B: 2})
    user.gone(SHARD_GROUPS, f"{user.group}--{A}")


def test_only_the_oldest_pool_of_a_group_acts_or_deletes(user):
    user.pool(1, [A], name="not-named-after-its-group")
    user.has_vms({A: 1})
    other = User(user.kube, group=user.group)
    other.kube.create(MACHINE_POOLS, kinds.machine_pool(CLUSTER, other.namespace, "twin", 3, {}))
    copies = {
        POOLS: ({"shards": [A]}, kinds.POOL_FINALIZER),
        SHARD_GROUPS: ({"shard": A, "size": 0}, kinds.SHARD_GROUP_FINALIZER),
    }
    made = user.get(SHARD_GROUPS, f"{user.group}--{A}")["metadata"]["creationTimestamp"]
    wait_for(lambda: format_time(time.time()) > made, "the next second")
    for kind, (spec, finalizer) in copies.items():
        other.create(kind, "twin", {"group": user.group, **spec}, finalizers=[finalizer])
        other.reaches(kind, "twin", "DuplicateGroup")
        other.delete(kind, "twin")
        other.gone(kind, "twin")
    user.reaches(POOLS, "not-named-after-its-group", "Reconciled")
    assert user.vms() == user.ledger()
    assert not user.calls("DeleteGroup", user.group)
    assert not user.home.get(POOLS, user.group)


def test_a_group_cannot_change_and_a_shard_cannot_repeat(user):
    user.empty_group([A])
    with pytest.raises(Refused, match="group cannot be changed"):
        user.edit(POOLS, "pool", group="other")
    with pytest.raises(Refused, match="listed once"):
        user.edit(POOLS, "pool", shards=[A, B, A])
    user.edit(POOLS, "pool", shards=[A, "zone-x"])
    assert "zone-a, zone-b, zone-c" in str(user.reaches(POOLS, "pool", "Invalid")["status"])


def test_drift_and_failures_are_noticed_without_an_edit(user):
    name = f"{user.group}--{A}"
    user.pool(1, [A], template="missing")
    user.reaches(SHARD_GROUPS, name, "ProviderError")
    assert "template missing not found" in user.event("ProviderError")
    user.edit(POOLS, "pool", template="postgres")
    user.has_vms({A: 1})
    user.on_shard(A, lambda shard: shard.delete_group(user.group))
    wait_for(lambda: len(user.ledger()) == 2, "the group to be made again")
    user.has_vms({A: 1})

    first = user.get(SHARD_GROUPS, name)["metadata"]["uid"]
    user.delete(SHARD_GROUPS, name)
    wait_for(lambda: (new := user.get(SHARD_GROUPS, name)) and new["metadata"]["uid"] != first, "a new one")
    user.reaches(SHARD_GROUPS, name, "SyncSucceeded")
    assert len(user.calls("DeleteGroup", user.group)) == 1  # ours, above


def test_a_dead_shard_keeps_its_ids_and_holds_up_no_other(user):
    name = f"{user.group}--{C}"
    user.pool(2, [A, C])
    before = published(user, 2)
    with user.sandbox.shard(C, "down"):
        user.reaches(SHARD_GROUPS, name, "ShardUnreachable", of="ShardReachable")
        user.edit(MACHINE_POOLS, "pool", replicas=3)
        assert set(before) < set(published(user, 3))
    user.reaches(SHARD_GROUPS, name, "Connected", of="ShardReachable")
    assert user.event("ShardUnreachable")


def test_a_shards_own_failure_becomes_an_event(user):
    user.empty_group([A])
    with user.sandbox.fault("sold_out", user.group):
        user.edit(MACHINE_POOLS, "pool", replicas=1)
        assert "InsufficientInstanceCapacity" in user.event("ProviderError")


def test_an_unconfigured_shard_keeps_the_finalizer(user):
    user.create(SHARD_GROUPS, "far", {"group": user.group, "shard": "zone-x", "size": 1})
    user.reaches(SHARD_GROUPS, "far", "ShardUnreachable")
    user.delete(SHARD_GROUPS, "far")
    assert "zone-x is not in the config" in user.event("DeleteFailed")
    assert user.reaches(SHARD_GROUPS, "far", "DeleteFailed")["metadata"]["finalizers"]
