"""What a PersistentVolume is, from its source and the Nodes that it admits."""

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.locality import NodeList, locate
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, ZONE_LABEL
from cnpg_nstance.kube.volumes import read_volume

CSI = {"csi": {"driver": "csi.example.com"}}
NODES = NodeList(
    Node(
        Meta(name),
        labels={
            HOSTNAME_LABEL: name,
            ZONE_LABEL: zone,
            "example.com/storage-node": "ssd",
            "example.com/box": name,
            "example.com/site": zone,
            "openebs.io/nodeid": f"disk-{name}",
            **({"example.com/pool": "db"} if name == "n1" else {}),
        },
        annotations={names.NODE_RECORD_ANNOTATION: "{}"},
    )
    for name, zone in (("n1", "a"), ("n2", "b"), ("n3", "c"))
)


@pytest.mark.parametrize(
    ("source", "needs", "hosts", "maybe_on"),
    [
        ({"hostPath": {}}, {}, {"n2"}, set()),
        ({"hostPath": {}}, {ZONE_LABEL: ["b"]}, {"n2"}, set()),
        ({"local": {}}, {"example.com/storage-node": ["ssd"]}, {"n2"}, set()),
        ({"local": {}}, {HOSTNAME_LABEL: ["n1", "n2"]}, {"n2"}, set()),
        ({"flexVolume": {"driver": "example/lvm"}}, {}, {"n2"}, set()),
        ({"notInventedYet": {}}, {}, {"n2"}, set()),
        ({"csi": {"driver": "hostpath.csi.k8s.io"}}, {}, {"n2"}, set()),
        ({"nfs": {}}, {}, set(), set()),
        ({"iscsi": {}}, {"example.com/pool": ["db"]}, set(), set()),
        ({"iscsi": {}}, {HOSTNAME_LABEL: ["n1"]}, {"n1"}, set()),
        (CSI, {}, set(), set()),
        (CSI, {ZONE_LABEL: ["a"]}, set(), set()),
        (CSI, {"example.com/site": ["a"]}, set(), set()),
        (CSI, {"example.com/storage-node": ["ssd"]}, set(), set()),
        (CSI, {"example.com/box": ["n1"]}, {"n1"}, set()),
        (CSI, {"example.com/box": ["gone"]}, {"gone"}, set()),
        (CSI, {"example.com/box": ["n1"], "example.com/storage-node": ["ssd"]}, {"n1"}, set()),
        (CSI, {"openebs.io/nodeid": ["disk-n1"]}, {"n1"}, set()),
        (CSI, {"openebs.io/nodeid": ["disk-gone"]}, {"n2"}, set()),
        (CSI, {"example.com/pool": ["db"]}, set(), {"n1"}),
    ],
)
def test_where_a_volume_is_that_was_used_on_n2(source, needs, hosts, maybe_on):
    term = {"matchExpressions": [{"key": k, "operator": "In", "values": v} for k, v in needs.items()]}
    affinity = {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}} if needs else {}
    volume = read_volume({"metadata": {"name": "pv"}, "spec": {**source, **affinity}})
    found = locate(volume, NODES, lambda: frozenset({"n2"}))
    assert (found.hosts, found.maybe_on) == (hosts, maybe_on)
