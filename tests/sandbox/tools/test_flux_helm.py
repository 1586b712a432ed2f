"""Flux's helm-controller installs the plugin's chart from Git, and changes a Cluster in a user's chart."""

import shutil

import pytest

from cnpg_nstance import names
from tests.harness.database import watched_database
from tests.sandbox.tools import installs
from tests.sandbox.tools.flux import HEALTH, running_flux
from tests.sandbox.tools.installs import is_surging, manifest, reason, types
from tests.sandbox.tools.programs import needs

pytestmark = needs("FLUX_SOURCE_CONTROLLER", "FLUX_HELM_CONTROLLER", "FLUX_CRDS")

# The sandbox runs no Deployment, so the plugin's would never be ready.
NO_WAIT = {"install": {"disableWait": True}, "upgrade": {"disableWait": True}}
SURGE = {"instanceType": "large", "moveStrategy": "surge"}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    with (
        installs.bare_sandbox(tmp_path_factory.mktemp("sandbox")) as sandbox,
        running_flux(sandbox, tmp_path_factory.mktemp("flux"), "FLUX_HELM_CONTROLLER") as flux,
    ):
        shutil.copytree(installs.CHART, flux.repository.folder / "charts" / "cnpg-nstance")
        flux.push({})
        values = {"config": sandbox.folder.config.read_text(), "certManager": {"enabled": False}}
        plugin = flux.helm_release("cnpg-nstance", "charts/cnpg-nstance", values=values, **NO_WAIT).ready()
        installs.start_installed_plugin(sandbox)
        yield flux
        # Each commit was a new version of the chart, and so an upgrade.
        plugin.ready()


@pytest.fixture
def db(flux):
    with watched_database(flux.plane) as database:
        yield database
        flux.helm_release(database.namespace, database.namespace).delete()


def push(flux, db, instances, **settings):
    chart = {
        "Chart.yaml": "{apiVersion: v2, name: db, version: 1.0.0}",
        "templates/cluster.yaml": manifest(db, instances, **settings),
    }
    flux.push({f"{db.namespace}/{path}": text for path, text in chart.items()})


def test_flux_waits_for_a_resize_but_not_for_a_pause(flux, db):
    push(flux, db, 2, instanceType="small")
    release = flux.helm_release(db.namespace, db.namespace, **HEALTH).ready()
    assert types(db) == ["small"] * 2
    push(flux, db, 2, instanceType="large")
    release.ready()
    assert types(db) == ["large"] * 2
    push(flux, db, 2, instanceType="small", annotations={names.PAUSE_ANNOTATION: "true"})
    release.ready()
    assert (reason(db), types(db)) == ("Paused", ["large"] * 2)


def test_a_surge_outlasts_drift_detection_that_ignores_instances(flux, db):
    rule = {"paths": ["/spec/instances"], "target": {"group": "postgresql.cnpg.io", "kind": "Cluster"}}
    drift = {"mode": "enabled", "ignore": [rule]}
    push(flux, db, 1, instanceType="small")
    release = flux.helm_release(db.namespace, db.namespace, driftDetection=drift, **NO_WAIT).ready()
    db.settled()
    with db.sandbox.fault("hold_job", db.namespace):
        push(flux, db, 1, **SURGE)
        db.wait(lambda: is_surging(db), "the surge")
        release.ready().sync()
        assert db.cluster()["spec"]["instances"] == 2
    db.settled(lambda: types(db) == ["large"])


def test_an_upgrade_resets_a_surge_unless_the_release_waits_for_it(flux, db):
    push(flux, db, 1, instanceType="small")
    release = flux.helm_release(db.namespace, db.namespace, **HEALTH).ready()
    with db.sandbox.fault("hold_job", db.namespace):
        push(flux, db, 1, **SURGE)
        db.wait(lambda: is_surging(db), "the surge")
        push(flux, db, 1, **SURGE)
    release.ready()
    assert types(db) == ["large"]

    release = flux.helm_release(db.namespace, db.namespace, **NO_WAIT).ready()
    with db.sandbox.fault("hold_job", db.namespace):
        push(flux, db, 1, **SURGE | {"instanceType": "small"})
        db.wait(lambda: is_surging(db), "the second surge")
        push(flux, db, 1, **SURGE | {"instanceType": "small"})
        db.waits_for("SurgeReset")
