"""A Cluster's instances, gathered from their pods, Jobs and claims, and where each one lives."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Claim, Job, Member, Pod
from cnpg_nstance.kube.scheduling import Terms, add_requests, admits_zone, with_zone_names
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.record import Failed


class Instance(Struct, frozen=True):
    name: str
    pod: Pod | None = None
    job_pods: tuple[Pod, ...] = ()  # unfinished
    jobs: tuple[Job, ...] = ()
    claims: tuple[Claim, ...] = ()  # not being deleted, unless it is `doomed`

    placeable: bool = False  # its volumes are known well enough to choose a VM
    local_claims: tuple[str, ...] = ()  # not those of temporary tablespaces, which are replaced in a move
    hosts: frozenset[str] = frozenset()  # of their volumes
    doomed: bool = False  # someone has deleted its claims, which last only as long as its present pod
    drivers: frozenset[str] = frozenset()  # of all its volumes
    network_terms: tuple[Terms, ...] = ()  # where its other volumes can go
    bound_to_zone: bool = False  # one of those exists already

    new_requests: Mapping[str, int] | None = None  # of its next pod, if the Cluster has changed them since
    # At most one of these three.
    home: Machine | None = None  # the VM that runs it, or holds its local volumes
    stranded_on: Machine | None = None  # a lost VM had its local volumes
    elsewhere: str = ""  # a Node that is not ours

    ready: bool = False  # its pod and that pod's Node both are
    vm: Machine | None = None  # its home, or else the VM that its next pod goes to
    extra: bool = False  # a surge has added it, and removes it rather than moving it

    @property
    def pods(self) -> list[Pod]:
        return [self.pod, *self.job_pods] if self.pod else list(self.job_pods)

    @property
    def running(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.node]

    @property
    def pending(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.node and not pod.meta.deleting]

    @property
    def unfinished_jobs(self) -> list[Job]:
        return [job for job in self.jobs if not job.finished]

    @property
    def departing(self) -> bool:
        """Only a pod is left of it."""
        return not self.claims and not self.unfinished_jobs

    @property
    def complete(self) -> bool:
        """Its volumes were filled, so it is, or was, a whole copy of the database."""
        joined = any(job.finished and not job.failed for job in self.jobs)
        pod = self.pod
        filled = joined or bool(pod and pod.node and not (pod.initialising or pod.finished))
        return bool(self.claims) and (filled or any(claim.initialised for claim in self.claims))

    @property
    def joining(self) -> bool:
        """Its own pod is filling its volumes, where CloudNativePG uses no Job for that."""
        return self.pod is not None and bool(self.claims) and not self.complete

    @property
    def lacks_a_pod(self) -> bool:
        """CloudNativePG has yet to make one. A pod that has ended is only in the way of the next."""
        return self.complete and not self.unfinished_jobs and (self.pod is None or self.pod.finished)

    def can_live_in(self, zone: str) -> bool:
        return all(admits_zone(terms, zone) for terms in self.network_terms)


def gather(snapshot: Snapshot, cluster: Cluster, machines: Sequence[Machine]) -> list[Instance]:
    """In the order of their numbers. What has an instance's labels, but not its name, is left out."""

    def belongs(member: Member, ending: str) -> bool:
        # CloudNativePG adopts orphans. What an earlier Cluster of this name owns is on its way out.
        owned = member.meta.owner_uid in ("", cluster.meta.uid)
        prefix, _, serial = member.instance.rpartition("-")
        named = (
            member.meta.name.startswith(member.instance) and prefix == cluster.meta.name and serial.isdigit()
        )
        return owned and named and bool(re.fullmatch(ending, member.meta.name[len(member.instance) :]))

    claims, jobs, job_pods = (
        defaultdict[str, list[Claim]](list),
        defaultdict[str, list[Job]](list),
        defaultdict[str, list[Pod]](list),
    )
    in_use = {name for pod in snapshot.pods for name in pod.claims}
    in_use |= {name for job in snapshot.jobs if not job.finished for name in job.claims}
    pods = {pod.instance: pod for pod in snapshot.pods if not pod.of_job and belongs(pod, "")}
    # Kubernetes keeps a deleted claim for as long as its pod runs, and the primary serves until then.
    leader = pods.get(cluster.current_primary)
    serving = (
        leader.claims if leader and leader.node and not (leader.finished or leader.meta.deleting) else ()
    )
    for claim in snapshot.claims:
        gone = claim.meta.deleting and claim.meta.name not in serving
        set_aside = claim.detached and not claim.meta.owner_uid and claim.meta.name not in in_use
        if belongs(claim, "|-wal|-tbs-.+") and not gone and not set_aside:
            claims[claim.instance].append(claim)
    for job in snapshot.jobs:
        if belongs(job, "-.+") and not job.meta.deleting:
            jobs[job.instance].append(job)
    for pod in snapshot.pods:
        if (
            pod.of_job
            and not pod.finished
            and any(j.meta.uid == pod.meta.owner_uid for j in jobs[pod.instance])
        ):
            job_pods[pod.instance].append(pod)

    busy = {name for name in jobs if job_pods[name] or any(not job.finished for job in jobs[name])}
    found = [
        Instance(name, pods.get(name), tuple(job_pods[name]), tuple(jobs[name]), tuple(claims[name]))
        for name in sorted({*claims, *pods, *busy}, key=lambda name: (len(name), name))
    ]
    return [_located(snapshot, _with_volumes(snapshot, cluster, each), machines) for each in found]


def new_requests(cluster: Cluster, pod: Pod) -> dict[str, int] | None:
    """Those of the pod that will follow this one. None if they stay as they are."""
    if pod.built is None or pod.built.resources == cluster.resources:
        return None
    return add_requests([dict(pod.needs.beside), cluster.resources.reserved])


def successor_of(snapshot: Snapshot, instance: Instance) -> Instance:
    """What a replica that is cloned in the instance's place needs of a VM: the same pod, on new volumes."""
    classes = filter(None, (snapshot.storage_classes.get(claim.storage_class) for claim in instance.claims))
    terms = tuple(with_zone_names(each.terms, zone_ids(snapshot)) for each in classes)
    return replace(instance, name="the extra replica", network_terms=terms, bound_to_zone=False)


def zone_ids(snapshot: Snapshot) -> dict[str, str]:
    """Of every shard's zone. Empty where neither the config nor a Node tells it."""
    shards = snapshot.config.shards.values()
    return {shard.zone: shard.zone_id or snapshot.zone_ids.get(shard.zone, "") for shard in shards}


def _with_volumes(snapshot: Snapshot, cluster: Cluster, instance: Instance) -> Instance:
    users: list[Pod | Job] = [*instance.pods, *instance.unfinished_jobs]
    # A replica's Job comes before its claims. Ephemeral and other claims are not labelled as the instance's.
    expected = {name for user in users for name in user.claims if name.startswith(instance.name)}
    missing = expected - {claim.meta.name for claim in instance.claims}
    replaceable = cluster.scratch_suffixes if instance.complete else ()
    placeable = bool(instance.claims) and all(name.endswith(replaceable) for name in missing)
    local: dict[str, frozenset[str]] = {}
    bound: list[Terms] = []
    unbound: list[Terms] = []
    for claim in instance.claims:
        storage_class = snapshot.storage_classes.get(claim.storage_class)
        volume, scratch = (
            snapshot.volumes.get(claim.volume),
            claim.meta.name.endswith(cluster.scratch_suffixes),
        )
        if scratch and (volume.hosts if volume else instance.complete):
            continue
        if volume and volume.hosts:
            local[claim.meta.name] = volume.hosts
        elif claim.meta.deleting and instance.pod:
            local[claim.meta.name] = frozenset({instance.pod.node})  # it cannot follow the instance either
        elif volume:
            bound.append(volume.terms)
        elif not claim.volume and storage_class and storage_class.binds_late and users:
            unbound.append(storage_class.terms)
        else:
            placeable = False
    return replace(
        instance,
        placeable=placeable,
        new_requests=new_requests(cluster, instance.pod) if instance.pod and instance.pod.node else None,
        local_claims=tuple(sorted(local)),
        hosts=frozenset[str]().union(*local.values()),
        doomed=any(claim.meta.deleting and claim.meta.name in local for claim in instance.claims),
        drivers=frozenset(v.driver for c in instance.claims if (v := snapshot.volumes.get(c.volume))) - {""},
        network_terms=tuple(with_zone_names(terms, zone_ids(snapshot)) for terms in (*bound, *unbound)),
        bound_to_zone=any(bound),
    )


def _located(snapshot: Snapshot, instance: Instance, machines: Sequence[Machine]) -> Instance:
    # Live ones first: a cloud may give a new VM the host name of a lost one.
    by_health = sorted(machines, key=lambda machine: (machine.lost, machine.deleting))
    if instance.hosts:
        name = min(instance.hosts)
        host = _holder(instance, [machine for machine in by_health if machine.hosts & instance.hosts])
        if host and host.lost and (survivor := _other_host(snapshot, instance)):
            name, host = survivor, None
    elif instance.running:
        name = instance.running[0].node
        host = next((machine for machine in by_health if machine.node_name == name), None)
    else:
        return replace(instance, elsewhere=returned_to(instance.name, machines))

    # A dead kubelet cannot report its pods, so a pod is Ready only on a Node that is.
    pod = instance.pod if instance.pod and instance.pod.ready else None
    if host is None:
        node = snapshot.nodes.get(pod.node) if pod else None
        return replace(instance, elsewhere=name, ready=node is not None and node.ready)
    if host.lost:
        return replace(instance, stranded_on=host if instance.hosts else None)
    return replace(instance, home=host, ready=pod is not None and host.ready)


def _other_host(snapshot: Snapshot, instance: Instance) -> str:
    """A Ready Node, not ours, that each of its local volumes names too."""
    volumes = [v for claim in instance.claims if (v := snapshot.volumes.get(claim.volume)) and v.hosts]
    ready = (name for name, node in snapshot.nodes.items() if node.ready and not node.is_ours)
    named = (name for name in ready if all(len(v.hosts) > 1 and name in v.hosts for v in volumes))
    return min(named, default="") if volumes and not any(v.inferred for v in volumes) else ""


def returned_to(instance: str, machines: Sequence[Machine]) -> str:
    """The Node, not ours, that an instance was sent back to when it did not start on its first VM."""
    own = [machine for machine in machines if machine.spec.instance == instance]
    if any(not (m.spec.failure or m.deleting or m.lost) for m in own):
        return ""
    failed = (m for m in own if m.spec.failed == Failed.NEVER_READY)
    return next((machine.notes.fallback_node for machine in failed), "")


def _holder(instance: Instance, namesakes: list[Machine]) -> Machine | None:
    """A VM that only has the name of the instance's lost one does not have its data."""
    if not namesakes:
        return None
    # Several live ones match if the volume names several Nodes. Another instance's VM is no place for it.
    nodes = {pod.node for pod in instance.running}
    own = [m for m in namesakes if m.spec.instance in ("", instance.name) or m.node_name in nodes]
    namesakes = own or namesakes
    namesakes.sort(key=lambda m: (m.lost, m.node_name not in nodes, m.spec.instance != instance.name))
    lost = next((each for each in namesakes if each.lost and each.spec.instance == instance.name), None)
    came_later = namesakes[0].record.meta.created > max(claim.meta.created for claim in instance.claims)
    node = namesakes[0].node
    proven = node and instance.pod and instance.pod.ready and instance.pod.meta.created >= node.meta.created
    return lost if lost and came_later and not proven else namesakes[0]
