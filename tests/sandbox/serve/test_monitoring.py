"""The alert rules, and the metrics and log of a plugin that has been through some trouble."""

import base64
import json
import re
import shutil
import socket
import subprocess
import sys

import pytest
import yaml

from cnpg_nstance.kube.api import WATCH_SILENCE_LIMIT
from cnpg_nstance.kube.resources import SECRETS
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.telemetry.metrics import State
from tests.harness.dashboard import QUERIES, TARGETS, VALUES
from tests.harness.database import watched_database
from tests.harness.paths import ROOT
from tests.harness.replica import operators_replica
from tests.harness.sandbox import Sandbox

SPEC = yaml.safe_load((ROOT / "manifests" / "monitoring" / "rules.yaml").read_text())["spec"]
RULES = [rule for group in SPEC["groups"] for rule in group["rules"]]
MANUAL = (ROOT / "docs" / "monitoring.md").read_text()
NAME = r"cnpg_nstance_\w+"


class Troubled:
    """A source with the series that a healthy plugin lacks."""

    def __getattr__(self, name):
        return {"unwritable": lambda: [("a", "b", "c")], "unclaimed_nodes": lambda: [("a", "b")]}.get(
            name, dict
        )


ONLY_IN_TROUBLE = {
    each.name: [each.samples[0].labels] for each in State(Troubled()).collect() if each.samples
}


def check_query(query, samples):
    """It uses only metrics, labels and values that exist."""
    found = re.findall(rf"({NAME})(?:{{(.*?)}})?", query)
    assert found, query
    for name, selector in found:
        exported = [each.labels for each in samples if each.name == name] or ONLY_IN_TROUBLE.get(name)
        assert exported, name
        grouped = " ".join(re.findall(r"by \((.*?)\)", query) + re.findall(r"^label_values.*, (\w+)", query))
        assert set(grouped.replace(",", " ").split()) <= exported[0].keys(), query
        for label, values in re.findall(r'(\w+)(?:=~|!=|=)"(.*?)"', selector):
            possible = VALUES.get(label) or [each[label] for each in exported]
            assert label in exported[0], query
            assert values == f"${label}" or set(values.split("|")) <= set(possible), query


def check_metrics(plugin, db):
    samples = plugin.samples()
    for query in [rule["expr"] for rule in RULES] + QUERIES:
        check_query(query, samples)
    [vm] = [each.labels for each in samples if each.name == "cnpg_nstance_machine_info"]
    assert (vm["namespace"], vm["cluster"], vm["vm"]) == (db.namespace, "db", db.vms()[0]["instance_id"])
    assert set(vm) <= set(re.findall(r"`(\w+)`", MANUAL))
    assert 0 < plugin.metric("watch_age_seconds", resource="clusters") < WATCH_SILENCE_LIMIT
    ours = {re.sub("_(bucket|count|sum)$", "", each.name) for each in samples if re.match(NAME, each.name)}
    ours |= ONLY_IN_TROUBLE.keys()
    assert {name for name in ours if not name.endswith("_created")} == set(re.findall(NAME, MANUAL))
    assert plugin.metric("machines", phase="Ready") == plugin.metric("moves_total", cause="moving") == 1
    assert plugin.metric("time_to_ready_seconds_count") == 2


def check_log(sandbox, plugin, db):
    lines = plugin.log_lines()
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    about = [line for line in lines if re.search(rf"\bdb-|{db.namespace}", line["message"])]
    assert about
    assert [
        line for line in about if (line.get("namespace"), line.get("cluster")) != (db.namespace, "db")
    ] == []
    assert all("vm" in line for line in about if "db-vm" in line["message"])

    hidden = [yaml.safe_load(sandbox.plugin_kubeconfig.read_text())["users"][0]["user"]["token"]]
    for name, key in (("nonce", "nonce.jwt"), ("key", "private.key"), ("cert", "tls.key")):
        stored = sandbox.kube.get(SECRETS, NAMESPACE, f"nstance-operator-{name}")["data"][key]
        hidden += [stored, *base64.b64decode(stored).decode().splitlines()]
    assert not [each for each in hidden if each in plugin.output()]


def test_metrics_and_log_of_a_running_plugin(tmp_path):
    # A sandbox of its own, so that the log covers the registration.
    with Sandbox(tmp_path) as sandbox, operators_replica(sandbox, "--log-level=debug") as plugin:
        with watched_database(sandbox) as db:
            nodes = db.create(1).settled().nodes().values()
            with sandbox.fault("sold_out", "large"):
                db.ask_for(instanceType="large")
                plugin.wait(
                    lambda: plugin.metric("shard_errors_total", rpc="CreateInstance"), "a failed create"
                )
            db.ask_for(revision="2")
            db.moved_from(nodes)
            plugin.wait(lambda: plugin.metric("machines") == 1, "the old record to go")
            check_metrics(plugin, db)

        host, port = sandbox.plugin_command[sandbox.plugin_command.index("--server-address") + 1].split(":")
        with socket.create_connection((host, int(port))) as not_tls:
            not_tls.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
            not_tls.recv(100)
        sandbox.stop_plugin()
        assert "Registered" in plugin.output()
        check_log(sandbox, plugin, db)


HEALTHY = {
    'leader{pod="a"}': "1x60",
    'leader{pod="b"}': "0x60",
    'serves_hooks{pod="a"}': "1x60",
    'serves_hooks{pod="b"}': "0x60",
    **{f'blocked{{pod="{pod}",cause="{cause}"}}': "0x60" for pod in "ab" for cause in ("config", "identity")},
    'instance_queries_total{result="answered"}': "0+1x60",
    'instance_queries_total{result="unreachable"}': "0+1x60",
    'probes{pod="a"}': "3x60",
    'probes_held{pod="a"}': "3x45 2x5 3x8",
    'status_ports_blocked{pod="a"}': "0x45 1x5 0x8",
    'shard_up{shard="a"}': "1x60",
    'watch_age_seconds{resource="pods"}': "30x60",
    'hook_seconds_bucket{le="0.1"}': "0+60x60",
    'hook_seconds_bucket{le="1"}': "0+60x60",
    'hook_seconds_bucket{le="+Inf"}': "0+60x60",
    'machine_info{phase="Ready",reason=""}': "3x60",
    'moves_total{cause="lost"}': "0x60",
    'certificate_expiry_timestamp_seconds{certificate="shard"}': "45000x60",
    'certificate_expiry_timestamp_seconds{certificate="hook-server"}': "2600000x60",
}
TROUBLE = {
    "": {},
    "Down": {'leader{pod="a"}': "1", 'leader{pod="b"}': "0"},
    "Down, certificates": {'serves_hooks{pod="a"}': "0x60"},
    "NoLeader": {'leader{pod="a"}': "0x60"},
    "CannotWork": {'leader{pod="a"}': "0x60"}
    | {f'blocked{{pod="{p}",cause="config"}}': "1x60" for p in "ab"},
    "CannotWork, leading": {f'blocked{{pod="{pod}",cause="identity"}}': "0x48 1x12" for pod in "ab"},
    "ReplicaCannotWork": {'blocked{pod="b",cause="config"}': "1x60"},
    "ConfigRefused": {'config_refused{pod="a"}': "1x60"},
    "CannotWrite": {
        'cluster_unwritable{cause="NoPrimary"}': "_x49 1 stale",
        'cluster_unwritable{cause="NoQuorum"}': "_x50 1x10",
    },
    "InstancesUnreachable": {'instance_queries_total{result="answered"}': "0x60"},
    "KubeletsUnreachable": {'probes_held{pod="a"}': "2x60"},
    "StatusPortsBlocked": {'status_ports_blocked{pod="a"}': "1x60"},
    "WALUnknown": {'machine_info{phase="Ready",reason="WALUnknown"}': "1x60"},
    "UnclaimedVM": {'unclaimed_node{node="a",vm="i-1"}': "1x60"},
    "KeepsTrying": {'machine_info{phase="Failed",reason="GaveUp"}': "1x60"},
    "SlowHooks": {'hook_seconds_bucket{le="0.1"}': "0+30x60"},
    "WatchStale": {'watch_age_seconds{resource="pods"}': "0+60x60"},
    "ShardDown": {'shard_up{shard="a"}': "0x60"},
    "ShardErrors": {'shard_errors_total{shard="a",rpc="CreateInstance"}': "0+1x60"},
    "DataAtRisk": {'machine_info{phase="Blocked",reason="OnlyCopy"}': "1x60"},
    "InstanceCannotStart": {'machine_info{phase="Ready",reason="NeverReady"}': "1x60"},
    "InstanceCannotStart, refused": {'machine_info{phase="Ready",reason="Unschedulable"}': "1x60"},
    "ShardDoubted": {'machine_info{phase="Ready",reason="ShardDoubted"}': "1x60"},
    "RolloutStopped": {'machine_info{phase="Ready",reason="RolloutStopped"}': "1x60"},
    "RolloutStopped, gone back": {'machine_info{phase="Failed",reason="NeverReady"}': "1x60"},
    "NeedsAPerson, size": {'machine_info{phase="Ready",reason="TooManyInstances"}': "1x60"},
    "NeedsAPerson": {'machine_info{phase="Ready",reason="NeedsApproval"}': "_x49 1x10"},
    "MachineStuck": {'machine_info{phase="Releasing",reason="Unconfirmed"}': "1x60"},
    "VMLost": {'moves_total{cause="lost"}': "0x40 1x20"},
    "HookCertificateExpiring": {
        'certificate_expiry_timestamp_seconds{certificate="hook-server"}': "86400x60"
    },
    "ShardCertificateExpiring": {'certificate_expiry_timestamp_seconds{certificate="shard"}': "20000x60"},
}


def alert_for(trouble):
    return f"CnpgNstance{trouble.partition(',')[0]}"


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, as in Debian's package prometheus")
def test_prometheus_fires_each_alert_for_its_own_trouble_and_none_without(tmp_path):
    assert {alert_for(name) for name in TROUBLE if name} == {rule["alert"] for rule in RULES}
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f"cnpg_nstance_{series}", "values": values}
                for series, values in (HEALTHY | changes).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "50m",
                    "exp_samples": [{"labels": f'{{alertname="{alert_for(name)}"}}', "value": 1}]
                    if name
                    else [],
                }
            ],
        }
        for name, changes in TROUBLE.items()
    ]
    # As recording rules, so that Prometheus parses the dashboard's queries too.
    panels = [{"record": f"panel_{number}", "expr": each["expr"]} for number, each in enumerate(TARGETS)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": panels}]}))
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(SPEC))
    (tmp_path / "tests.yaml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yaml"], "evaluation_interval": "15s", "tests": tests})
    )
    for arguments in (("check", "rules", "rules.yaml", "panels.yaml"), ("test", "rules", "tests.yaml")):
        result = subprocess.run(["promtool", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_a_retry_and_a_dead_thread_are_json_and_the_retry_names_its_cluster():
    program = """
import asyncio, threading
from cnpg_nstance.kube.errors import Unavailable
from cnpg_nstance.kube.queue import WorkQueue
from cnpg_nstance.telemetry.logs import about_cluster, log_as_json

async def main():
    queue, errors = WorkQueue(), [SystemExit(), Unavailable("two\\\\nlines")]
    async def reconcile(key):
        with about_cluster(*key):
            raise errors.pop()
    queue.add(("shop", "orders"))
    await queue.run(reconcile, 1)

log_as_json("info")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    died, retry, *_ = map(json.loads, result.stderr.splitlines())
    assert "ZeroDivisionError" in died["traceback"]
    assert (retry["namespace"], retry["cluster"]) == ("shop", "orders")
