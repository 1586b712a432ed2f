"""What a surge sets on other people's objects is given back whole, field ownership included."""

import json
import re
import shlex

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.ownership import owners_of
from cnpg_nstance.kube.resources import CLUSTERS, POOLERS
from cnpg_nstance.sandbox.objects import annotation


def apply(db, resource, manager, spec, *flags):
    """On the server, as Helm 4 and Flux do."""
    metadata = {"namespace": db.namespace, "name": db.name + "-pooler" * (resource is POOLERS)}
    body = {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": spec}
    command = ("apply", "--server-side", f"--field-manager={manager}", *flags, "-f", "-")
    db.sandbox.run_kubectl(*command, input=json.dumps(body))


def cluster(instance_type, **more):
    parameters = {"instanceType": instance_type, "moveStrategy": "surge", "pausePoolers": "true"}
    return {"storage": {"size": "1Gi"}, "plugins": [{"name": names.PLUGIN, "parameters": parameters}], **more}


def pooler(db, paused):
    return {"cluster": {"name": db.name}, "pgbouncer": {"poolMode": "transaction", "paused": paused}}


def managers(obj, *path):
    return [owner.manager for owner in owners_of(obj, *path)]


def surge_is_over(db, instance_type):
    moved = [vm["instance_type"] for vm in db.vms()] == [instance_type]
    return moved and not annotation(db.cluster(), names.SURGE_ANNOTATION)


@pytest.mark.seconds(40)
@pytest.mark.thorough
def test_helm_can_change_what_a_surge_has_changed_and_flux_can_let_go_of_it(db):
    apply(db, CLUSTERS, "helm", cluster("small", instances=1))
    apply(db, POOLERS, "helm", pooler(db, False))
    db.settled()
    apply(db, CLUSTERS, "helm", cluster("large", instances=1))
    db.wait(lambda: surge_is_over(db, "large"), "the surge")
    db.wait(lambda: "PoolerResumed" in dict(db.events()), "the end of the pause")
    assert managers(db.cluster(), "spec", "instances") == ["helm"]
    apply(db, POOLERS, "helm", pooler(db, True))
    apply(db, CLUSTERS, "helm", cluster("large", instances=2))
    db.settled()

    # A sync resets the surge of a synchronous pair. Our remedy must keep both instances.
    synchronous = {"postgresql": {"synchronous": {"method": "any", "number": 1}}}
    with db.sandbox.fault("hold_job", db.namespace):
        apply(db, CLUSTERS, "helm", cluster("small", instances=2, **synchronous))
        db.wait(lambda: '"raised"' in annotation(db.cluster(), names.SURGE_ANNOTATION), "the surge")
        apply(db, CLUSTERS, "helm", cluster("small", instances=2, **synchronous), "--force-conflicts")
        remedy = re.search(r"`echo ('.*') \| kubectl (.*?)`", db.waits_for("SurgeReset"))
    db.sandbox.run_kubectl(*shlex.split(remedy[2]), input=shlex.split(remedy[1])[0])
    apply(db, CLUSTERS, "helm", cluster("large", **synchronous))
    assert db.cluster()["spec"]["instances"] == 2
    db.settled()
