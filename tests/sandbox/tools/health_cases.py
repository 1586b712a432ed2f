"""States of a Cluster, and what the health checks of Argo CD and Flux must make of each."""

from typing import NamedTuple

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY, HIBERNATION
from cnpg_nstance.kube.resources import CLUSTERS
from tests.sandbox.tools.installs import SETTLED

OURS = ({"name": "other.example"}, {"name": names.PLUGIN})
HIBERNATED = {"type": HIBERNATION, "status": "True", "reason": "Hibernated"}
PLUGIN_DOWN = "Cluster cannot proceed to reconciliation due to an error while interacting with plugins"
# Each Cluster here has been edited once.
GENERATION = 2


def settled(reason="Settled", generation=GENERATION):
    status = str(reason == "Settled")
    said = {"reason": reason, "message": "the plugin's words", "observedGeneration": generation}
    return {"type": SETTLED, "status": status, **said}


class Case(NamedTuple):
    argo_cd: str
    flux: str
    conditions: tuple = ()
    phase: str | None = HEALTHY  # None for a Cluster without a status
    plugins: tuple = OURS

    def cluster(self, name):
        cluster = {
            "apiVersion": CLUSTERS.api_version,
            "kind": CLUSTERS.kind,
            "metadata": {"name": name, "generation": GENERATION},
            "spec": {"storage": {"size": "1Gi"}} | ({"plugins": list(self.plugins)} if self.plugins else {}),
        }
        if self.phase:
            cluster["status"] = {"phase": self.phase}
        if self.conditions:
            required = {"lastTransitionTime": "2020-01-01T00:00:00Z", "message": ""}
            cluster["status"]["conditions"] = [required | each for each in self.conditions]
        return cluster


CASES = {
    "settled": Case("Healthy", "Current", (settled(),)),
    # Flux's expressions cannot ask whether there is a status. It goes on waiting, as for InProgress.
    "new": Case("Progressing", "Unknown", phase=None),
    "no-condition-yet": Case("Progressing", "InProgress"),
    "settled-before-the-edit": Case("Progressing", "InProgress", (settled(generation=1),)),
    "moving": Case("Progressing", "InProgress", (settled("NewVM"),)),
    "switching-over": Case("Progressing", "InProgress", (settled("Switchover"),), "Switchover in progress"),
    "needs-a-person": Case("Degraded", "Failed", (settled("LimitReached"),)),
    "given-up": Case("Degraded", "Failed", (settled("GaveUp"),)),
    "plugin-misconfigured": Case("Degraded", "Failed", (settled("PluginMisconfigured"),)),
    "needed-a-person-before-the-edit": Case("Progressing", "InProgress", (settled("LimitReached", 1),)),
    "paused": Case("Suspended", "Current", (settled("Paused"),)),
    "outside-its-window": Case("Suspended", "Current", (settled("OutsideWindow"),)),
    "paused-before-the-edit": Case("Progressing", "InProgress", (settled("Paused", 1),)),
    "paused-and-failing-over": Case("Degraded", "InProgress", (settled("Paused"),), "Failing over"),
    "settled-until-the-plugin-died": Case("Degraded", "InProgress", (settled(),), PLUGIN_DOWN),
    "hibernated": Case("Suspended", "Current", (HIBERNATED, settled())),
    "disabled": Case("Healthy", "Current", plugins=({"name": names.PLUGIN, "enabled": False},)),
    "another-plugin": Case("Healthy", "Current", plugins=OURS[:1]),
    "plain": Case("Healthy", "Current", plugins=()),
    "plain-and-new": Case("Progressing", "Unknown", phase=None, plugins=()),
    "plain-and-starting": Case("Progressing", "InProgress", phase="Setting up primary", plugins=()),
    "plain-and-failing-over": Case("Degraded", "InProgress", phase="Failing over", plugins=()),
}
