"""What `doctor` says of networks, of what a dead plugin left, and of Nodes without a record."""

import json
import re
from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import instance_labels
from cnpg_nstance.cnpg.objects import PARKED
from cnpg_nstance.commands.doctor import leftovers, machines, network, setup
from cnpg_nstance.commands.doctor.facts import Facts, LeaseAccess, NstanceFacts, Permission, ShardFacts
from cnpg_nstance.commands.doctor.install import Install
from cnpg_nstance.config.model import Defaults, Template
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.postgres.record import Failure, Spec, manifest, sealed
from cnpg_nstance.serve.lease_note import Report
from cnpg_nstance.text.values import format_time
from tests.harness.snapshots import CONFIG
from tests.harness.virtual.store import merged

NOW = 1_800_000_000
META = {"namespace": "shop", "name": "db"}
CLUSTER = {"metadata": META, "spec": {"plugins": [{"name": names.PLUGIN}]}}
POD = {
    "metadata": META | {"name": "db-1", "labels": instance_labels("db") | {"cnpg.io/instanceName": "db-1"}},
    "spec": {"containers": []},
    "status": {"podIP": "127.1.2.3"},
}
OPERATORS = {"namespaceSelector": {"matchLabels": {"tier": "system"}}}
ONLY_CNPG = {"podSelector": {"matchLabels": {"app.kubernetes.io/name": "cloudnative-pg"}}}


def problems(check, **facts):
    return [each for each in check(Facts(NOW, "cnpg-system", **facts)) if each.level != "ok"]


def policy(direction, *rules, pods=None):
    metadata = {"namespace": "shop" if direction == "ingress" else "cnpg-system", "name": "strict"}
    spec = {"podSelector": {"matchLabels": pods or {}}, "policyTypes": [direction.capitalize()]}
    return {"metadata": metadata, "spec": spec | {direction: list(rules)}}


def blocked(*policies, cluster=CLUSTER):
    namespaces = [{"metadata": {"name": "cnpg-system", "labels": {"tier": "system"}}}]
    return problems(
        network.check_instances,
        network_policies=list(policies),
        namespaces=namespaces,
        clusters=[cluster],
        pods=[POD],
    )


@pytest.mark.parametrize(
    "strict",
    [
        policy("ingress"),
        policy("ingress", {"from": [OPERATORS | ONLY_CNPG], "ports": [{"port": 8000}]}),
        policy("ingress", {"from": [{"podSelector": {}}]}),
        policy("ingress", {"ports": [{"port": 5432}, {"port": 8000, "protocol": "UDP"}]}),
        policy("egress", {"ports": [{"port": 443}]}),
        policy("egress", {"to": [{"ipBlock": {"cidr": "127.0.0.0/8", "except": ["127.1.0.0/16"]}}]}),
    ],
)
def test_a_policy_that_blocks_the_status_port_is_named_and_the_printed_one_opens_it(strict):
    [finding] = blocked(strict)
    assert ("/strict" in finding.message, "shop/db" in finding.message) == (True, True)
    assert blocked(strict, finding.manifest) == []
    assert blocked(strict, cluster={"metadata": META}) == []


@pytest.mark.parametrize(
    "harmless",
    [
        policy("ingress", {}),
        policy("ingress", pods={"app": "web"}),
        policy("ingress", {"from": [OPERATORS], "ports": [{"port": "status"}]}),
        policy("ingress", {"ports": [{"port": 5000, "endPort": 9000}]}),
        policy("egress", {"to": [{"ipBlock": {"cidr": "127.0.0.0/8"}}]}),
    ],
)
def test_other_policies_pass(harmless):
    assert blocked(harmless) == []


def test_an_instance_that_does_not_answer_is_a_failure():
    waiting = {"type": "Waiting", "status": "True", "reason": "WALUnknown"}
    record = manifest("shop", "db", "db-vm1", Spec("a", "id")) | {"status": {"conditions": [waiting]}}
    [finding] = problems(network.check_instances, records=[record])
    assert (finding.level, "cnpg-nstance status db -n shop" in finding.fix) == ("FAIL", True)


def left_since(since):
    own = json.dumps({"db-1": {"pod": "uid", "since": since}})
    fences = {"cnpg.io/fencedInstances": '["db-1", "db-2"]', names.FENCE_ANNOTATION: own}
    paused = {"spec": {"pgbouncer": {"paused": True}}}
    return {
        "clusters": [{"metadata": META | {"annotations": fences}}],
        "poolers": [
            paused | {"metadata": META | {"annotations": {names.POOLER_ANNOTATION: str(since)}}},
            paused | {"metadata": META | {"name": "theirs"}},
        ],
    }


HELD = {"spec": {"holderIdentity": "a", "renewTime": format_time(NOW), "leaseDurationSeconds": 15}}


@pytest.mark.parametrize(
    ("check", "lease", "age", "level"),
    [
        (leftovers.check_leftovers, HELD, 5, "warn"),
        (leftovers.check_leftovers, HELD, 900, "FAIL"),
        (leftovers.check_leftovers, {}, 5, "FAIL"),
        (leftovers.check_before_uninstall, HELD, 5, "FAIL"),
    ],
)
def test_our_fence_and_our_pause_are_named_without_the_stanza(check, lease, age, level):
    fence, pause = problems(check, own_lease=lease, **left_since(NOW - age))
    assert (fence.level, pause.level) == (level, level)
    assert ("shop/db-1" in fence.message, "Pooler shop/db" in pause.message) == (True, True)


def test_the_printed_patch_ends_the_pause():
    pooler = left_since(0)["poolers"][0]
    [finding] = problems(leftovers.check_leftovers, poolers=[pooler])
    resumed = merged(pooler, json.loads(re.search("-p '(.*)'", finding.fix)[1]))
    assert resumed["spec"]["pgbouncer"]["paused"] is False
    assert problems(leftovers.check_leftovers, poolers=[resumed]) == []


def test_a_parked_claim_stands_in_the_way_of_an_uninstall():
    claims = [
        {"metadata": META | {"annotations": {"cnpg.io/pvcStatus": each}}, "spec": {}}
        for each in (PARKED, "ready")
    ]
    [finding] = problems(leftovers.check_before_uninstall, claims=claims)
    assert (finding.level, "annotate pvc db -n shop" in finding.fix) == ("FAIL", True)


def node(name, provider_id="", ready=True):
    spec = {"providerID": provider_id, "taints": [{"key": names.TAINT, "effect": "NoSchedule"}]}
    condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": format_time(NOW)}
    return {"metadata": {"name": name}, "spec": spec, "status": {"conditions": [condition]}}


LOST = new_instance_id("pgm", NOW)


@pytest.mark.parametrize(
    ("found", "level", "words"),
    [
        (node("ip-1", "aws:///a/i-replacement"), "warn", "it deletes that VM"),
        (node(new_instance_id("pgs", NOW)), "warn", "it deletes that VM"),
        (node("ip-2", "aws:///a/i-dead", ready=False), "warn", "soon deletes the Node"),
        (node(LOST, "aws:///a/i-lost"), "FAIL", "aws:///a/i-lost"),
        (node(LOST), "FAIL", LOST),
    ],
    ids=["a replacement", "a group member", "dead", "lost", "lost with no provider id"],
)
def test_only_a_vm_that_the_plugin_will_not_release_is_called_so(found, level, words):
    failed = sealed("here", "shop", "db", "db-vm1", Spec("a", LOST, failure=Failure("", "CreateFailed")))
    [finding] = problems(
        machines.check_nodes,
        nodes=[found],
        records=[manifest("shop", "db", "db-vm1", failed)],
        installation="here",
        nstance=NstanceFacts(shards={"a": ShardFacts(replacements=frozenset({"i-replacement"}))}),
    )
    assert (finding.level, words in finding.fix) == (level, True)


def test_the_permission_to_create_pods_is_needed_and_should_be_confined():
    missing = ["ValidatingAdmissionPolicy p"]
    [unconfined] = problems(setup.check_permissions, denied=[], missing_policies=missing)
    [denied] = problems(
        setup.check_permissions, denied=[Permission("create", "", "pods")], missing_policies=missing
    )
    assert (unconfined.level, "dry runs" in unconfined.message) == ("warn", True)
    assert (denied.level, "pods (create)" in denied.message) == ("FAIL", True)


@pytest.mark.parametrize(
    ("account", "flag", "access", "words"),
    [
        ("cnpg-nstance", "--server-address", LeaseAccess(False, {"shop": True}), []),
        ("cnpg-nstance", "--server-address", LeaseAccess(False, {"shop": True}, ("p",)), ["missing: p"]),
        ("renamed", "--server-address", LeaseAccess(True), ["only accounts named"]),
        ("cnpg-manager", "--plugin-path", LeaseAccess(True, {}, ("p",)), []),
        ("cnpg-manager", "--plugin-path", LeaseAccess(False), ["15 s longer"]),
    ],
)
def test_the_permission_to_patch_leases_is_wanted_and_should_be_confined(account, flag, access, words):
    install = Install("cnpg-system", "a", account, {flag: ""}, {}, 1, 1, None, None, None)
    found = problems(setup.check_lease_access, installs=[install], account=account, lease_access=access)
    assert all(word in each.message for word, each in zip(words, found, strict=True))


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("postgres", []),
        ("postgress", ["FAIL"]),
        ("Postgres", ["FAIL"]),
        ("postgres-arm", ["warn"]),
        ("pg", ["warn"]),
    ],
)
def test_a_name_under_templates_that_nothing_uses(name, levels):
    config = replace(CONFIG, defaults=Defaults("postgres"), templates={name: Template("may")})
    assert [each.level for each in problems(setup.check_work, config=config, records=[])] == levels


@pytest.mark.parametrize(("stored", "count"), [("read", 0), ("edited", 1)])
def test_a_configmap_that_the_plugin_has_not_read(stored, count):
    note = {f"{names.PLUGIN}/note": f"a {Report(config='read').encode()}"}
    found = problems(
        setup.check_work, own_lease=HELD | {"metadata": {"annotations": note}}, config_digest=stored
    )
    assert ["has changed since" in each.message for each in found] == [True] * count


@pytest.mark.parametrize(
    ("version", "warns"), [("1.28.4", True), ("1.29.0", True), ("1.29.1", False), ("1.30.0-rc1", False)]
)
def test_a_cloudnativepg_whose_restarts_cannot_be_held(version, warns):
    pod = merged(POD, {"metadata": {"annotations": {"cnpg.io/operatorVersion": version}}})
    found = problems(setup.check_restart_holds, clusters=[CLUSTER], pods=[pod])
    assert ["shop/db" in each.message for each in found] == [True] * warns
