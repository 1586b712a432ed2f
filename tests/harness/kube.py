"""A synchronous Kubernetes client for tests, with the verbs, arguments and errors of KubeApi."""

import base64
import json
import secrets
import ssl
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import urllib3
import yaml

from cnpg_nstance.kube.api import raise_for
from cnpg_nstance.kube.errors import NotFound
from cnpg_nstance.kube.resources import NAMESPACES
from cnpg_nstance.sandbox.controlplane import control_plane


class Kube:
    """Safe to share between threads. Cluster-scoped kinds take "" as their namespace."""

    def __init__(self, kubeconfig):
        config = yaml.safe_load(Path(kubeconfig).read_text())
        cluster = config["clusters"][0]["cluster"]
        tls = ssl.create_default_context(
            cadata=base64.b64decode(cluster["certificate-authority-data"]).decode()
        )
        self._pool = urllib3.connection_from_url(
            cluster["server"], ssl_context=tls, maxsize=16, timeout=120, retries=False
        )
        self._token = config["users"][0]["user"]["token"]

    def close(self):
        self._pool.close()

    def new_namespace(self):
        return self.create(NAMESPACES, {"metadata": {"name": f"t-{secrets.token_hex(4)}"}})["metadata"][
            "name"
        ]

    def get(self, resource, namespace, name):
        try:
            return self.request("GET", resource.path(namespace, name))
        except NotFound:
            return None

    def list(self, resource, namespace="", *, labels="", fields=""):
        return self.request("GET", resource.path(namespace), labelSelector=labels, fieldSelector=fields)[
            "items"
        ]

    def create(self, resource, body, *, dry_run=False):
        path = resource.path(body["metadata"].get("namespace", ""))
        return self.request("POST", path, _typed(resource, body), dryRun="All" if dry_run else "")

    def apply(self, resource, body):
        path = resource.path(body["metadata"].get("namespace", ""), body["metadata"]["name"])
        kind = "application/apply-patch+yaml"
        return self.request("PATCH", path, _typed(resource, body), kind, fieldManager="test", force="true")

    def patch(self, resource, namespace, name, changes, *, subresource=""):
        """A merge patch, or a JSON patch when `changes` is a list."""
        kind = "application/merge-patch+json" if isinstance(changes, dict) else "application/json-patch+json"
        return self.request("PATCH", resource.path(namespace, name, subresource), changes, kind)

    def delete(self, resource, namespace, name, *, grace=None, propagation="Background"):
        options = {"propagationPolicy": propagation, "gracePeriodSeconds": grace}
        try:
            return self.request("DELETE", resource.path(namespace, name), options)
        except NotFound:
            return None

    def watch(self, resource, namespace="", *, version="", labels="", fields="", seconds=60):
        """Yields (type, object) for `seconds`. Without a version, what exists comes first, as ADDED."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "labelSelector": labels,
            "fieldSelector": fields,
            "timeoutSeconds": seconds,
        }
        response = self._send("GET", resource.path(namespace), query, None, "application/json", seconds + 60)
        try:
            partial = b""
            for chunk in response.stream():
                *lines, partial = (partial + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        raise_for(event["object"]["code"], json.dumps(event["object"]).encode())
                    yield event["type"], event["object"]
        finally:
            response.close()

    def request(self, method, path, body=None, content_type="application/json", **query):
        return json.loads(self._send(method, path, query, body, content_type, 60).data)

    def _send(self, method, path, query, body, content_type, timeout):
        response = self._pool.request(
            method,
            f"{path}?{urlencode({key: value for key, value in query.items() if value})}",
            body=None if body is None else json.dumps(body),
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": content_type},
            preload_content="watch" not in query,
            timeout=timeout,
        )
        if response.status >= 300:
            raise_for(response.status, response.data)
        return response


def _typed(resource, body):
    return {"apiVersion": resource.api_version, "kind": resource.kind, **body}


@dataclass
class Plane:
    """A running control plane, as tests see it."""

    kubeconfig: Path
    plugin_kubeconfig: Path
    kubectl: Path
    audit_log: Path

    def __post_init__(self):
        self.kube = Kube(self.kubeconfig)

    def run_kubectl(self, *args, input=None):
        """Returns what it printed; fails the test if kubectl fails."""
        result = subprocess.run(
            [self.kubectl, f"--kubeconfig={self.kubeconfig}", *args],
            input=input,
            env={"HOME": str(self.kubeconfig.parent)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def plugin_requests(self):
        """The audit event of each request that the plugin's user has made, oldest first."""
        lines = self.audit_log.read_text().split("\n")[:-1] if self.audit_log.exists() else []
        # A watch is logged when it starts and again when it ends.
        return list({event["auditID"]: event for event in map(json.loads, lines)}.values())

    def plugin_writes(self):
        return [each for each in self.plugin_requests() if each["verb"] not in ("get", "list", "watch")]


@contextmanager
def new_plane(folder):
    """Kubernetes with our CRDs and RBAC, and nothing else: no Nodes, operator, shards or plugin."""
    with control_plane(folder, folder) as running:
        plane = Plane(running.kubeconfig, running.plugin_kubeconfig, running.kubectl, running.audit_log)
        with closing(plane.kube):
            yield plane
