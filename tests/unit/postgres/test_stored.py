"""What a release stored must open whole in every later one. Never edit these samples: add new ones."""

import msgspec

from cnpg_nstance import names
from cnpg_nstance.postgres.record import group_key, read_record

V1_SPEC = {
    "shard": "zone-a",
    "instanceID": "pgm06bgm7733st2576nx5jht4ecjw",
    "instance": "orders-2",
    "group": "cnpg-dc4318f5fe177affbed6e75d",
    "mode": "groups",
    "settings": {
        "template": "postgres",
        "instanceType": "large",
        "subnetPool": "db",
        "vars": {"A": "1"},
        "revision": "7",
    },
    "requested": {"instanceType": "large", "revision": "7"},
    "attempt": 2,
    "providerID": "i-0123",
    "nodeName": "node-1.internal",
    "nodeAliases": ["node-1"],
    "seal": "v1:b88cb79ad1fb52d041ad14489697625e",
    "notice": {
        "received": "2026-01-01T00:00:00Z",
        "deadline": "2026-01-01T00:05:00Z",
        "reason": "spot",
        "instanceID": "x",
    },
    "replace": True,
    "assumeLost": True,
    "failure": {"at": "2026-01-01T00:00:00Z", "reason": "NeverJoined", "message": "late"},
    "gone": True,
}
V1 = {
    "metadata": {"namespace": "shop", "name": "orders-vm2", "labels": {"cnpg.io/cluster": "orders"}},
    "spec": V1_SPEC,
}


def test_a_first_release_record_opens_whole_and_is_still_ours():
    record = read_record(V1, "installation")
    assert record.genuine
    assert msgspec.json.decode(msgspec.json.encode(record.spec)) == V1_SPEC
    assert group_key("installation", "shop", "orders") == V1_SPEC["group"]


def test_the_seal_fails_elsewhere_and_after_any_edit_of_an_id():
    assert not read_record(V1, "another installation").genuine
    for change in ({"namespace": "other"}, {"name": "other"}, {"labels": {"cnpg.io/cluster": "other"}}):
        assert not read_record({**V1, "metadata": V1["metadata"] | change}, "installation").genuine
    for field in ("shard", "instanceID", "group", "providerID", "nodeName"):
        assert not read_record({**V1, "spec": V1_SPEC | {field: "other"}}, "installation").genuine
    assert not read_record({**V1, "spec": V1_SPEC | {"nodeAliases": []}}, "installation").genuine


def test_the_labels_that_running_pods_select_are_unchanged():
    assert names.NODE_CLUSTER_LABEL == "node-restriction.kubernetes.io/cnpg-cluster-uid"
    assert names.NODE_INSTANCE_LABEL == "node-restriction.kubernetes.io/cnpg-instance"
