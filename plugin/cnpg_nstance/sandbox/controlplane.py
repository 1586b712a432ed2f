"""A real Kubernetes control plane on loopback, with the CRDs and the RBAC that we ship. No Nodes."""

import json
import secrets
import shutil
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

import yaml

import cnpg_nstance
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.kubeconfig import kubeconfig_of
from cnpg_nstance.sandbox import clusterapi, crds, pki, tools
from cnpg_nstance.sandbox.processes import LOOPBACK, Child, Children, PortTaken, free_ports
from cnpg_nstance.text.files import write_whole

NAMESPACE = "cnpg-system"
PLUGIN_USER = f"system:serviceaccount:{NAMESPACE}:cnpg-nstance"

_INSTALL = Path(cnpg_nstance.__file__).parent / "install"
_CONTROLLERS = (
    "garbagecollector,disruption,job,persistentvolume-binder,pvc-protection,pv-protection,"
    "serviceaccount,namespace,clusterrole-aggregation"
)
_ATTEMPTS = 5


@dataclass(frozen=True)
class ControlPlane:
    kubeconfig: Path
    plugin_kubeconfig: Path
    kubectl: Path
    audit_log: Path
    """One JSON line for each request of the plugin's user."""
    children: Children


@contextmanager
def control_plane(state: Path, logs: Path) -> Iterator[ControlPlane]:
    """Runs for the length of the block. Both folders must exist, and `state` must be empty."""
    programs = tools.fetch(*tools.KUBERNETES)
    manifests = [
        *crds.foreign_crds(),
        *crds.read_manifests(_INSTALL / "crds"),
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        *crds.read_manifests(_INSTALL / "rbac"),
        *crds.read_manifests(_INSTALL),
    ]
    for attempt in range(1, _ATTEMPTS + 1):
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, state / "etcd", ignore_errors=True)
            children = stack.enter_context(closing(Children(logs)))
            plane = ControlPlane(
                state / "admin.kubeconfig",
                state / "plugin.kubeconfig",
                programs / "kubectl",
                logs / "audit.log",
                children,
            )
            try:
                _Launch(plane, programs, state).run(manifests)
            except PortTaken:
                if attempt == _ATTEMPTS:
                    raise
                for name in ("etcd", "kube-apiserver"):
                    (logs / f"{name}.log").unlink(missing_ok=True)
                continue
            yield plane
            return


class _Launch:
    def __init__(self, plane: ControlPlane, programs: Path, state: Path) -> None:
        self._plane = plane
        self._programs = programs
        self._state = state
        self._etcd_port, self._peer_port, self._port = free_ports(3)
        self._token = secrets.token_hex()
        self._cert, self._key = state / "apiserver.crt", state / "apiserver.key"
        pki.write_server_pair(self._cert, self._key)
        self._tls = ssl.create_default_context(cafile=self._cert)

    def run(self, manifests: list[dict[str, Any]]) -> None:
        self._write_credentials()
        etcd = self._start_etcd()
        etcd.wait_until(lambda: "ready to serve client requests" in etcd.output())
        apiserver = self._start_apiserver()
        apiserver.wait_until(lambda: self._get("/readyz"))
        self._start_client("kube-scheduler")
        self._apply([*manifests, *clusterapi.extras(NAMESPACE, self._cert.read_text())])
        # The garbage collector looks for new kinds only twice a minute, so the CRDs come first.
        for crd in (each["spec"] for each in manifests if each["kind"] == "CustomResourceDefinition"):
            self._await_discovery(apiserver, crd)
        manager = self._start_client("kube-controller-manager", f"--controllers={_CONTROLLERS}")
        manager.wait_until(lambda: self._get("/api/v1/namespaces/default/serviceaccounts/default"))

    def _await_discovery(self, apiserver: Child, crd: dict[str, Any]) -> None:
        version = next(each["name"] for each in crd["versions"] if each["served"])
        plural = f'"{crd["names"]["plural"]}"'.encode()
        apiserver.wait_until(lambda: plural in self._get(f"/apis/{crd['group']}/{version}"))

    def _start(self, name: str, *flags: str) -> Child:
        # An empty environment: no ETCD_* setting, proxy or kubeconfig of the user's may reach them.
        env = {"ETCD_UNSUPPORTED_ARCH": "arm64", "GOGC": "200"}
        return self._plane.children.start(name, [self._programs / name, *flags], env=env)

    def _start_etcd(self) -> Child:
        client, peer = (f"http://{LOOPBACK}:{port}" for port in (self._etcd_port, self._peer_port))
        return self._start(
            "etcd",
            f"--data-dir={self._state / 'etcd'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=50",
            "--election-timeout=250",
            # This etcd is too old to report progress on request, which the watch cache needs. A report each
            # second, for every kind, would keep a tenth of a core busy.
            "--experimental-watch-progress-notify-interval=10s",
        )

    def _start_apiserver(self) -> Child:
        policy = self._state / "audit-policy.yaml"
        rules = [{"level": "Metadata", "users": [PLUGIN_USER], "omitStages": ["RequestReceived"]}]
        policy.write_text(yaml.safe_dump({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}))
        return self._start(
            "kube-apiserver",
            f"--etcd-servers=http://{LOOPBACK}:{self._etcd_port}",
            f"--secure-port={self._port}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self._cert}",
            f"--tls-private-key-file={self._key}",
            f"--token-auth-file={self._state / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://{LOOPBACK}:{self._port}",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--feature-gates=WatchList=false,MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            # No container runs to use a token, and no node controller to lift a new Node's taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--enable-priority-and-fairness=false",
            f"--audit-policy-file={policy}",
            f"--audit-log-path={self._plane.audit_log}",
        )

    def _start_client(self, name: str, *flags: str) -> Child:
        return self._start(
            name,
            f"--kubeconfig={self._plane.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
            *flags,
        )

    def _write_credentials(self) -> None:
        plugin_token = secrets.token_hex()
        tokens = (
            f"{self._token},admin,1,system:masters\n"
            f'{plugin_token},{PLUGIN_USER},2,"system:serviceaccounts,system:serviceaccounts:{NAMESPACE}"\n'
        )
        write_whole(self._state / "tokens.csv", tokens.encode(), 0o600)
        server, ca = f"https://{LOOPBACK}:{self._port}", self._cert.read_text()
        for path, token, namespace in (
            (self._plane.kubeconfig, self._token, "default"),
            (self._plane.plugin_kubeconfig, plugin_token, NAMESPACE),
        ):
            write_whole(path, kubeconfig_of("sandbox", server, ca, token, namespace=namespace), 0o600)

    def _get(self, path: str) -> bytes:
        """Empty until the server answers with 200."""
        with closing(HTTPSConnection(LOOPBACK, self._port, timeout=10, context=self._tls)) as connection:
            try:
                connection.request("GET", path, headers={"Authorization": f"Bearer {self._token}"})
                response = connection.getresponse()
                return response.read() if response.status == 200 else b""
            except (OSError, HTTPException):
                return b""

    def _apply(self, manifests: list[dict[str, Any]]) -> None:
        result = subprocess.run(
            [
                self._plane.kubectl,
                f"--kubeconfig={self._plane.kubeconfig}",
                *("apply", "--server-side", "--validate=false", f"--namespace={NAMESPACE}", "--filename=-"),
            ],
            input=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}, default=str),
            env={"HOME": str(self._state)},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise UserError(f"Cannot install the CRDs and roles:\n{result.stderr.strip()}")
