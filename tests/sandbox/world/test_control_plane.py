from contextlib import closing

import pytest

from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import CLUSTERS, CONFIG_MAPS, PODS, SECRETS
from tests.harness.kube import Kube
from tests.harness.wait import wait_for


def test_a_cluster_gets_defaults_and_its_dependants_are_collected(control_plane):
    kube = control_plane.kube
    namespace = kube.new_namespace()
    metadata = {"name": "db", "namespace": namespace}
    cluster = kube.create(CLUSTERS, {"metadata": metadata, "spec": {"plugins": [{"name": "a.example"}]}})
    assert cluster["spec"]["smartShutdownTimeout"] == 180
    assert cluster["spec"]["plugins"][0]["enabled"] is True
    assert next(kube.watch(CLUSTERS, namespace)) == ("ADDED", cluster)

    owner = {"apiVersion": CLUSTERS.api_version, "kind": "Cluster", "name": "db"}
    owner["uid"] = cluster["metadata"]["uid"]
    kube.create(CONFIG_MAPS, {"metadata": {**metadata, "ownerReferences": [owner]}})
    kube.delete(CLUSTERS, namespace, "db")
    wait_for(lambda: not kube.get(CONFIG_MAPS, namespace, "db"), "garbage collection")


def test_the_plugins_user_has_the_shipped_role_and_is_audited(control_plane):
    namespace = control_plane.kube.new_namespace()
    with closing(Kube(control_plane.plugin_kubeconfig)) as plugin:
        assert plugin.list(CLUSTERS, namespace) == []
        with pytest.raises(Refused):
            plugin.list(SECRETS, namespace)

    def audited():
        requests = control_plane.plugin_requests()
        return [each["objectRef"]["resource"] for each in requests if namespace in each["requestURI"]]

    wait_for(lambda: sorted(audited()) == ["clusters", "secrets"], "both requests in the audit log")


def test_the_plugin_may_create_pods_only_as_a_dry_run(control_plane):
    namespace = control_plane.kube.new_namespace()
    spec = {"containers": [{"name": "any", "image": "any"}]}
    pod = {"metadata": {"namespace": namespace, "generateName": "try-"}, "spec": spec}

    def is_refused():
        try:
            plugin.create(PODS, pod)
        except Refused as error:
            return "only as a dry run" in str(error)
        return False

    with closing(Kube(control_plane.plugin_kubeconfig)) as plugin:
        wait_for(is_refused, "the policy to take effect")
        assert plugin.create(PODS, pod, dry_run=True)
    assert control_plane.kube.create(PODS, pod)
