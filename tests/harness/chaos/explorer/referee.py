"""The promises, judged at the instant of each write, launch and termination, from the world's side only.

Each violation names a rule. docs/dev/reliability.md lists them.
"""

import asyncio
from collections import defaultdict
from contextvars import Context

import msgspec

from cnpg_nstance.kube.resources import (
    CLAIMS,
    CLUSTERS,
    NODES,
    PODS,
    POOLERS,
    POSTGRES_MACHINES,
    VOLUME_ATTACHMENTS,
)
from cnpg_nstance.sandbox.objects import (
    CLUSTER_LABEL,
    INSTANCE_LABEL,
    active,
    deleting,
    fenced,
    fences,
    finished,
    is_instance,
    label,
    name_of,
    node_of,
    out_of_service,
    primaries,
    ready,
)
from tests.harness.chaos.explorer.commits import Commits
from tests.harness.chaos.explorer.lookout import MANY
from tests.harness.chaos.explorer.subject import covers, names_vm
from tests.harness.virtual.builtin import has_room
from tests.harness.virtual.referee import (
    Referee,
    ends_a_restart,
    is_fencing,
    is_surging,
    leaves_by_surge,
    tells_its_state,
)
from tests.harness.virtual.store import kind_of

# The plugin cannot know what happened less than this long before its write.
NEWS_SECONDS = 1
# Nor that a VM has died, if it asked the cloud this recently.
DEATH_NEWS_SECONDS = 5
# For each VM that is wanted, this many tries may follow each other at once. Later ones come this far apart.
JOIN_ATTEMPTS = 3
RETRY_SECONDS = 240
# A pause may outlast its limit by a lost reply and a restart of the plugin.
OVERTIME_SECONDS = 15


class StrictReferee(Referee):
    def __init__(self, stage):
        super().__init__(stage)
        self.broken = {}
        """By rule, its first violation in words."""
        self.on_violation = lambda rule: None
        self.subjects, self.commits = {}, {}
        self.losses = []
        """Lost commits that only a run without the plugin can excuse."""
        self.persons_cordons = set()
        # By VM number: when the plugin could first have heard of its notice, and whether a shard forgot it.
        self.noticed_at, self.forgotten = {}, set()
        self.killed_at = {}  # by number, the VMs that were made to die as the plugin believed
        self.hung = set()  # by number, every VM that ever did
        self.resets = {}  # by Cluster, the wish whose surge someone has undone
        self.pauses = {}  # by Pooler that is paused, the timer of its limit
        self._owners, self._window_set_at = {}, {}
        self._served_on, self._down_since, self._emptied_at = {}, {}, {}
        self._failed_joins, self._tried = defaultdict(dict), set()
        self._handlers = {
            kind_of(CLUSTERS): self._cluster_changed,
            kind_of(NODES): self._node_changed,
            kind_of(PODS): self._pod_changed,
            kind_of(POOLERS): self._pooler_changed,
            kind_of(CLAIMS): self._claim_changed,
            kind_of(POSTGRES_MACHINES): self._record_changed,
            kind_of(VOLUME_ATTACHMENTS): self._attachment_changed,
        }

    def watch(self, subject):
        self.subjects[subject.name], self.commits[subject.name] = subject, Commits(subject)

    def owner(self, vm):
        return self._owners.get(vm.number)

    def can_be_warned(self, vm):
        """Whether its shard would pass a notice on."""
        return vm.shard not in self._stage.shards_down and vm.number not in self.forgotten

    def report(self, rule, text):
        if rule not in self.broken:
            self.broken[rule] = f"at {_now():.1f} s: {text}"
            self.on_violation(rule)

    def violation(self, text):
        self.report("hook-failed", text)

    def early_failover(self, text):
        self.report("early-failover", text)

    def count_commits(self):
        for commits in self.commits.values():
            commits.count()

    def strike(self, vm, warned=False):
        """Notes a blow from outside, just before it falls."""
        if subject := self.owner(vm):
            self.commits[subject.name].note_blow(vm, warned)

    def forgive_failed_joins(self, subject):
        """A person's new wish may start the count again."""
        self._failed_joins.pop(subject.name, None)

    def note_window(self, subject):
        self._window_set_at[subject.name] = _now()

    def note_reset(self, subject):
        self.resets[subject.name] = _wish(subject)

    # The cloud

    def launching(self, request):
        if self.ours(request) and not self.on_record(request):
            self.report("unrecorded-vm", f"{request.instance_id} was launched before its record was stored")

    def launched(self, vm):
        for subject in self.subjects.values():
            if any(names_vm(each, vm) or each["spec"].get("group") == vm.group for each in subject.records()):
                self.note_launch(subject, vm)

    def note_launch(self, subject, vm):
        self._owners[vm.number] = subject
        subject.launched.append(vm)
        self._stage.lookout.count_vms(subject)

    def terminating(self, vm):
        subject = self.owner(vm)
        overdue = vm.deadline is not None and vm.deadline <= self._stage.clock() + 0.01
        if overdue or not subject or not vm.node:
            return
        if vm.off and vm.instance_id not in self._stage.asked_to_end:
            return  # a shard deletes a VM that it finds stopped
        if (
            self._stage.world.reads_ready(vm.node) and not vm.off
        ):  # ending a hung VM is how its instance is freed
            self._judge_users(vm)
        for instance in subject.members():
            if subject.volume_host(instance) == vm.node:
                self._judge_discard(
                    subject, instance, f"the VM that held the volume of {instance} was deleted"
                )
            elif self._served_on.get(instance) is vm:
                self._judge_way_back(subject, instance, vm)

    def _judge_users(self, vm):
        for pod in self._store.all(PODS):
            if node_of(pod) != vm.node or finished(pod):
                continue
            text = f"the VM of {vm.node} was deleted under pod {name_of(pod)}"
            if label(pod, INSTANCE_LABEL):
                self.report("deleted-under-database", text)
            elif vm.deadline is None and pod["metadata"]["uid"] not in self._store.asked_to_leave:
                self.report("deleted-under-bystander", f"{text}, which nobody had tried to evict")
        waited = _now() - self._emptied_at.get(vm.node, 0)
        if self._attachments(vm) and waited < self._stage.config.timeouts.volume_detach:
            self.report("deleted-while-attached", f"the VM of {vm.node} was deleted with a volume attached")

    def _judge_way_back(self, subject, instance, old):
        new = subject.home(instance)
        # A VM that a person had ended because it hung is no way back, though it has come to since.
        given_up = old.number in self.hung and old in subject.unwanted
        sound = old.deadline is None and self._stage.world.alive(old.node) and not given_up
        if sound and new and new.bad_image and subject.stanza == "enabled" and not subject.hibernating:
            text = f"the VM that {instance} last ran on was deleted, and it cannot start on its new one"
            self.report("no-way-back", text)

    # Kubernetes

    def _changed(self, kind, old, new):
        if handle := self._handlers.get(kind):
            removed = old is not None and not deleting(old) and (not new or deleting(new))
            handle(old, new, removed)

    def _subject_of(self, obj):
        return self.subjects.get(label(obj, CLUSTER_LABEL))

    def _cluster_changed(self, old, new, removed):
        if old and new and primaries(old)[0] != primaries(new)[0]:
            # Once the simulated PostgreSQL has seen the promotion.
            asyncio.get_running_loop().call_later(0.1, self.count_commits, context=Context())
        if not self._by_plugin or (old and tells_its_state(old, new)):
            return
        subject = self.subjects[name_of(old or new)]
        if old and is_surging(old, new) and (_may_surge(subject) or subject.size == subject.instances):
            self._judge_scale(subject, old["spec"]["instances"], new["spec"]["instances"])
            return
        if old and ends_a_restart(old, new) and subject.primary() not in subject.copies():
            return
        if not (old and is_fencing(old, new)):
            self.report("wrote-to-cluster", f"the plugin changed more of {subject.name} than its fences")
            return
        if lifted := (fences(old) - fences(new)) & subject.persons_fences:
            self.report("undid-a-person", f"the plugin lifted a person's fence on {min(lifted)}")
        for name, pod in subject.pods().items():
            if fenced(new, name) and not fenced(old, name):
                self._judge_stop(pod)

    def _node_changed(self, old, new, removed):
        if not (old and self._by_plugin):
            return
        name = name_of(old)
        if removed or (new and out_of_service(new) and not out_of_service(old)):
            self._judge_write_off(name, f"Node {name} was written off")
        elif new and name in self.persons_cordons and not new["spec"].get("unschedulable"):
            self.report("undid-a-person", f"the plugin lifted a person's cordon on {name}")
        elif new and new["spec"].get("unschedulable") and not old["spec"].get("unschedulable"):
            self._judge_cordon(self._stage.cloud.behind(name))

    def _pooler_changed(self, old, new, removed):
        name, limit = name_of(new), self._stage.config.timeouts.pooler_pause + OVERTIME_SECONDS
        if timer := self.pauses.pop(name, None):
            timer.cancel()
        if new["spec"]["pgbouncer"].get("paused"):
            text, loop = f"Pooler {name} has been paused for {limit:g} s", asyncio.get_running_loop()
            self.pauses[name] = loop.call_later(limit, self.report, "long-pause", text, context=Context())

    def _attachment_changed(self, old, new, removed):
        if removed and self._by_plugin:
            self._judge_write_off(old["spec"]["nodeName"], "a volume was detached by force")

    def _pod_changed(self, old, new, removed):
        pod = new or old
        name, subject = name_of(pod), self._subject_of(pod)
        if not new:
            self._emptied_at[node_of(pod)] = _now()
        if not (subject and is_instance(pod)):
            return
        # With its claims deleted, the instance can never run a second time.
        if self._by_plugin and old and not new and not finished(old) and name in subject.members():
            self._judge_write_off(node_of(old), f"pod {name} was deleted by force")
        if self._by_plugin and removed and subject.cluster and not fenced(subject.cluster, name):
            self._judge_stop(old)
        if new and active(new) and ready(new):
            self._served_on[name] = self._stage.cloud.behind(node_of(new))
            self.commits[subject.name].note_home(name, self._served_on[name])
            self._down_since.pop(name, None)
        elif name in self._served_on:
            self._down_since.setdefault(name, _now())

    def _claim_changed(self, old, new, removed):
        if removed and (subject := self._subject_of(old)) and name_of(old) == label(old, INSTANCE_LABEL):
            name = name_of(old)
            if self._by_plugin and subject.cluster:
                self._judge_discard(subject, name, f"the claim of {name} was deleted")
                self._judge_spare_copy(subject, name)
            self._served_on.pop(name, None)
            self._down_since.pop(name, None)

    def _record_changed(self, old, new, removed):
        if not (subject := self._subject_of(new or old)):
            return
        for vm in subject.vms():
            if new and names_vm(new, vm) and not vm.joins and not _is_heir(subject, vm):
                if vm.number not in self._tried:  # one from before a new wish does not count again after it
                    self._tried.add(vm.number)
                    self._judge_retry(subject, vm, new)
            elif not new and vm.on_demand and names_vm(old, vm):
                self._judge_belief(vm, "leaked-vm", f"record {name_of(old)} went while its VM ran")
        if new and new["spec"].get("nodeName") and not (old and old["spec"].get("nodeName")):
            self.forgive_failed_joins(subject)
        if not new and subject.hibernating:  # waking is a new wish, and this VM may not have had its time
            self.forgive_failed_joins(subject)

    # Judgements

    def _judge_cordon(self, vm):
        """It begins a move, which the window forbids unless a notice, a failure or a person calls for it.

        Nor does it hold a resize whose edit has CloudNativePG restart the instances at once.
        """
        subject = vm and self.owner(vm)
        if not subject or not subject.is_outside_its_window(NEWS_SECONDS) or subject.stanza != "enabled":
            return
        record = subject.record_of(vm) or {"spec": {}}
        excused = vm.deadline or "failure" in record["spec"] or vm in subject.urged or subject.surge
        excused = excused or subject.is_due_to_restart_now()
        serving = [name for name in subject.members() if subject.vm(name) is vm and subject.is_up(name)]
        if serving and not excused and _now() - self._window_set_at[subject.name] > NEWS_SECONDS:
            self.report("outside-window", f"the move of {serving[0]} began outside its window")

    def _judge_spare_copy(self, subject, instance):
        """Only an evacuation discards a whole copy on a network volume without a surge."""
        copies = self._stage.postgres.copies(subject.key)
        whole = instance in copies and copies[instance].timeline.number
        if (
            not (whole and subject.evacuating)
            or subject.local
            or subject.surge
            or instance not in self._served_on
        ):
            return
        lately_up = [
            each
            for each in set(subject.members()) - {instance}
            if each in self._served_on and _now() - self._down_since.get(each, _now()) <= NEWS_SECONDS
        ]
        if len(lately_up) < 2:
            self.report("no-spare-copy", f"{instance} was discarded beside only {lately_up}")

    def _judge_scale(self, subject, old, new):
        if min(old, new) != subject.instances:
            self.report("undid-a-person", f"{subject.name} went to {new}, and not from its owner's number")
        if new < old:
            replicas = subject.members()[1:]
            if len(replicas) >= new and all(map(subject.is_up, replicas)):  # CloudNativePG removes the last
                last = max(replicas, key=lambda name: (len(name), name))
                self._judge_discard(subject, last, f"{subject.name} was scaled down")
            return
        # To save the only copy outranks what a sync wants.
        vm = subject.home(subject.primary())
        is_rescue = subject.local and vm and vm.deadline is not None
        if self.resets.get(subject.name) == _wish(subject) and not is_rescue:
            self.report("undid-a-person", f"{subject.name} was scaled up again after a reset")
        # After a reset, the replica that is asked for again may be on its VM already.
        own = [subject.surge.get("leaving"), *subject.surge.get("staying", ())]
        busy = set(map(subject.node, own if len(subject.members()) >= new else subject.members()))
        if not any(ready(node) and name_of(node) not in busy for node in subject.nodes()):
            self.report("scaled-before-new-vm", f"{subject.name} was scaled up with no VM for the replica")

    def _judge_retry(self, subject, vm, record):
        settings = msgspec.json.encode(record["spec"].get("settings"), order="sorted")
        tries = self._failed_joins[subject.name].setdefault(settings, {})
        tries[subject.launched.index(vm)] = record["spec"].get("instance", "")
        purposes, members = set(tries.values()), subject.members()
        homeless = {name for name in members if not (home := subject.home(name)) or home.deadline is not None}
        instances = subject.instances if subject.cluster else 0
        lacking = len(purposes | homeless) + max(instances - len({*members, *purposes}), 0)
        wanted = max(lacking, instances if "" in purposes else 0)
        # A VM that its cloud took away had no chance to join.
        times = [vm.launched_at for each in tries if (vm := subject.launched[each]).deadline is None]
        seconds = max(times, default=0) - min(times, default=0)
        if len(times) > (JOIN_ATTEMPTS + seconds // RETRY_SECONDS) * wanted:
            text = f"{subject.name} tried {len(times)} VMs in vain in {seconds:.0f} s, for {wanted} wanted"
            self.report("uncapped-retries", text)

    def _judge_write_off(self, node, what):
        vm = self._stage.cloud.behind(node)
        # A shard's own replacement loses its Node just before it is removed.
        if not (vm and vm.instance_id and self.ours(vm)):
            return
        if vm.off:
            if self._is_unknowable(vm):
                self._kill(vm)  # so that it is not started again
        elif self._stage.world.reads_ready(node):
            self.early_failover(f"{what} while its VM ran, and before Kubernetes had missed it")
        else:
            self._judge_belief(vm, "live-vm-written-off", f"{what} while its VM ran")

    def _judge_belief(self, vm, rule, text):
        """The plugin takes a VM that runs for dead. If it could not know better, the VM is made to die."""
        if self._is_unknowable(vm):
            self._kill(vm)
        else:
            self.report(rule, text)

    def _kill(self, vm):
        asyncio.get_running_loop().call_soon(self._stage.cloud.kill, vm, context=Context())
        self.killed_at.setdefault(vm.number, _now())

    def _is_unknowable(self, vm):
        """Whether its shard denied it with no cause for doubt."""
        world = self._stage.world
        if vm.number not in self.forgotten or world.alive(vm.node):
            return False
        joined = [each for each in self._stage.cloud.live() if each.node and self.ours(each)]
        denied = [each for each in joined if each.shard == vm.shard and each.number in self.forgotten]
        # A shard rightly denies a VM that it has been asked to delete.
        released = [each for each in self._stage.store.all(POSTGRES_MACHINES) if deleting(each)]
        denied = [each for each in denied if not any(names_vm(record, each) for record in released)]
        missed = [each for each in joined if not world.reads_ready(each.node)]
        return not any(world.reads_ready(each.node) for each in denied) and len(missed) < MANY

    def _judge_discard(self, subject, instance, what):
        copies = self._stage.postgres.copies(subject.key)
        if not (copy := copies.get(instance)) or not copy.timeline.number:
            return
        primary, flaws = subject.primary(), set()
        if instance == primary:
            self.report("discarded-primary", what)
        for other in set(subject.members()) - {instance}:
            # The primary's history is the one that counts, even where a replica has diverged from it.
            complete = other == primary or (other in copies and covers(copies[other], copy))
            flaws.add(self._flaw(subject, other) if complete else "incomplete")
        if "" not in flaws:
            flaw = min(flaws - {"incomplete"}, default="incomplete")
            self.report(f"discarded-copy:{flaw}", f"{what}, and no other copy was safe")

    def _flaw(self, subject, instance):
        """Why the instance's complete copy is not safe, as far as the plugin could know. Empty if it is."""
        host = subject.volume_host(instance)
        if not (vm := next((each for each in subject.launched if host and each.node == host), None)):
            return ""
        if vm.ended_by:
            return "other-dead" if self._stage.clock() - vm.ended_at > DEATH_NEWS_SECONDS else ""
        if _now() - self.noticed_at.get(vm.number, _now()) > NEWS_SECONDS:
            return "other-under-notice"
        return "" if self._stage.world.reads_ready(host) else "other-not-ready"

    def _judge_stop(self, pod):
        """Of an instance that is up and has time: new VM first, one at a time, the primary by switchover."""
        name, subject, vm = name_of(pod), self._subject_of(pod), self._stage.cloud.behind(node_of(pod))
        up = active(pod) and ready(pod) and self._stage.world.alive(node_of(pod))
        if vm and not up and vm.deadline is None and not vm.off:
            self._judge_silent_primary(subject, pod)
        if not up or vm.deadline is not None or name not in subject.members():
            return
        others = [each for each in subject.members() if each != name]
        if down := [each for each in others if _now() - self._down_since.get(each, _now()) > NEWS_SECONDS]:
            self.report("two-at-once", f"{name} was stopped while {down[0]} was down")
        if name == subject.primary() and any(map(subject.serves, others)):
            self.report("no-switchover", f"the primary {name} was stopped beside a Ready replica")
        busy = {node_of(pod), *map(subject.node, others)}
        if leaves_by_surge(subject.cluster, name) and len(others) >= subject.instances:
            return  # another instance has its place
        free = [node for node in subject.nodes() if ready(node) and name_of(node) not in busy]
        if not free:
            self.report("stopped-before-new-vm", f"{name} was stopped with no new VM to go to")
        elif self._stage.has_lasted("refuse_pods", subject, NEWS_SECONDS):
            self.report("next-pod-refused", f"{name} was stopped while admission refused its next pod")
        elif self._stage.has_lasted("oversize", subject, NEWS_SECONDS) and not any(
            has_room(node, subject.cluster["spec"].get("resources", {})) for node in free
        ):
            self.report("next-pod-refused", f"{name} was stopped, and its next pod fits no new VM")

    def _judge_silent_primary(self, subject, pod):
        """To delete its pod starts a failover, unless it is fenced."""
        name, node = name_of(pod), node_of(pod)
        leads = name == subject.primary() == subject.target() and len(subject.members()) > 1
        hastens = leads and active(pod) and ready(pod) and self._stage.world.reads_ready(node)
        if hastens and not fenced(subject.cluster, name) and not self.is_cut_off(pod):
            self.early_failover(f"pod {name} was deleted while it might still commit")


def _may_surge(subject):
    """If its owner allows that, or to save data that a notice would take with its VM."""
    return subject.shape.surge or (subject.local and any(vm.deadline for vm in subject.launched))


def _wish(subject):
    """What a surge is for. It differs after an edit by the owner, or a restart of the instance."""
    return subject.edits, (pod := subject.pod(subject.surge.get("leaving", ""))) and pod["metadata"]["uid"]


def _is_heir(subject, vm):
    """Whether a shard launched it by itself, in the group of an earlier VM."""
    return not vm.on_demand and any(
        each.group == vm.group and each.number < vm.number for each in subject.launched
    )


def _now():
    return asyncio.get_running_loop().time()
