"""Flux's controllers as processes, with one Git repository as their source."""

import json
import secrets
from contextlib import closing, contextmanager

import yaml

from cnpg_nstance.kube.meta import condition
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.processes import Children
from tests.harness.database import PATIENCE
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for
from tests.sandbox.tools.git_server import served_repository
from tests.sandbox.tools.programs import free_address, install_crds, path_in

HEALTH = yaml.safe_load((ROOT / "manifests" / "gitops" / "flux-health.yaml").read_text())["spec"]
SOURCE = {"kind": "GitRepository", "name": "repository"}
VERSIONS = {
    "GitRepository": "source.toolkit.fluxcd.io/v1",
    "Kustomization": "kustomize.toolkit.fluxcd.io/v1",
    "HelmRelease": "helm.toolkit.fluxcd.io/v2",
}


class Flux:
    """Its objects are in the operator's namespace. They reconcile only on a change or a request."""

    def __init__(self, plane, repository):
        self.plane, self.repository = plane, repository
        self.revision = repository.commit({})
        self.source = self.declare(**SOURCE, url=repository.url, ref={"branch": "main"})

    def declare(self, kind, name, **spec):
        metadata = {"namespace": NAMESPACE, "name": name}
        body = {"apiVersion": VERSIONS[kind], "kind": kind, "metadata": metadata}
        body["spec"] = {"interval": "1h", **spec}
        self.plane.run_kubectl("apply", "--server-side", "-f-", input=json.dumps(body))
        return Declared(self, kind, name)

    def kustomization(self, name, **spec):
        """It applies the repository's folder of the same name."""
        defaults = {"sourceRef": SOURCE, "path": name, "prune": True, "retryInterval": "5s"}
        return self.declare("Kustomization", name, **defaults | spec)

    def helm_release(self, name, chart, **spec):
        from_git = {"chart": chart, "sourceRef": SOURCE, "reconcileStrategy": "Revision"}
        return self.declare("HelmRelease", name, chart={"spec": from_git}, **spec)

    def push(self, files):
        self.revision = self.repository.commit(files)
        self.source.sync()
        self.source.wait(lambda: self.revision in json.dumps(self.source.status()), "the new commit")


class Declared:
    """One of Flux's objects."""

    def __init__(self, flux, kind, name):
        self._flux, self._kube = flux, flux.plane.kube
        plural = "gitrepositories" if kind == "GitRepository" else f"{kind.lower()}s"
        self._path = f"/apis/{VERSIONS[kind]}/namespaces/{NAMESPACE}/{plural}/{name}"
        self._name = f"{plural}/{name}"

    def status(self):
        return self._kube.request("GET", self._path).get("status", {})

    def condition(self, kind="Ready"):
        """Empty until it is about the current spec."""
        obj = self._kube.request("GET", self._path)
        found = condition(obj, kind) or {}
        return found if found.get("observedGeneration") == obj["metadata"]["generation"] else {}

    def wait(self, check, what):
        return wait_for(check, lambda: f"{what}\n{yaml.safe_dump(self.status())}", PATIENCE)

    def sync(self):
        """Asks for a reconcile and waits for its end, as `flux reconcile` does."""
        token = secrets.token_hex(4)
        request = {"metadata": {"annotations": {"reconcile.fluxcd.io/requestedAt": token}}}
        self._kube.request("PATCH", self._path, request, "application/merge-patch+json")
        self.wait(lambda: self.status().get("lastHandledReconcileAt") == token, "the reconcile")

    def is_ready(self):
        """With the latest commit. Helm puts only the start of its id into a chart's version."""
        ready = self.condition()
        return ready.get("status") == "True" and self._flux.revision[:12] in ready["message"]

    def ready(self):
        self.wait(self.is_ready, f"{self._name} to be Ready")
        return self

    def delete(self):
        self._flux.plane.run_kubectl("delete", "-n", NAMESPACE, self._name, f"--timeout={PATIENCE}s")


@contextmanager
def running_flux(plane, folder, applier, *flags):
    """`applier` is the variable of the controller that runs beside source-controller, and gets `flags`."""
    install_crds(plane, "FLUX_CRDS")
    (folder / "artifacts").mkdir()
    address = free_address()
    storage = (f"--storage-path={folder / 'artifacts'}", f"--storage-addr={address}")
    programs = {"FLUX_SOURCE_CONTROLLER": (*storage, f"--storage-adv-addr={address}"), applier: flags}
    env = {"HOME": str(folder), "TMPDIR": str(folder), "KUBECONFIG": str(plane.kubeconfig)}
    with served_repository(folder / "git") as repository, closing(Children(folder)) as children:
        for variable, own in programs.items():
            argv = [path_in(variable), "--metrics-addr=0", "--health-addr=0", *own]
            child = children.start(variable.lower(), argv, env=env | {"RUNTIME_NAMESPACE": NAMESPACE})
            child.wait_until(lambda child=child: "Starting workers" in child.output())
        yield Flux(plane, repository)
