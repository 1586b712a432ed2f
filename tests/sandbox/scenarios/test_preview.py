"""`plan`, `check` and `evacuate`, as typed. Mostly in this process, which saves a start each time."""

import json
import pty
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from cnpg_nstance import names
from cnpg_nstance.cli import main
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import SERVICE_ACCOUNTS
from tests.harness.database import stanza
from tests.harness.sandbox import COMMAND
from tests.harness.wait import wait_for

READER = "clusters.postgresql.cnpg.io,backups.postgresql.cnpg.io,postgresmachines,pods,jobs,"
READER += "persistentvolumeclaims,persistentvolumes,storageclasses,nodes,namespaces"


def run(kubeconfig, *words, stdin=None):
    env = {"KUBECONFIG": str(kubeconfig), "NSTANCE_NAMESPACE": None}
    return CliRunner().invoke(main, list(map(str, words)), input=stdin, env=env, catch_exceptions=False)


def at_a_terminal(sandbox, typed, *words):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(typed.encode())
        command = [*COMMAND, *words, "--kubeconfig", sandbox.kubeconfig]
        return subprocess.run(command, stdin=stdin, capture_output=True, text=True)


def read_only_account(db, path):
    """Its kubeconfig. It may not read the plugin's ConfigMap yet."""
    sandbox, name = db.sandbox, db.namespace
    db.kube.create(SERVICE_ACCOUNTS, {"metadata": {"namespace": name, "name": "reader"}})
    sandbox.run_kubectl("create", "clusterrole", name, "--verb=get,list", f"--resource={READER}")
    binding = (name, f"--serviceaccount={name}:reader")
    sandbox.run_kubectl("create", "clusterrolebinding", *binding, f"--clusterrole={name}")
    token = db.kube.request("POST", SERVICE_ACCOUNTS.path(name, "reader", "token"), {"spec": {}})
    config = yaml.safe_load(sandbox.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": token["status"]["token"]}
    path.write_text(json.dumps(config))
    return path


def test_a_reader_sees_what_a_resize_then_does(db, tmp_path):
    sandbox, reader = db.sandbox, read_only_account(db, tmp_path / "reader")
    manifest = {
        "kind": "Cluster",
        "metadata": {"name": "db"},
        "spec": {"instances": 2, "plugins": [stanza()]},
    }

    def plan(*flags, of=manifest):
        return run(reader, "plan", "-f", "-", "-n", db.namespace, *flags, stdin=yaml.safe_dump(of))

    refused = plan()
    assert (refused.exit_code, "--config" in refused.stderr) == (1, True), refused.output
    role = (db.namespace, "-n", "cnpg-system")
    sandbox.run_kubectl("create", "role", *role, "--verb=get", "--resource=configmaps")
    account = f"--serviceaccount={db.namespace}:reader"
    sandbox.run_kubectl("create", "rolebinding", *role, f"--role={db.namespace}", account)
    wait_for(lambda: "2 VMs created" in plan().stdout, lambda: plan().output)

    before = db.create(2).settled().nodes()
    assert json.loads(plan("-o", "json", of=db.cluster()).stdout)["moves"] == []
    config = yaml.safe_load(sandbox.folder.config.read_text()) | {
        "templates": {"postgres": {"revision": 1.5}}
    }
    assert plan(of=config).stdout.count("templates.postgres.revision: (none) -> 1.5") == 2
    manifest["spec"] = {"plugins": [stanza(shards="nowhere")]}
    checked = run(reader, "check", "-", "--config", sandbox.folder.config, stdin=yaml.safe_dump(manifest))
    for result in (checked, plan()):
        assert (result.exit_code, "unknown shard" in result.stderr) == (1, True), result.output

    manifest["spec"] = {"plugins": [stanza(instanceType="large")]}
    said = json.loads(plan("-o", "json").stdout)
    assert [(move["instance"], move["switchover"]) for move in said["moves"]] == [
        ("db-2", False),
        ("db-1", True),
    ]
    db.ask_for(instanceType="large")
    db.moved_from(before.values())
    assert db.primary() == "db-2"
    assert [vm["shard"] for vm in db.watcher.ledger()[2:]] == [m["buys"]["shard"] for m in said["moves"]]


@pytest.mark.thorough
def test_a_zone_is_evacuated_where_that_is_safe(db):
    single = db.sibling("single")
    db.create(3).settled(other_vms=None)
    zone = db.zones()[db.primary()]
    single.create(1, {"shards": zone}).settled(other_vms=None)

    def evacuate(*flags, shard=zone):
        return run(db.sandbox.kubeconfig, "evacuate", shard, "-n", db.namespace, *flags)

    def marks():
        return [annotations_of(each.cluster()).get(names.EVACUATE_ANNOTATION) for each in (db, single)]

    unknown = evacuate("--yes", shard="zone-z")
    assert (unknown.exit_code, "zone-a, zone-b, zone-c" in unknown.stderr) == (1, True)
    db.annotate(names.PAUSE_ANNOTATION, "true")
    shown = evacuate()
    assert all(word in shown.stdout for word in ("1. db-1", "--now", f"shards.{zone}.cordoned"))
    assert (shown.exit_code, "--yes" in shown.stderr, "With --now" in shown.stdout) == (
        1,
        True,
        True,
    )
    assert [move["instance"] for move in yaml.safe_load(evacuate("-o", "yaml").stdout)["moves"]] == ["db-1"]
    assert marks() == [None, None]

    asked = at_a_terminal(db.sandbox, "y\n", "evacuate", zone, "-n", db.namespace)
    assert (asked.returncode, "/single" in asked.stderr, marks()) == (1, True, [zone, None])
    db.annotate(names.EVACUATE_ANNOTATION, f"retired, {zone}")
    assert (evacuate("--yes").exit_code, marks()) == (1, [f"retired,{zone}", None])
    cancelled = evacuate("--cancel", "-o", "json", shard="retired")
    assert (cancelled.exit_code, marks()) == (0, [zone, None])
    assert json.loads(cancelled.stdout) == [{"namespace": db.namespace, "name": "db"}]

    assert "Paused" not in evacuate("--now", "--yes").stdout
    db.wait(lambda: marks() == [None, None], "the end of the evacuation")
    assert names.EVACUATE_NOW_ANNOTATION not in annotations_of(db.cluster())
    db.settled(other_vms=1)
    assert zone not in db.zones().values()
    single.delete()
    assert evacuate("--yes").exit_code == 0
