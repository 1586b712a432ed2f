"""Flux's kustomize-controller installs the plugin from Git, and changes a Cluster."""

import json
import re
import shlex
import shutil

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CRDS
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.objects import annotation
from tests.harness.database import watched_database
from tests.harness.paths import ROOT
from tests.sandbox.tools import installs
from tests.sandbox.tools.flux import HEALTH, running_flux
from tests.sandbox.tools.installs import is_surging, manifest, reason, types
from tests.sandbox.tools.programs import needs

pytestmark = needs("FLUX_SOURCE_CONTROLLER", "FLUX_KUSTOMIZE_CONTROLLER", "FLUX_CRDS")

SURGE = {"instanceType": "large", "moveStrategy": "surge"}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    with (
        installs.bare_sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox,
        running_flux(sandbox, tmp_path_factory.mktemp("flux"), "FLUX_KUSTOMIZE_CONTROLLER") as flux,
    ):
        shutil.copytree(ROOT / "manifests", flux.repository.folder / "manifests")
        config = {"name": installs.CONFIG_MAP, "files": ["config.yaml"]}
        install = {
            "namespace": NAMESPACE,
            "resources": ["../manifests/service"],
            "configMapGenerator": [config | {"options": {"disableNameSuffixHash": True}}],
        }
        text = sandbox.folder.config.read_text()
        flux.push({"plugin/kustomization.yaml": json.dumps(install), "plugin/config.yaml": text})
        flux.kustomization("plugin").ready()
        installs.start_installed_plugin(sandbox)
        yield flux


@pytest.fixture
def db(flux):
    with watched_database(flux.plane) as database:
        yield database
        flux.kustomization(database.namespace).delete()


def push(flux, db, instances, **settings):
    flux.push({f"{db.namespace}/cluster.yaml": manifest(db, instances, **settings)})


def deploy(flux, db, instances, **spec):
    """A Cluster of small VMs, and the Kustomization that applies it."""
    push(flux, db, instances, instanceType="small")
    applied = flux.kustomization(db.namespace, **spec).ready()
    db.wait(lambda: reason(db) == "Settled", "the first VMs")
    return applied


def test_flux_waits_for_a_resize_but_not_for_a_pause_or_a_person(flux, db):
    applied = deploy(flux, db, 2, wait=True, timeout="5m", **HEALTH)
    push(flux, db, 2, instanceType="large")
    applied.ready()
    assert types(db) == ["large"] * 2

    push(flux, db, 2, instanceType="small", annotations={names.PAUSE_ANNOTATION: "true"})
    applied.ready()
    assert (reason(db), types(db)) == ("Paused", ["large"] * 2)
    push(flux, db, 2, instanceType="small")
    db.settled(lambda: types(db) == ["small"] * 2)

    push(flux, db, 2, instanceType="large", spec={"primaryUpdateStrategy": "supervised"})
    applied.wait(lambda: "status: 'Failed'" in applied.condition().get("message", ""), "the failure")
    assert reason(db) == "NeedsApproval"
    push(flux, db, 2, instanceType="large")
    applied.ready()
    assert types(db) == ["large"] * 2


def test_a_pause_by_kubectl_lasts_only_under_fluxs_own_field_manager(flux, db):
    applied = deploy(flux, db, 1)
    pause = ("annotate", "clusters.postgresql.cnpg.io", db.name, "-n", db.namespace)
    for flags, afterwards in (((), ""), (("--field-manager=flux-client-side-apply",), "true")):
        db.sandbox.run_kubectl(*pause, f"{names.PAUSE_ANNOTATION}=true", *flags)
        applied.sync()
        assert annotation(db.cluster(), names.PAUSE_ANNOTATION) == afterwards


def test_a_sync_resets_a_surge_and_the_remedy_in_the_message_works(flux, db):
    applied = deploy(flux, db, 1)
    with db.sandbox.fault("hold_job", db.namespace):
        push(flux, db, 1, **SURGE)
        db.wait(lambda: is_surging(db), "the surge")
        applied.sync()
        message = db.waits_for("SurgeReset")
    pin = re.search(r"`echo ('.*') \| kubectl (.*?)`", message)
    db.sandbox.run_kubectl(*shlex.split(pin[2]), input=shlex.split(pin[1])[0])
    push(flux, db, None, **SURGE)
    applied.ready()
    with db.sandbox.fault("hold_job", db.namespace):
        db.sandbox.run_kubectl(*shlex.split(re.search(r"`kubectl (annotate .*?)`", message)[1]))
        db.wait(lambda: is_surging(db) and db.cluster()["spec"]["instances"] == 2, "the second surge")
        applied.sync()
        assert db.cluster()["spec"]["instances"] == 2
    db.settled(lambda: types(db) == ["large"])


def test_a_surge_outlasts_syncs_that_ignore_instances(flux, db):
    rule = {"paths": ["/spec/instances"], "target": {"group": "postgresql.cnpg.io", "kind": "Cluster"}}
    applied = deploy(flux, db, 1, ignore=[rule])
    with db.sandbox.fault("hold_job", db.namespace):
        push(flux, db, 1, **SURGE)
        db.wait(lambda: is_surging(db), "the surge")
        applied.sync()
        # Flux writes only if something else differs, so give it that too.
        push(flux, db, 1, **SURGE, annotations={"example.com/note": "new"})
        applied.ready()
        assert db.cluster()["spec"]["instances"] == 2
    db.settled(lambda: types(db) == ["large"])
    applied.sync()
    assert db.cluster()["spec"]["instances"] == 1


def test_pruning_the_install_keeps_the_crd(flux):
    flux.plane.stop_plugin()
    flux.kustomization("plugin").delete()
    crd = flux.plane.kube.get(CRDS, "", installs.CRD)
    flux.kustomization("plugin").ready()
    installs.start_installed_plugin(flux.plane)
    assert crd
    assert "deletionTimestamp" not in crd["metadata"]
