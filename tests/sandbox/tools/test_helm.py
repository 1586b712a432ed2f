"""Helm 4, which applies on the server: the plugin's chart, and a user's chart that holds a Cluster."""

import subprocess

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CRDS
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from tests.harness.database import PATIENCE, watched_database
from tests.sandbox.tools import installs
from tests.sandbox.tools.installs import CHART, SETTLED, is_surging, manifest, reason, types
from tests.sandbox.tools.programs import needs, path_in

pytestmark = needs("HELM")


class Refused(Exception):
    pass


def helm(sandbox, *arguments):
    env = {"HOME": str(sandbox.folder.state), "KUBECONFIG": str(sandbox.kubeconfig)}
    result = subprocess.run([path_in("HELM"), *arguments], env=env, capture_output=True, text=True)
    if result.returncode:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def release_plugin(sandbox, *flags):
    release = ("upgrade", "--install", "--reuse-values", "cnpg-nstance", CHART, "-n", NAMESPACE)
    helm(sandbox, *release, "--set=certManager.enabled=false", *flags)


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    with installs.bare_sandbox(tmp_path_factory.mktemp("helm")) as sandbox:
        assert helm(sandbox, "version", "--short").startswith("v4.")
        release_plugin(sandbox, f"--set-file=config={sandbox.folder.config}")
        installs.start_installed_plugin(sandbox)
        yield sandbox


@pytest.fixture
def db(sandbox):
    with watched_database(sandbox) as database:
        yield database


@pytest.fixture
def release(db, tmp_path):
    """Installs or upgrades a chart that holds only the Cluster."""
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: db, version: 1.0.0}")

    def upgrade(*flags, instances, **settings):
        (tmp_path / "templates" / "cluster.yaml").write_text(manifest(db, instances, **settings))
        helm(db.sandbox, "upgrade", "--install", "db", tmp_path, "-n", db.namespace, *flags)

    return upgrade


def kubectl_wait(db):
    cluster = (f"clusters.postgresql.cnpg.io/{db.name}", "-n", db.namespace)
    db.sandbox.run_kubectl("wait", f"--for=condition={SETTLED}", f"--timeout={PATIENCE}s", *cluster)


def test_a_resize_and_a_pause(db, release):
    release(instances=2, instanceType="small")
    kubectl_wait(db)
    assert types(db) == ["small"] * 2

    release(instances=2, instanceType="large", annotations={names.PAUSE_ANNOTATION: "true"})
    db.wait(lambda: reason(db) == "Paused", "the pause")
    assert types(db) == ["small"] * 2

    release(instances=2, instanceType="large")
    kubectl_wait(db)
    assert types(db) == ["large"] * 2

    # Right after an edit, the condition is still True for the spec before it.
    helm(db.sandbox, "rollback", "db", "1", "-n", db.namespace)
    kubectl_wait(db)
    assert types(db) == ["small"] * 2


def test_an_upgrade_is_refused_during_a_surge_and_works_after_it(db, release):
    large = {"instanceType": "large", "moveStrategy": "surge"}
    release(instances=1, instanceType="small")
    kubectl_wait(db)
    with db.sandbox.fault("hold_job", db.namespace):
        release(instances=1, **large)
        db.wait(lambda: is_surging(db), "the surge")
        with pytest.raises(Refused, match=r"(?s)conflict.*\.spec\.instances"):
            release(instances=1, **large)
    kubectl_wait(db)
    assert (types(db), db.cluster()["spec"]["instances"]) == (["large"], 1)

    release(instances=2, **large)
    kubectl_wait(db)
    assert types(db) == ["large"] * 2


def test_an_upgrade_of_the_plugins_chart_pauses_every_cluster(sandbox, db, release, tmp_path_factory):
    config, file = yaml.safe_load(sandbox.folder.config.read_text()), tmp_path_factory.mktemp("c") / "config"

    def set_pause(pause):
        file.write_text(yaml.safe_dump(config | {"pause": pause}))
        release_plugin(sandbox, f"--set-file=config={file}")
        installs.deliver_config(sandbox)

    release(instances=1, instanceType="small")
    kubectl_wait(db)
    # The move cannot get past its new VM, so the pause finds it whenever the plugin reads the config.
    with sandbox.fault("sold_out", "large"):
        set_pause(True)
        release(instances=1, instanceType="large")
        db.wait(lambda: reason(db) == "Paused", "the pause")
    set_pause(False)
    kubectl_wait(db)
    assert types(db) == ["large"]


def test_an_uninstall_keeps_the_records_and_a_new_install_takes_them_up(sandbox, db, release):
    release(instances=1, instanceType="small")
    kubectl_wait(db)
    before = [record["metadata"]["uid"] for record in db.records()]
    sandbox.stop_plugin()
    helm(sandbox, "uninstall", "cnpg-nstance", "-n", NAMESPACE)
    assert "deletionTimestamp" not in sandbox.kube.get(CRDS, "", installs.CRD)["metadata"]

    release_plugin(sandbox, f"--set-file=config={sandbox.folder.config}")
    installs.start_installed_plugin(sandbox)
    assert [record["metadata"]["uid"] for record in db.records()] == before
    release(instances=1, instanceType="large")
    kubectl_wait(db)
    assert types(db) == ["large"]
