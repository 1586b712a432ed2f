"""The permission to empty a Lease, and the policy that confines it."""

import json
from contextlib import ExitStack, closing
from functools import partial

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import CLUSTERS, LEASES
from tests.harness.installs import (
    CHART,
    apply,
    by_name,
    is_allowed,
    operator,
)
from tests.harness.kube import Kube
from tests.harness.wait import wait_for

LEASE_ACCESS = "cnpg-nstance-fast-failover"
CLUSTER = {"instances": 3, "storage": {"size": "1Gi"}}
EMPTY = {"spec": {"holderIdentity": None}}
LATER = "2030-01-01T00:00:00.000000Z"


@pytest.fixture
def as_user(plane, tmp_path):
    """A client with a ServiceAccount's own token."""
    with ExitStack() as clients:

        def client(namespace, account):
            config = yaml.safe_load(plane.kubeconfig.read_text())
            token = plane.run_kubectl("create", "token", account, "-n", namespace).strip()
            config["users"][0]["user"]["token"] = token
            (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
            return clients.enter_context(closing(Kube(path)))

        yield client


def held_lease(plane, namespace, name, owner=None):
    """With `owner`, a Cluster of its name controls it, but for the fields that `owner` gives."""
    metadata = {"namespace": namespace, "name": name, "labels": {"a": "b"}}
    if owner is not None:
        cluster = plane.kube.create(CLUSTERS, {"metadata": metadata, "spec": CLUSTER})
        reference = {"apiVersion": CLUSTERS.api_version, "kind": "Cluster", "name": name, "controller": True}
        metadata["ownerReferences"] = [reference | {"uid": cluster["metadata"]["uid"]} | owner]
    spec = {"holderIdentity": "db-1", "leaseDurationSeconds": 15, "renewTime": "2020-01-01T00:00:00.000000Z"}
    return plane.kube.create(LEASES, {"metadata": metadata, "spec": spec})


def patch_lease(client, lease, changes, **query):
    """As the plugin does it: a merge patch with the version that it has read."""
    metadata = lease["metadata"]
    changes = changes | {
        "metadata": changes.get("metadata", {}) | {"resourceVersion": metadata["resourceVersion"]}
    }
    path = LEASES.path(metadata["namespace"], metadata["name"])
    return client.request("PATCH", path, changes, "application/merge-patch+json", **query)


def is_confined(write, *arguments, **query):
    """Whether the policy refuses it. A refusal by RBAC, or an expression that fails, is an error."""
    try:
        write(*arguments, **query)
    except Refused as error:
        if "may only write its own Lease" not in str(error):
            raise
        return True
    return False


def lead(client, namespace, name):
    """Creates a Lease and renews it, as an election does."""
    metadata = {"namespace": namespace, "name": name}
    lease = client.create(LEASES, {"metadata": metadata, "spec": {"holderIdentity": "a"}})
    lease["spec"] = {"holderIdentity": "b", "renewTime": LATER}
    assert client.request("PUT", LEASES.path(namespace, name), lease)["spec"] == lease["spec"]


def grant_leases(plane, namespace, account):
    """What CloudNativePG's role has."""
    role = ("-n", namespace, "create", "role", account, "--resource=leases")
    plane.run_kubectl(*role, "--verb=create,get,update")
    subject = f"--serviceaccount={namespace}:{account}"
    plane.run_kubectl("-n", namespace, "create", "rolebinding", account, f"--role={account}", subject)
    where = {"group": "coordination.k8s.io", "namespace": namespace}
    wait_for(lambda: is_allowed(plane, namespace, account, "update", "leases", **where), "the Role")


def await_lease_access(plane, namespace, account):
    may = partial(is_allowed, plane, namespace, account, group="coordination.k8s.io")
    wait_for(lambda: may("patch", "leases"), "the ClusterRole")
    wait_for(lambda: may("update", "leases", namespace=namespace, name=names.LEASE), "the Role")
    assert not any(may(verb, "leases") for verb in ("create", "update", "delete"))


def test_the_plugin_may_only_empty_a_clusters_lease_and_renew_its_own(plane, kustomize, namespace, as_user):
    apply(plane, kustomize(namespace, "manifests/service").values())
    await_lease_access(plane, namespace, "cnpg-nstance")
    plugin, shop = as_user(namespace, "cnpg-nstance"), plane.kube.new_namespace()
    refuses = partial(is_confined, patch_lease, plugin, dryRun="All")
    of_node = held_lease(plane, "kube-node-lease", namespace)
    wait_for(lambda: refuses(of_node, EMPTY), "the policy to take effect")

    lease = held_lease(plane, shop, "orders", {})
    [owner] = lease["metadata"]["ownerReferences"]
    # Each owner exists or is of an unknown kind, since the garbage collector would delete the Lease.
    others = [
        held_lease(plane, shop, "no-owner"),
        held_lease(plane, shop, "not-controlled", {"controller": False}),
        held_lease(plane, shop, "only-owned", {"controller": None}),
        held_lease(plane, shop, "another-name", owner),
        held_lease(plane, shop, "another-kind", {"kind": "Other"}),
        held_lease(plane, shop, "another-group", {"apiVersion": "databases.example/v1"}),
        held_lease(plane, shop, names.LEASE),
        held_lease(plane, namespace, "the-operators"),
        held_lease(plane, namespace, names.STOCK_OPERATOR_LEASE),
    ]
    assert [each["metadata"]["name"] for each in others if not refuses(each, EMPTY)] == []

    # The sandbox lets only those who may delete an object change its owners, which would hide the policy.
    plane.run_kubectl("-n", shop, "create", "role", "owners", "--resource=leases", "--verb=delete")
    subject = f"--serviceaccount={namespace}:cnpg-nstance"
    plane.run_kubectl("-n", shop, "create", "rolebinding", "owners", "--role=owners", subject)
    where = {"group": "coordination.k8s.io", "namespace": shop}
    wait_for(lambda: is_allowed(plane, namespace, "cnpg-nstance", "delete", "leases", **where), "the Role")
    assert refuses(others[0], EMPTY | {"metadata": {"ownerReferences": [owner | {"name": "no-owner"}]}})
    changes = [
        {"spec": {"holderIdentity": "db-2"}},
        {"spec": {"renewTime": LATER}},
        *(
            {"spec": EMPTY["spec"] | each}
            for each in ({"renewTime": LATER}, {"leaseDurationSeconds": None}, {"leaseTransitions": 1})
        ),
        *(
            EMPTY | {"metadata": each}
            for each in (
                {"labels": {"a": "c"}},
                {"labels": None},
                {"annotations": {"a": "b"}},
                {"finalizers": ["a.example/b"]},
                {"ownerReferences": None},
            )
        ),
    ]
    assert [each for each in changes if not refuses(lease, each)] == []
    assert not refuses(lease, {"spec": {"holderIdentity": ""}})
    emptied = patch_lease(plugin, lease, EMPTY)
    assert emptied["spec"] | {"holderIdentity": "db-1"} == lease["spec"] != emptied["spec"]

    lead(plugin, namespace, names.LEASE)
    assert is_confined(lead, plugin, namespace, "any-other")

    # The Cluster API mode's Role, for a plugin that also runs with --cluster-api.
    plane.kube.delete(LEASES, namespace, names.STOCK_OPERATOR_LEASE)
    apply(plane, [kustomize(namespace, "manifests/cluster-api")["Role", "cnpg-nstance-cluster-api"]])
    role = ("--role=cnpg-nstance-cluster-api", subject)
    plane.run_kubectl("-n", namespace, "create", "rolebinding", "both-modes", *role)
    where = {"group": "coordination.k8s.io", "namespace": namespace, "name": names.STOCK_OPERATOR_LEASE}
    wait_for(lambda: is_allowed(plane, namespace, "cnpg-nstance", "update", "leases", **where), "the Role")
    lead(plugin, namespace, names.STOCK_OPERATOR_LEASE)

    # Others are not confined: a kubelet, and the instances of a Cluster that has the plugin's name.
    renewal = ("patch", "lease", namespace, "-n", "kube-node-lease", "--type=merge")
    kubelet = (f"--as=system:node:{namespace}", "--as-group=system:masters")
    plane.run_kubectl(*renewal, *kubelet, "-p", json.dumps({"spec": {"renewTime": LATER}}))
    plane.kube.delete(LEASES, shop, names.LEASE)
    plane.run_kubectl("-n", shop, "create", "serviceaccount", "cnpg-nstance")
    grant_leases(plane, shop, "cnpg-nstance")
    lead(as_user(shop, "cnpg-nstance"), shop, "cnpg-nstance")


def test_the_sidecar_empties_a_lease_and_its_operator_is_not_confined(plane, kustomize, namespace, as_user):
    apply(plane, [operator(namespace)[0], *kustomize(namespace, "manifests/sidecar").values()])
    await_lease_access(plane, namespace, "cnpg-manager")
    grant_leases(plane, namespace, "cnpg-manager")
    manager = as_user(namespace, "cnpg-manager")
    lease = held_lease(plane, plane.kube.new_namespace(), "orders", {})
    assert "holderIdentity" not in patch_lease(manager, lease, EMPTY)["spec"]
    lead(manager, namespace, "the-operators")


def test_the_lease_permission_can_be_left_out(helm, kustomize):
    default, on, off = (
        by_name(helm("template", CHART, "-n", "cnpg-system", *flags))
        for flags in ((), ["--set=fastFailover.enabled=true"], ["--set=fastFailover.enabled=false"])
    )
    assert default == on
    assert {key: on[key] for key in on.keys() - off.keys()} == kustomize("", "manifests/fast-failover")

    binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding"}
    patch = json.dumps(binding | {"metadata": {"name": LEASE_ACCESS}, "$patch": "delete"})
    without = kustomize("a", "manifests/service", patches=[{"patch": patch}])
    assert kustomize("a", "manifests/service").keys() - without.keys() == {
        ("ClusterRoleBinding", LEASE_ACCESS)
    }
