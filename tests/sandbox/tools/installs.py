"""What the tests of Helm and Flux share: a sandbox to install into, and a Cluster's manifest.

The sandbox runs no container, so the plugin is a process, with the account and the config of the install.
"""

import json
from contextlib import contextmanager

from cnpg_nstance import names
from cnpg_nstance.kube.meta import condition
from cnpg_nstance.kube.resources import CLUSTERS, CONFIG_MAPS, SECRETS
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.objects import annotation
from tests.harness.database import stanza
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for
from tests.sandbox.tools.service_proxy import service_sandbox

CHART = ROOT / "charts" / "cnpg-nstance"
CONFIG_MAP = "cnpg-nstance-config"
CRD = "postgresmachines.cnpg.nstance.dev"
SETTLED = names.SETTLED_CONDITION


@contextmanager
def bare_sandbox(folder):
    """Without the CRDs, roles and config that a sandbox gives the plugin, so the install must bring them."""
    with service_sandbox(folder) as sandbox:
        for part in ("crds", "rbac"):
            sandbox.run_kubectl("delete", "-n", NAMESPACE, "-k", ROOT / "manifests" / part)
        sandbox.kube.delete(CONFIG_MAPS, NAMESPACE, CONFIG_MAP)
        # The Secrets that a user without cert-manager makes.
        for side in ("server", "client"):
            pair = sandbox.folder.state / "certs" / side
            files = (f"--cert={pair / 'tls.crt'}", f"--key={pair / 'tls.key'}")
            sandbox.run_kubectl(
                "create", "secret", "tls", f"cnpg-nstance-{side}-tls", "-n", NAMESPACE, *files
            )
        yield sandbox


def deliver_config(sandbox):
    """Writes the ConfigMap's content where the plugin reads it, as a kubelet would."""
    stored = sandbox.kube.get(CONFIG_MAPS, NAMESPACE, CONFIG_MAP)["data"]["config.yaml"]
    (staged := sandbox.folder.config.with_suffix(".new")).write_text(stored)
    staged.replace(sandbox.folder.config)


def start_installed_plugin(sandbox):
    deliver_config(sandbox)
    sandbox.start_plugin()
    wait_for(lambda: sandbox.kube.get(SECRETS, NAMESPACE, "nstance-operator-cert"), "registration")


def manifest(db, instances, annotations=None, spec=None, **parameters):
    """With None for `instances`, it leaves that field out."""
    spec = {"storage": {"size": "1Gi"}, "plugins": [stanza(**parameters)], **(spec or {})}
    metadata = {"namespace": db.namespace, "name": db.name}
    return json.dumps(
        {
            "apiVersion": CLUSTERS.api_version,
            "kind": CLUSTERS.kind,
            "metadata": metadata | ({"annotations": annotations} if annotations else {}),
            "spec": spec | ({"instances": instances} if instances else {}),
        }
    )


def types(db):
    return [vm["instance_type"] for vm in db.vms()]


def is_surging(db):
    return '"raised"' in annotation(db.cluster(), names.SURGE_ANNOTATION)


def reason(db):
    """That of the condition Settled, once it is about the current spec."""
    cluster = db.cluster()
    settled = condition(cluster, SETTLED) or {}
    return settled.get("observedGeneration") == cluster["metadata"]["generation"] and settled["reason"]
