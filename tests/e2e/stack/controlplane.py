"""etcd, the API server, the scheduler, every controller and DNS, with Kubernetes's own timings."""

import base64
import secrets
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import urllib3
import yaml

from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import SERVICE_ACCOUNTS
from cnpg_nstance.sandbox import pki
from cnpg_nstance.sandbox.processes import Children
from tests.harness.kube import Plane

_COREFILE = """
.:53 {{
    bind {address}
    kubernetes cluster.local {{
        kubeconfig {kubeconfig} e2e
    }}
}}
"""


@contextmanager
def control_plane(assets, network, state, logs):
    programs, address = Path(assets.kubernetes), network.address
    cert, key, token = state / "apiserver.crt", state / "apiserver.key", secrets.token_hex()
    pki.write_server_pair(cert, key, [address, str(network.services[1])])
    (state / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    kubeconfig = state / "admin.kubeconfig"
    kubeconfig.write_text(_kubeconfig(f"https://{address}:6443", cert, token))
    (state / "Corefile").write_text(_COREFILE.format(address=address, kubeconfig=kubeconfig))
    plane = Plane(kubeconfig, None, programs / "kubectl", None)

    with closing(Children(logs)) as children, closing(plane.kube):

        def start(name, *flags):
            env = {"ETCD_UNSUPPORTED_ARCH": "arm64", "GOGC": "200"}
            return children.start(name, [programs / name, *flags], env=env)

        def answers(path):
            with suppress(KubeError, urllib3.exceptions.HTTPError):
                return plane.kube.request("GET", path)
            return None

        clients, peers = f"http://{address}:2379", f"http://{address}:2380"
        etcd = start(
            "etcd",
            f"--data-dir={state / 'etcd'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
        )
        etcd.wait_until(lambda: "ready to serve client requests" in etcd.output())
        apiserver = start(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            f"--tls-cert-file={cert}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={state / 'tokens.csv'}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={cert}",
            f"--service-account-signing-key-file={key}",
            f"--service-cluster-ip-range={network.services}",
            # It has no kube-proxy, so it calls a webhook's pods directly.
            "--enable-aggregator-routing",
            "--kubelet-preferred-address-types=InternalIP",
            "--feature-gates=WatchList=false",
            # With an etcd this old, the cache needs progress reports that cost a tenth of a core.
            "--watch-cache=false",
        )
        apiserver.wait_until(lambda: answers("/api/v1/namespaces/default/services/kubernetes"))
        common = (f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0")
        start("kube-scheduler", *common)
        manager = start(
            "kube-controller-manager",
            *common,
            f"--root-ca-file={cert}",
            f"--service-account-private-key-file={key}",
            f"--flex-volume-plugin-dir={state / 'flex'}",  # or it makes one in /usr
        )
        children.start("coredns", [assets.coredns, "-conf", state / "Corefile"], env={})
        manager.wait_until(lambda: answers(SERVICE_ACCOUNTS.path("default", "default")))
        yield plane, apiserver.process
        children.check(but="")


def as_node(kubeconfig, name):
    """A kubeconfig that the API server holds to the rights of this Node's kubelet."""
    config = yaml.safe_load(kubeconfig.read_text())
    config["users"][0]["user"] |= {"as": f"system:node:{name}", "as-groups": ["system:nodes"]}
    return yaml.safe_dump(config)


def _kubeconfig(server, cert, token):
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(cert.read_bytes()).decode()}
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "e2e",
            "clusters": [{"name": "e2e", "cluster": cluster}],
            "users": [{"name": "e2e", "user": {"token": token}}],
            "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e"}}],
        }
    )
