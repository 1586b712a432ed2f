"""A Cluster's instances, gathered from their pods, Jobs and claims, and where each one lives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Claim, Job, Member, Pod
from cnpg_nstance.kube.scheduling import Terms, admits_zone
from cnpg_nstance.postgres.plan.snapshot import Machine, Snapshot


@dataclass
class Instance:
    name: str
    pod: Pod | None = None
    job_pods: list[Pod] = field(default_factory=list)  # unfinished
    jobs: list[Job] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)  # not being deleted

    placeable: bool = False  # its volumes are known well enough to choose a VM
    hosts: frozenset[str] = frozenset()  # of its node-local volumes
    network_terms: list[Terms] = field(default_factory=list)  # where its other volumes can go
    bound_to_zone: bool = False  # one of those exists already

    # At most one of these three: the VM that runs it or holds its data, or why there is none.
    home: Machine | None = None
    stranded_on: Machine | None = None  # a lost VM had its local volume
    elsewhere: str = ""  # a Node that is not ours

    # Chosen by the planner.
    current: Machine | None = None
    successor: Machine | None = None

    @property
    def pods(self) -> list[Pod]:
        return [self.pod, *self.job_pods] if self.pod else self.job_pods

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
    def ready(self) -> bool:
        # A dead kubelet cannot report its pods.
        return self.pod is not None and self.pod.ready and (self.home is None or self.home.ready)

    @property
    def departing(self) -> bool:
        """Only a pod is left of it."""
        return not self.claims and not self.unfinished_jobs

    def can_live_in(self, zone: str) -> bool:
        return all(admits_zone(terms, zone) for terms in self.network_terms)


def gather(snapshot: Snapshot, cluster: Cluster, machines: Sequence[Machine]) -> list[Instance]:
    found: dict[str, Instance] = {}

    def belongs(member: Member) -> bool:
        # CloudNativePG adopts orphans. What an earlier Cluster of this name owns is on its way out.
        return member.meta.owner_uid in ("", cluster.meta.uid)

    def instance_of(member: Member) -> Instance:
        return found.setdefault(member.instance, Instance(member.instance))

    in_use = {name for pod in snapshot.pods for name in pod.claims}
    in_use |= {name for job in snapshot.jobs if not job.finished for name in job.claims}
    for claim in snapshot.claims:
        set_aside = claim.detached and not claim.meta.owner_uid and claim.meta.name not in in_use
        if belongs(claim) and not claim.meta.deleting and not set_aside:
            instance_of(claim).claims.append(claim)
    jobs = {job.meta.uid: job for job in snapshot.jobs if belongs(job) and not job.meta.deleting}
    for pod in snapshot.pods:
        if not pod.of_job and belongs(pod):
            instance_of(pod).pod = pod
        elif pod.of_job and not pod.finished and pod.meta.owner_uid in jobs:
            instance_of(pod).job_pods.append(pod)
    for job in sorted(jobs.values(), key=lambda job: job.finished):
        if not job.finished or job.instance in found:
            instance_of(job).jobs.append(job)

    for instance in found.values():
        _read_volumes(snapshot, instance)
        _locate(instance, machines)
    return sorted(found.values(), key=lambda instance: (len(instance.name), instance.name))


def _read_volumes(snapshot: Snapshot, instance: Instance) -> None:
    users: list[Pod | Job] = [*instance.pods, *instance.unfinished_jobs]
    # A replica's Job comes before its claims. Ephemeral and other claims are not labelled as the instance's.
    expected = {name for user in users for name in user.claims if name.startswith(instance.name)}
    instance.placeable = bool(instance.claims) and expected <= {claim.meta.name for claim in instance.claims}
    for claim in instance.claims:
        storage_class = snapshot.storage_classes.get(claim.storage_class)
        if volume := snapshot.volumes.get(claim.volume):
            instance.hosts |= volume.hosts
            if not volume.hosts:
                instance.network_terms.append(volume.terms)
                instance.bound_to_zone |= bool(volume.terms)
        elif not claim.volume and storage_class and storage_class.binds_late and users:
            instance.network_terms.append(storage_class.terms)
        else:
            instance.placeable = False


def _locate(instance: Instance, machines: Sequence[Machine]) -> None:
    # Live ones first: a cloud may give a new VM the host name of a lost one.
    by_health = sorted(machines, key=lambda machine: (machine.lost, machine.deleting))
    if instance.hosts:
        holder = _holder(instance, [machine for machine in by_health if machine.hosts & instance.hosts])
        if holder is None:
            instance.elsewhere = min(instance.hosts)
        elif holder.lost:
            instance.stranded_on = holder
        else:
            instance.home = holder
    elif instance.running:
        node = instance.running[0].node
        host = next((machine for machine in by_health if machine.node_name == node), None)
        if host is None:
            instance.elsewhere = node
        elif not host.lost:
            instance.home = host


def _holder(instance: Instance, namesakes: list[Machine]) -> Machine | None:
    """A VM that only has the name of the instance's lost one does not have its data."""
    if not namesakes:
        return None
    # Several live ones match if the volume's label is not unique after all.
    nodes = {pod.node for pod in instance.running}
    namesakes.sort(key=lambda m: (m.lost, m.node_name not in nodes, m.spec.instance != instance.name))
    lost = next((each for each in namesakes if each.lost and each.spec.instance == instance.name), None)
    came_later = namesakes[0].record.meta.created > max(claim.meta.created for claim in instance.claims)
    node = namesakes[0].node
    proven = node and instance.pod and instance.pod.ready and instance.pod.meta.created >= node.meta.created
    return lost if lost and came_later and not proven else namesakes[0]
