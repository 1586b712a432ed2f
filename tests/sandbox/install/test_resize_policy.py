"""The optional policy that refuses a resize which also restarts the primary in place."""

from functools import partial

from cnpg_nstance import names
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import CLUSTERS
from tests.harness.installs import CHART, apply, by_name
from tests.harness.wait import wait_for


def spec_with(settings=None, stanza=None, **parameters):
    """A Cluster's spec, with another plugin before ours."""
    other = {"name": "other.example", "parameters": {"instanceType": "theirs"}}
    ours = {"name": names.PLUGIN, **({"parameters": parameters} if parameters else {}), **(stanza or {})}
    spec = {"instances": 3, "storage": {"size": "1Gi"}, "plugins": [other, ours]}
    return spec | ({"postgresql": {"parameters": settings}} if settings else {})


small, large = (partial(spec_with, instanceType=size) for size in ("small", "large"))
MANY, FEW, OFF = {"max_connections": "1000"}, {"max_connections": "200"}, {"enabled": False}
REFUSED_EDITS = {
    "type and connections": (large(MANY), small(FEW)),
    "template and connections": (small(MANY, template="a"), small(FEW, template="b")),
    "a first parameter": (spec_with(MANY), small(FEW)),
    "back to the default type": (large(MANY), spec_with(FEW)),
    "back to the default setting": (large(FEW), small()),
    "below the default": (large(), small({"max_wal_senders": "5"})),
}
ALLOWED_EDITS = {
    "only the type": (large(MANY), small(MANY)),
    "only the setting": (small(MANY), small(FEW)),
    "everything up": (
        small(FEW),
        large(MANY | {"shared_buffers": "4GB"}) | {"resources": {"requests": {"memory": "8Gi"}}},
    ),
    "smaller buffers": (large({"shared_buffers": "4GB"}), small({"shared_buffers": "1GB"})),
    "supervised": (large(MANY), small(FEW) | {"primaryUpdateStrategy": "supervised"}),
    "another parameter": (small(MANY), small(FEW, revision="2")),
    "the same type, with a space": (small(MANY), spec_with(FEW, instanceType="small ", template="")),
    "a disabled stanza": (large(MANY, stanza=OFF), small(FEW, stanza=OFF)),
    "leaving the plugin": (large(MANY), small(FEW, stanza=OFF)),
    "adopting the plugin": (large(MANY) | {"plugins": []}, small(FEW)),
    "another plugin's Cluster": (large(MANY, stanza={"name": "a.b"}), small(FEW, stanza={"name": "a.b"})),
    "what it cannot evaluate": (large(MANY), small({"max_connections": "few"})),
}


def test_the_resize_policy(plane, helm, kustomize, namespace):
    policy = kustomize("", "manifests/resize-policy")
    chart = by_name(helm("template", CHART, "--set=resizePolicy.enabled=true"))
    assert {key: chart.get(key) for key in policy} == policy
    apply(plane, policy.values())

    def is_refused(before, after):
        metadata = {"namespace": namespace, "generateName": "db-"}
        name = plane.kube.create(CLUSTERS, {"metadata": metadata, "spec": before})["metadata"]["name"]
        try:
            plane.kube.patch(CLUSTERS, namespace, name, [{"op": "replace", "path": "/spec", "value": after}])
        except KubeError as error:
            if "an edit of its own" not in str(error):
                raise
            return True
        # What CloudNativePG and the plugin write.
        plane.kube.patch(CLUSTERS, namespace, name, {"status": {"phase": "any"}}, subresource="status")
        own = {"metadata": {"annotations": {"cnpg.io/fencedInstances": "[]"}}, "spec": {"instances": 4}}
        plane.kube.patch(CLUSTERS, namespace, name, own)
        return False

    wait_for(lambda: is_refused(large(MANY), small(FEW)), "the policy to take effect")
    refused = {name for name, edit in (REFUSED_EDITS | ALLOWED_EDITS).items() if is_refused(*edit)}
    assert refused == REFUSED_EDITS.keys()
