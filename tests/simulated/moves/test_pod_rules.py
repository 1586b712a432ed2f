"""The user's hard rules about other pods are met, or the one that cannot be is named.

The scheduler of the virtual clock knows none of these rules, so whatever holds here is the plugin's doing.
"""

import asyncio
from itertools import cycle

import pytest

from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import EVENTS, NAMESPACES, NODES, PODS
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, ZONE_LABEL
from cnpg_nstance.sandbox.objects import label, name_of
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.store import kind_of
from tests.harness.virtual.story import Database, story

HYPERVISOR = "example.test/hypervisor"
WEB, OWN = {"app": "web"}, {"cnpg.io/cluster": "db"}


def required(kind, key, labels, **more):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": labels}, **more}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def near(key, labels=WEB, **more):
    return required("additionalPodAffinity", key, labels, **more)


def away_from(key, labels=WEB, **more):
    return required("additionalPodAntiAffinity", key, labels, **more)


def spread(key, labels=OWN, **more):
    constraint = {"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **more}
    return {"topologySpreadConstraints": [{**constraint, "labelSelector": {"matchLabels": labels}}]}


def add_pod(stage, zone, name="web", labels=WEB, namespace="default"):
    spec = {"nodeName": f"worker-{zone}", "containers": [{"name": "a", "image": "a"}]}
    metadata = {"namespace": namespace, "name": name, "labels": labels}
    stage.store.create(PODS, {"metadata": metadata, "spec": spec})


def put_on_hypervisors(stage, hosts):
    """The ordinary Nodes are on host1 to host3. Each VM registers on the next of `hosts`, which is a list."""

    def put(node, host):
        stage.store.patch(NODES, "", name_of(node), {"metadata": {"labels": {HYPERVISOR: host}}})

    def registered(kind, old, new):
        if kind == kind_of(NODES) and not old and (host := hosts.pop(0) if len(hosts) > 1 else hosts[0]):
            asyncio.get_running_loop().call_soon(put, new, host)

    for node, host in zip(stage.store.all(NODES), cycle(["host1", "host2", "host3"])):
        put(node, host)
    stage.store.listeners.append(registered)


def domains(db, key):
    """Of the instances that have a Node."""
    nodes = filter(None, map(db.node, db.pods()))
    return sorted(label(db.store.need(NODES, "", node), key) for node in nodes)


def uids(db):
    return {name: pod["metadata"]["uid"] for name, pod in db.pods().items()}


def warnings(db):
    return {event["reason"] for event in db.store.all(EVENTS) if event["type"] == "Warning"}


@pytest.mark.parametrize("instances", [1, 2])
@pytest.mark.parametrize(
    ("rule", "named"),
    [
        (near(HOSTNAME_LABEL), f"pod affinity on {HOSTNAME_LABEL} for the pods app=web"),
        (near(HYPERVISOR), f"pod affinity on {HYPERVISOR} for the pods app=web"),
        (near("example.test/unset"), "pod affinity on example.test/unset"),
        (away_from(HYPERVISOR, {"app": "batch"}), f"anti-affinity on {HYPERVISOR} for the pods app=batch"),
    ],
    ids=["same Node", "same hypervisor", "a key that no VM has", "another hypervisor"],
)
@story()
async def test_no_instance_is_stopped_for_a_vm_that_its_rule_excludes(stage, instances, rule, named):
    put_on_hypervisors(stage, ["host3"])
    add_pod(stage, "zone-a")
    add_pod(stage, "zone-c", "batch", {"app": "batch"})
    db = await Database(stage).start(instances, plugin=False, **rule)
    before = uids(db)
    db.set_parameters()
    if instances == 1:
        await db.shows("NeedsApproval")
        await ask_for_replacement(stage.api, "default", "db-1", assume_lost=False)
    assert named in await db.shows("DoesNotFit")
    assert await holds_for(120, lambda: uids(db) == before and len(stage.cloud.ledger()) == 1)
    assert "DoesNotFit" in warnings(db)

    db.change(plugins=[])
    await until(lambda: not stage.cloud.live(), "the VM to be released")
    assert uids(db) == before


@story()
async def test_a_move_goes_on_by_itself_once_the_pod_that_was_in_its_way_has_gone(stage):
    put_on_hypervisors(stage, ["host2", "host1"])
    db = await Database(stage).start(1, **away_from(HYPERVISOR))
    add_pod(stage, "zone-a")
    db.resize()
    await db.shows("DoesNotFit")
    stage.store.delete(PODS, "default", "web")
    await until(lambda: db.types() == ["large"], "the resize")
    await db.settled()
    assert (await db.reasons(), len(stage.cloud.ledger())) == ({}, 2)


@pytest.mark.parametrize(
    ("rule", "zones"),
    [
        (near(ZONE_LABEL), {"zone-b"}),
        (away_from(ZONE_LABEL), {"zone-a", "zone-c"}),
        (near(ZONE_LABEL, namespaces=["shop"]), {"zone-c"}),
        (near(ZONE_LABEL, namespaceSelector={"matchLabels": {"team": "shop"}}), {"zone-c"}),
        (away_from(ZONE_LABEL, namespaceSelector={}), {"zone-a"}),
    ],
    ids=["near", "away", "a named namespace", "a selected namespace", "every namespace"],
)
@story()
async def test_vms_are_bought_in_the_zones_that_a_rule_allows(stage, rule, zones):
    stage.store.create(NAMESPACES, {"metadata": {"name": "shop", "labels": {"team": "shop"}}})
    add_pod(stage, "zone-b")
    add_pod(stage, "zone-c", namespace="shop")
    db = await Database(stage).start(3, **rule)
    assert (set(domains(db, ZONE_LABEL)), len(stage.cloud.live())) == (zones, 3)


@story()
async def test_a_rule_that_leaves_no_zone_is_named(stage):
    db = Database(stage).create(1, **near(ZONE_LABEL))
    assert f"pod affinity on {ZONE_LABEL} for the pods app=web" in await db.shows("NoShard")
    add_pod(stage, "zone-b")
    await db.settled()
    assert (domains(db, ZONE_LABEL), len(stage.cloud.live())) == (["zone-b"], 1)


APART = {
    "spread": spread(HYPERVISOR),
    "spread with minDomains": spread(HYPERVISOR, minDomains=3),
    "anti-affinity": away_from(HYPERVISOR, OWN),
    "CloudNativePG's anti-affinity": {
        "affinity": {"podAntiAffinityType": "required", "topologyKey": HYPERVISOR}
    },
}


@pytest.mark.parametrize("rule", APART)
@story()
async def test_instances_that_must_be_apart_do_not_share_a_hypervisor(stage, rule):
    put_on_hypervisors(stage, hosts := ["host1"])
    db = Database(stage).create(3, **APART[rule])
    message = await db.shows("DoesNotFit")
    assert f"{'spread constraint' if 'spread' in rule else 'anti-affinity'} on {HYPERVISOR}" in message
    assert await holds_for(200, lambda: len(domains(db, HYPERVISOR)) <= 1)
    assert (domains(db, HYPERVISOR), len(stage.cloud.ledger())) == (["host1"], 3)
    assert "DoesNotFit" in warnings(db)

    # As the message says.
    for instance, host in (("db-2", "host2"), ("db-3", "host3")):
        while instance not in await db.shows("DoesNotFit"):
            await asyncio.sleep(1)
        hosts[:] = [host]
        await ask_for_replacement(stage.api, "default", instance, assume_lost=False)
        await until(lambda instance=instance: db.serves(instance), "its start")
    await db.settled()
    assert (domains(db, HYPERVISOR), len(stage.cloud.live())) == (["host1", "host2", "host3"], 3)


@pytest.mark.parametrize("rule", APART)
@story()
async def test_a_move_may_stay_on_its_own_hypervisor_but_not_join_another_instance(stage, rule):
    put_on_hypervisors(stage, hosts := ["host1", "host2", "host3"])
    db = await Database(stage).start(2, **APART[rule])
    primarys, replicas = (label(stage.store.need(NODES, "", db.node(f"db-{n}")), HYPERVISOR) for n in (1, 2))
    hosts[:] = [replicas]
    db.resize()
    assert "db-1 cannot meet" in await db.shows("DoesNotFit")
    assert await holds_for(120, lambda: db.primary() == "db-1")
    assert (db.types(), domains(db, HYPERVISOR)) == (["small", "large"], sorted([primarys, replicas]))


@pytest.mark.parametrize(
    "rule",
    [
        spread(HOSTNAME_LABEL),
        spread(HYPERVISOR, maxSkew=3),
        spread(HYPERVISOR, whenUnsatisfiable="ScheduleAnyway"),
        near(HYPERVISOR, OWN),
    ],
    ids=["spread over Nodes", "a wide skew", "a soft spread", "together"],
)
@story()
async def test_a_rule_that_is_met_holds_nothing_up(stage, rule):
    put_on_hypervisors(stage, ["host1"])
    db = await Database(stage).start(3, **rule)
    db.resize()
    await until(lambda: db.types() == ["large"] * 3, "the resize")
    assert (len(stage.cloud.ledger()), warnings(db)) == (6, set())


@story()
async def test_a_spread_does_not_count_a_pod_that_is_being_deleted(stage):
    put_on_hypervisors(stage, ["host1"])
    add_pod(stage, "zone-a", labels=OWN)
    stage.store.patch(PODS, "default", "web", {"metadata": {"finalizers": ["example.test/keep"]}})
    stage.store.delete(PODS, "default", "web")
    db = await Database(stage).start(1, **spread(HYPERVISOR))
    assert domains(db, HYPERVISOR) == ["host1"]


@pytest.mark.parametrize("empty", ["zone-a", "zone-b"])
@story()
async def test_a_zone_spread_counts_the_other_pods_that_it_selects(stage, empty):
    for zone in {"zone-a", "zone-b", "zone-c"} - {empty}:
        add_pod(stage, zone, f"web-{zone}")
        add_pod(stage, zone, f"second-web-{zone}")
    db = await Database(stage).start(2, **spread(ZONE_LABEL, WEB))
    assert (domains(db, ZONE_LABEL), len(stage.cloud.live())) == ([empty] * 2, 2)


@story()
async def test_a_zone_spread_keeps_its_least_number_of_domains(stage):
    db = Database(stage).create(3, **spread(ZONE_LABEL, minDomains=3))
    db.set_parameters(shards="zone-a, zone-b")
    await until(lambda: db.serves("db-2"), "two instances")
    assert f"spread constraint on {ZONE_LABEL}" in await db.shows("NoShard")
    assert domains(db, ZONE_LABEL) == ["zone-a", "zone-b"]
