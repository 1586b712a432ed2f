"""Which Node is a VM's, and which Nodes a volume names."""

import pytest

from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, ZONE_LABEL
from cnpg_nstance.kube.volumes import read_volume
from cnpg_nstance.nstance.ids import new_instance_id
from cnpg_nstance.postgres.controller.node_matching import is_node_of
from cnpg_nstance.postgres.record import Record, Spec
from tests.harness.snapshots import NOW

OURS, ANOTHER = new_instance_id("pgm", NOW), new_instance_id("pgm", NOW)


@pytest.mark.parametrize(
    ("mode", "name", "zone", "age", "matches"),
    [
        ("instances", OURS, "", 0, True),
        ("instances", ANOTHER, "a", 0, False),
        ("instances", "host", "a", 0, True),
        ("instances", "host", "b", 0, False),
        ("instances", "host", "a", 3600, False),
        ("groups", ANOTHER, "a", 3600, True),
        ("groups", ANOTHER, "b", 0, False),
    ],
    ids=range(7),
)
def test_a_vmid_that_another_shard_also_has(mode, name, zone, age, matches):
    record = Record(Meta("db-vm1", created=NOW), "db", Spec("a", OURS, mode=mode, provider_id="100"))
    node = Node(Meta(name, created=NOW - age), "100", ready=True, labels={ZONE_LABEL: zone})
    assert is_node_of(node, record, "a") == matches


@pytest.mark.parametrize(
    ("needs", "hosts"),
    [
        ({ZONE_LABEL: "a"}, set()),
        ({"example.com/db-node": "true"}, set()),
        ({"openebs.io/csi-node": "mayastor"}, set()),
        ({HOSTNAME_LABEL: "host", "example.com/storage-node": "nvme"}, {"host"}),
    ],
)
def test_the_nodes_that_a_volume_names(needs, hosts):
    term = {"matchExpressions": [{"key": k, "operator": "In", "values": [v]} for k, v in needs.items()]}
    spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
    assert read_volume({"metadata": {"name": "pv"}, "spec": spec}).hosts == hosts
