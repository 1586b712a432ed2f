"""The rules about what may not last: an outage that could be healed, and VMs that nothing accounts for."""

import asyncio
from collections import defaultdict

from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import fences
from tests.harness.chaos.explorer.capacity import can_run_a_new_instance, seconds_for

LOOK_SECONDS = 30
# For one wait of five minutes, as for a retry or a hung VM, and for Kubernetes to miss a Node and a VM to
# miss its time to join. Slow boots, clones and starts are added.
HEAL_SECONDS = 600
# Longer than the plugin waits for an eviction and a detach.
RELEASE_SECONDS = 900
# This many silent VMs at once are a reason to doubt their shard, and to end none of them.
MANY = 3
# Under one of these, a database is down by a person's wish, or the plugin's hands are tied.
_HOLDS = {"fence", "cordon", "drain", "disable", "remove_stanza", "refuse_writes", "reset_fences"}


class Lookout:
    def __init__(self, stage):
        self._stage = stage
        self._acknowledged, self._most_instances = defaultdict(int), defaultdict(int)
        # By Cluster: since when it could have healed, and since when it has had too many idle VMs.
        self._healable_since, self._surplus_since = {}, {}
        self._reported = set()

    async def run(self):
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            for db in self._stage.subjects:
                self._time_outage(db)
                self._time_surplus(db)

    def should_heal(self, db):
        """Whether it takes no writes, could be healed, and still has time for that."""
        return db in self._healable_since and db not in self._reported

    def start_again(self, db):
        """A person has told the plugin what no witness could, so only now can it heal."""
        self._healable_since.pop(db, None)

    def count_vms(self, db):
        """At each launch. An instance accounts for its VM and its next one. One more may be leaving."""
        most = self._note_size(db)
        if len(sound := self._sound_vms(db)) > 2 * most + 1:
            self._stage.referee.report(
                "unaccounted-vms", f"Cluster {db.name} has {len(sound)} VMs for {most} instances"
            )

    def _note_size(self, db):
        self._most_instances[db] = max(
            self._most_instances[db], db.size if db.cluster else 0, len(db.members())
        )
        return self._most_instances[db]

    def _sound_vms(self, db):
        """Not those that their cloud is taking away, nor those that hang or that their shard has denied."""
        stage = self._stage
        ours = filter(stage.referee.ours, db.vms())
        doubtful = stage.referee.forgotten | stage.referee.hung
        return [vm for vm in ours if vm.deadline is None and vm.number not in doubtful]

    def _time_surplus(self, db):
        stage, members = self._stage, db.members()
        self._note_size(db)
        sound = self._sound_vms(db)
        used = [
            vm for vm in sound if vm in map(db.home, members) or vm.hostname in map(db.scratch_host, members)
        ]
        # One for each instance that lacks a sound VM, and one for a move.
        allowed = max(db.size, len(members), len(used)) + 1 if db.cluster else 0
        if len(sound) <= allowed or any(
            step.do in ("shard_down", "refuse_writes") for step in stage.troubles(db)
        ):
            self._surplus_since.pop(db, None)
        elif stage.now() - self._surplus_since.setdefault(db, stage.now()) > RELEASE_SECONDS + slowness(db):
            text = f"Cluster {db.name} keeps {len(sound)} VMs, and accounts for only {allowed}"
            stage.referee.report("unaccounted-vms", text)

    def _time_outage(self, db):
        stage, before = self._stage, self._acknowledged[db]
        self._acknowledged[db] = db.tally().acknowledged
        if self._acknowledged[db] > before or not _could_heal(db):
            self._healable_since.pop(db, None)
            return
        # Each new blow, and each notice that runs out, gives the plugin its time again.
        deadlines = [vm.deadline - stage.clock() + stage.now() for vm in db.launched if vm.deadline]
        since = max(
            self._healable_since.setdefault(db, stage.now()), *deadlines, *(at for at, _ in stage.taken), 0
        )
        if (seconds := stage.now() - since) > HEAL_SECONDS + slowness(db):
            self._reported.add(db)
            rule = "short-of-quorum" if db.is_up(db.primary()) else "stays-down"
            stage.referee.report(
                rule, f"Cluster {db.name} has taken no writes for {seconds:.0f} s in which it could heal"
            )


def slowness(db):
    """Time for two instances, one after the other, at the slowest pace that the Cluster has met."""
    return 2 * seconds_for(db, db.stage.troubles(db, since=0))


def _could_heal(db):
    """Whether the plugin has the means to bring writes back, and to lose no commit by that."""
    stage, troubles = db.stage, db.stage.troubles(db)
    if not db.cluster or db.hibernating or any(step.do in _HOLDS for step in troubles):
        return False
    copies, primary = db.copies(), db.primary()
    if (
        not can_run_a_new_instance(db, troubles)
        or db.tally().diverged
        or fences(db.cluster) & db.persons_fences
    ):
        return False
    silent = [vm for vm in stage.cloud.live() if vm.node and not stage.world.alive(vm.node)]
    if len(silent) >= MANY or (db.paused and silent):
        return False
    if db.shape.synchronous and any(step.do in ("no_streaming", "lag") for step in troubles):
        return False
    if db.is_up(primary):
        return True
    if primary not in copies:
        # Its commits went with it. With a quorum, only a person may decide that a replica has enough of them.
        return db.shape.synchronous != "quorum" and any(_can_start(db, name) for name in copies)
    return _can_start(db, primary)


def _can_start(db, instance):
    """Whether its volume can be reached: on the VM that has it, or from a new one."""
    stage = db.stage
    if db.local:
        vm = db.home(instance)
        return bool(vm) and stage.world.alive(vm.node) and not vm.bad_image
    return db.shape.storage != "zonal" or not stage.faults.hits(Fault.SOLD_OUT, [db.volume_zone(instance)])
