"""One Cluster under exploration: what its owner has asked for, and what is true of it."""

import json

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import HEALTHY
from cnpg_nstance.kube.resources import (
    BACKUPS,
    CLAIMS,
    CLUSTERS,
    JOBS,
    NODES,
    POOLERS,
    POSTGRES_MACHINES,
    VOLUMES,
)
from cnpg_nstance.sandbox.objects import (
    FENCE_ANNOTATION,
    INSTANCE_LABEL,
    annotation,
    condition,
    deleting,
    fences,
    label,
    local_host,
    name_of,
    primaries,
)
from tests.harness.chaos.explorer.sequence import LOCAL_STORAGE
from tests.harness.clients import Clients
from tests.harness.virtual.referee import surge_of
from tests.harness.virtual.script import ANY_ONE, LOCAL_SCRATCH, QUORUM, Database

HIBERNATION = "cnpg.io/hibernation"
_REPLICATION = {"": {}, "any": ANY_ONE, "quorum": QUORUM}
_LAG_PROBE = {"probes": {"startup": {"type": "streaming", "maximumLag": "4Ki"}}}
# A copy that is this many commits behind another, as a streaming replica always is, counts as its equal.
LAG_COMMITS = 3


class Subject(Database):
    def __init__(self, stage, shape):
        super().__init__(stage, shape.name)
        self.name, self.shape = shape.name, shape
        self.local = shape.storage in LOCAL_STORAGE
        self.parameters = {"rebuildReplicas": "true"} if shape.rebuild_replicas else {}
        self.parameters |= {"moveStrategy": "surge"} if shape.surge else {}
        self.parameters |= {"pausePoolers": "true"} if shape.pooled else {}
        self.parameters |= {"onDrain": "replace"} if shape.replace_on_drain else {}
        self.parameters |= {"fallbackTypes": "small,large"} if shape.fallback_types else {}
        self.parameters |= {"sizing": "auto"} if shape.auto_sizing else {}
        self.window = None  # when its maintenance window opens and closes
        self.urged = []  # the VMs that `replace --now` named
        self.instances = shape.instances  # as its owner has asked, whatever a surge makes of it
        self.stanza = "enabled"
        # Every VM that was launched for it. Those in `unwanted` were named by `replace`.
        self.launched, self.unwanted = [], []
        self.persons_fences = set()
        self.edits = 0  # of its stanza and its number of instances

    # What its owner does

    def apply(self):
        shape = self.shape
        more = (_LAG_PROBE if shape.lag_probe else {}) | (
            {"tablespaces": LOCAL_SCRATCH} if shape.scratch else {}
        )
        self.create(
            shape.instances, storage=shape.storage, postgresql=_REPLICATION[shape.synchronous], **more
        )
        self.set_parameters()
        if self.shape.pooled:
            spec = {"cluster": {"name": self.name}, "pgbouncer": {"poolMode": "transaction"}}
            self.store.create(
                POOLERS, {"metadata": {"namespace": self.key[0], "name": self.name}, "spec": spec}
            )

    def connect_clients(self):
        open_to = self.shape.open_to
        self.connect(Clients(held=10 * (open_to != "nobody"), fresh=2, readers=open_to == "all"))

    def set_parameters(self, spec=None, **changes):
        """None removes one. `spec` is the rest of the same edit."""
        self.parameters = {key: value for key, value in (self.parameters | changes).items() if value}
        self.set_stanza(self.stanza, spec)

    def set_stanza(self, state, spec=None):
        self.stanza, self.edits = state, self.edits + 1
        stanza = {"name": names.PLUGIN, "enabled": state == "enabled", "parameters": self.parameters}
        if self.cluster:
            self.change(plugins=[stanza] if state != "removed" else [], **spec or {})

    def scale(self, instances):
        # Asking for the number that a surge has set changes nothing, so no one can know of it.
        if instances != self.size or self.surge.get("instances") != instances - 1:
            self.instances, self.edits = instances, self.edits + 1
            if instances == self.surge.get("instances") != self.size:
                self.stage.referee.note_reset(self)
            self.change(instances=instances)

    def next_size(self):
        name, small, large = ("instanceType", "small", "large")
        if not self.stage.cloud.habits.has_instance_types:
            name, small, large = ("template", "postgres", "postgres-large")
        return {name: small if self.parameters.get(name) == large else large}

    def next_spec(self, what):
        """Other values than it has had, which fit any VM."""
        serial = self.edits + 1
        changes = {
            "requests": {"resources": {"requests": {"cpu": f"{100 + serial}m"}}},
            "settings": {"postgresql": {"parameters": {"shared_buffers": f"{200 + serial}MB"}}},
            "image": {"imageName": f"ghcr.io/cloudnative-pg/postgresql:18.{serial}"},
        }
        return {
            key: value
            for name, each in changes.items()
            if what in (name, "all")
            for key, value in each.items()
        }

    def is_due_to_restart_now(self):
        """For a new image, or for settings that a server has not started with."""
        return any(
            pod["spec"]["containers"][0]["image"] != self.cluster["status"]["image"]
            or ((report := self.stage.postgres.report(pod)) and report.pending_restart)
            for pod in self.pods().values()
        )

    def next_revision(self):
        return {"revision": str(int(self.parameters.get("revision", 0)) + 1)}

    def annotate(self, name, value):
        if self.cluster:
            super().annotate(name, value)

    def fence(self, instance, on):
        if self.cluster:
            (self.persons_fences.add if on else self.persons_fences.discard)(instance)
            others = fences(self.cluster) - {instance}
            listed = sorted(others | {instance} if on else others)
            self.annotate(FENCE_ANNOTATION, json.dumps(listed) if listed else None)

    # Its objects

    @property
    def cluster(self):
        """None once it is deleted."""
        return self.store.get(CLUSTERS, *self.key)

    @property
    def surge(self):
        return surge_of(self.cluster) if self.cluster else {}

    @property
    def size(self):
        """With a surge's extra replica."""
        return self.cluster["spec"]["instances"]

    @property
    def hibernating(self):
        return bool(self.cluster) and annotation(self.cluster, HIBERNATION) == "on"

    @property
    def hibernated(self):
        return self.hibernating and condition(self.cluster, HIBERNATION).get("status") == "True"

    @property
    def paused(self):
        return bool(self.cluster and annotation(self.cluster, names.PAUSE_ANNOTATION))

    @property
    def evacuating(self):
        return self.cluster and annotation(self.cluster, names.EVACUATE_ANNOTATION)

    def is_outside_its_window(self, margin=0):
        return (
            bool(self.window) and not self.window[0] - margin <= self.stage.clock() < self.window[1] + margin
        )

    def members(self):
        """The instances that have a claim: the primary first, then by name."""
        primary = primaries(self.cluster)[0] if self.cluster else ""
        claims = (claim for claim in self._own(CLAIMS) if not deleting(claim))
        found = [name_of(claim) for claim in claims if name_of(claim) == label(claim, INSTANCE_LABEL)]
        return sorted(found, key=lambda name: (name != primary, name))

    def instance(self, who):
        """By its role, or by its name."""
        if who.startswith(f"{self.name}-"):
            return who if who in self.members() else ""
        members, index = self.members(), {"replica": 1, "last_replica": -1}.get(who, 0)
        return members[min(index, len(members) - 1)] if members else ""

    def records(self):
        return self._own(POSTGRES_MACHINES)

    def record_of(self, vm):
        return next((each for each in self.records() if names_vm(each, vm)), None)

    def jobs(self):
        return [job for job in self._own(JOBS) if not job.get("status", {}).get("succeeded")]

    def backups(self):
        return [each for each in self.store.all(BACKUPS) if each["spec"]["cluster"]["name"] == self.name]

    # The truth, which the plugin learns late or never

    def vms(self):
        return [vm for vm in self.launched if not vm.ended_by]

    def nodes(self):
        """Of its VMs, dead or alive."""
        return [node for vm in self.launched if (node := self.store.get(NODES, "", vm.node))]

    def volume_host(self, instance):
        """The Node that has, or had, the instance's local volume."""
        return local_host(volume) if (volume := self._volume(instance)) else ""

    def volume_zone(self, instance):
        """Of a zonal volume."""
        (term,) = self._volume(instance)["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
        return term["matchExpressions"][0]["values"][0]

    def _volume(self, claim_name):
        claim = self.store.get(CLAIMS, self.key[0], claim_name)
        return claim and self.store.get(VOLUMES, "", claim["spec"].get("volumeName", ""))

    def scratch_volume(self, instance):
        return self._volume(f"{instance}-tbs-scratch")

    def scratch_host(self, instance):
        return self.volume_host(f"{instance}-tbs-scratch")

    def home(self, instance):
        """The live VM that has the instance's local volume or runs its pod."""
        return self.stage.cloud.behind(self.volume_host(instance) or self.node(instance))

    def copies(self):
        """By instance, the data that still exists. An unfinished clone holds none."""
        found = self.stage.postgres.copies(self.key)
        return {name: found[name] for name in self.members() if name in found and found[name].timeline.number}

    def is_up(self, instance):
        return self.serves(instance) and self.stage.world.alive(self.node(instance))

    def streams(self, instance):
        """Whether it is up, and has all that the primary has but for the usual lag."""
        copies, primary = self.copies(), self.primary()
        return (
            self.is_up(instance)
            and {instance, primary} <= set(copies)
            and covers(copies[instance], copies[primary])
        )

    def is_whole(self):
        """Every instance is up and has all the data, and none of its VMs is useless."""
        if not self.cluster or self.cluster.get("status", {}).get("phase") != HEALTHY:
            return False
        members, copies = self.members(), self.copies()
        return (
            len(members) == len(copies) == self.instances
            and all(map(self.streams, members))
            and not self.tally().diverged
            and all(vm.joins and not vm.bad_image for vm in self.vms())
        )


def covers(copy, other):
    return copy.shared_with(other) >= other.position - LAG_COMMITS


def names_vm(record, vm):
    spec = record["spec"]
    # Proxmox hands provider ids out again. In groups mode they are all that a record has.
    by_provider = spec.get("mode") == "groups" and vm.provider_id == spec.get("providerID")
    return vm.instance_id == spec["instanceID"] or by_provider
