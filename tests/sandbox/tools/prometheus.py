"""A Prometheus that scrapes the plugin as the shipped PodMonitor asks, with the shipped rules."""

import json
from contextlib import closing, contextmanager

import urllib3
import yaml

from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.processes import Children
from tests.harness.paths import ROOT
from tests.sandbox.tools.programs import free_address, path_in

FOLDER = ROOT / "manifests" / "monitoring"
RULES = yaml.safe_load((FOLDER / "rules.yaml").read_text())["spec"]
[ENDPOINT] = next(yaml.safe_load_all((FOLDER / "podmonitors.yaml").read_text()))["spec"][
    "podMetricsEndpoints"
]


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **fields):
        answer = urllib3.request(
            "GET", f"http://{self.address}/api/v1/{path}", fields=fields, timeout=60
        ).json()
        assert answer["status"] == "success", (fields, answer)
        return answer["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def firing(self):
        alerts = self.get("alerts")["alerts"]
        return {each["labels"]["alertname"]: each for each in alerts if each["state"] == "firing"}


@contextmanager
def running_prometheus(folder, target):
    # The Prometheus operator labels each target with the namespace of its pod.
    targets = {"targets": [target], "labels": {"namespace": NAMESPACE}}
    job = {"job_name": "plugin", "honor_labels": ENDPOINT["honorLabels"], "static_configs": [targets]}
    config = {"global": {"scrape_interval": "2s"}, "rule_files": ["rules.yaml"], "scrape_configs": [job]}
    (folder / "rules.yaml").write_text(yaml.safe_dump(RULES))
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    address = free_address()
    flags = ("--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    with closing(Children(folder)) as children:
        child = children.start("prometheus", [path_in("PROMETHEUS"), *flags], env={}, cwd=folder)
        child.wait_until(lambda: "Server is ready" in child.output())
        yield Prometheus(address)
