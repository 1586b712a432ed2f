"""Edits that make CloudNativePG restart instances, and what then happens to a Cluster's pods."""

from datetime import UTC, datetime

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import IN_PLACE_RESTART
from cnpg_nstance.kube.resources import CLUSTERS, PODS
from cnpg_nstance.sandbox.objects import key_of
from cnpg_nstance.sandbox.standin.visit import Phase
from tests.harness.virtual.store import kind_of

# None of it fits a small VM.
GROWN = {
    "resources": {"requests": {"memory": "24Gi", "cpu": "6"}},
    "postgresql": {"parameters": {"shared_buffers": "12GB", "max_connections": "400"}},
    "imageName": "ghcr.io/cloudnative-pg/postgresql:18.9",
}
OF_A_ROLLOUT = (Phase.ROLLOUT, Phase.PRIMARY_RESTART, IN_PLACE_RESTART)


def edit(db, spec, **parameters):
    db.change(**spec, plugins=[{"name": names.PLUGIN, "parameters": parameters}])


def window_in(stage, seconds):
    """A weekly one of an hour, which opens within a minute after that time."""
    opens, closes = (datetime.fromtimestamp(stage.clock() + seconds + more, UTC) for more in (60, 3660))
    return f"{opens:%a %H:%M}-{closes:%H:%M}"


class History:
    """From now on."""

    def __init__(self, db):
        self.replicas = sorted(db.pods().keys() - {db.primary()})
        self.replaced = []  # the instances, once for each pod of theirs that has run and gone
        self.rollouts = []  # the reasons that CloudNativePG gave for each restart of its own
        self.switchovers = 0
        self._db = db
        db.store.listeners.append(self._note)

    def held_passes(self, seconds):
        """How many there were in that last stretch of time."""
        stage = self._db.stage
        return sum(key == self._db.key and at >= stage.clock() - seconds for key, at in stage.held_passes)

    def longest_gap(self):
        tally = self._db.tally()
        return max(tally.held_gap, tally.fresh_gap)

    def _note(self, kind, old, new):
        if kind == kind_of(PODS) and not new and old["spec"].get("nodeName"):
            labels = old["metadata"]["labels"]
            if labels.get("cnpg.io/cluster") == self._db.key[1] and "cnpg.io/jobRole" not in labels:
                self.replaced.append(old["metadata"]["name"])
        if kind == kind_of(CLUSTERS) and old and new and key_of(new) == self._db.key:
            before, after = old.get("status", {}), new.get("status", {})
            self.switchovers += before.get("currentPrimary") != after.get("currentPrimary")
            said = [(each.get("phase"), each.get("phaseReason")) for each in (before, after)]
            if said[0] != said[1] and said[1][0] in OF_A_ROLLOUT:
                self.rollouts.append(said[1][1])
