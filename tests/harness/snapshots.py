"""Snapshots for the planner, built from a settled Cluster by changing what a test is about."""

from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Claim, Needs, Pod
from cnpg_nstance.config.model import Config, Defaults, ShardConfig
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.nodes import DEDICATED, Node
from cnpg_nstance.kube.scheduling import HOSTNAME_LABEL, ZONE_LABEL, Requirement
from cnpg_nstance.kube.volumes import StorageClass, Volume
from cnpg_nstance.postgres.plan.model.snapshot import Contact, Machine, Snapshot
from cnpg_nstance.postgres.plan.planner import plan
from cnpg_nstance.postgres.record import Record, Settings, Spec, Status, StoredNotice, sealed, stamp
from cnpg_nstance.text.values import format_time

NOW = 1_800_000_000.0
UID = "uid-db"
ZONES = ("a", "b", "c")
CONFIG = Config(
    "test",
    "test",
    {zone: ShardConfig("127.0.0.1:1", "127.0.0.1:1", zone) for zone in ZONES},
    defaults=Defaults("postgres", "small"),
)
GIB = 2**30 * 1000


def meta(name, **changes):
    return Meta(name, "ns", f"uid-{name}", "1", NOW - 3600, **{"owner_uid": UID, **changes})


def notice(seconds_left, received=NOW):
    return StoredNotice(format_time(received), format_time(NOW + seconds_left), "spot", "id")


def pinned_to(key, value):
    return ((Requirement(key, "In", (value,)),),)


class Scene:
    """Instance db-N runs on Node nodeN of machine db-vmN. Dictionaries are keyed by N."""

    def __init__(self, instances=3, *, local=False, started=True):
        primary = "db-1" if started else ""
        self.cluster = Cluster(
            meta("db"), instances=instances, current_primary=primary, target_primary=primary
        )
        self.records, self.nodes, self.pods, self.claims, self.volumes = {}, {}, {}, {}, {}
        self.contacts, self.jobs, self.facts = {}, [], {}
        for n in range(1, instances + 1 if started else 0):
            zone, name = ZONES[(n - 1) % 3], f"db-{n}"
            self.add_vm(n, name, zone)
            needs = Needs(requests=(("memory", 4 * GIB),))
            self.pods[n] = Pod(
                meta(name), "db", name, node=f"node{n}", ready=True, pinned_to=UID, needs=needs
            )
            self.claims[n] = Claim(meta(name), "db", name, f"pv{n}", "class", of_primary=n == 1)
            terms = pinned_to(HOSTNAME_LABEL, f"node{n}") if local else pinned_to(ZONE_LABEL, zone)
            self.volumes[n] = Volume(f"pv{n}", terms, frozenset([f"node{n}"] if local else []))

    def add_vm(self, n, instance, zone, instance_type="small", *, labelled=True):
        name, node = f"db-vm{n}", f"node{n}"
        spec = Spec(zone, f"id{n}", instance, "group", provider_id=f"i-{n}", node_name=node)
        spec = replace(spec, settings=Settings("postgres", instance_type))
        if instance_type != "small":
            spec = replace(spec, requested=Settings(instance_type=instance_type))
        spec = sealed("here", "ns", "db", name, spec)
        created = replace(meta(name), created=NOW - 3600 + n)
        record = self.records[n] = Record(created, "db", spec, Status("Ready", node), ready=True)
        labels = {ZONE_LABEL: zone, HOSTNAME_LABEL: node, names.NODE_CLUSTER_LABEL: UID, **CONFIG.node_labels}
        labels |= {names.NODE_NAMESPACE_LABEL: "ns", names.NODE_CLUSTER_NAME_LABEL: "db"}
        labels |= {names.NODE_INSTANCE_LABEL: instance} if labelled and instance else {}
        annotations = {names.NODE_RECORD_ANNOTATION: stamp(record, spec)}
        self.nodes[n] = Node(
            meta(node), f"i-{n}", True, False, labels, annotations, (DEDICATED,), {"memory": 8 * GIB}
        )
        return self

    def with_cluster(self, **changes):
        self.cluster = replace(self.cluster, **changes)
        return self

    def with_spec(self, n, **changes):
        self.records[n] = replace(self.records[n], spec=replace(self.records[n].spec, **changes))
        return self

    def with_(self, kind, n, *, deleting=False, **changes):
        found = getattr(self, kind)
        found[n] = replace(found[n], **changes)
        if deleting:
            found[n] = replace(found[n], meta=replace(found[n].meta, deleting=True))
        return self

    def without(self, kind, *numbers):
        for n in numbers:
            getattr(self, kind).pop(n, None)
        return self

    def with_facts(self, **facts):
        self.facts |= facts
        return self

    def seen(self, n, sighting):
        self.contacts[n] = Contact(sighting)
        return self

    def cordoned(self, n, *, by_us=True):
        mark = {names.NODE_CORDON_ANNOTATION: "true"} if by_us else {}
        return self.with_("nodes", n, cordoned=True, annotations={**self.nodes[n].annotations, **mark})

    def pending(self, n):
        return self.with_("pods", n, node="", ready=False, gates=(names.GATE,))

    def snapshot(self):
        machines = tuple(
            Machine(
                record,
                self.contacts.get(n, Contact()),
                self.nodes.get(n),
                f"node{n}",
                frozenset(record.spec.hosts),
                tuple(pod.meta.name for pod in self.pods.values() if pod.node == f"node{n}"),
                tuple(v.name for v in self.volumes.values() if f"node{n}" in v.hosts and v.holds_data),
            )
            for n, record in self.records.items()
        )
        found = Snapshot(
            NOW,
            CONFIG,
            "here",
            "ns",
            "db",
            self.cluster,
            machines,
            tuple(self.pods.values()),
            tuple(self.jobs),
            tuple(self.claims.values()),
            {volume.name: volume for volume in self.volumes.values()},
            {"class": StorageClass("class")},
            {node.meta.name: node for node in self.nodes.values()},
        )
        return replace(found, **self.facts)

    def plan(self):
        return plan(self.snapshot())

    def actions(self, kind):
        return [action for action in self.plan().actions if isinstance(action, kind)]
