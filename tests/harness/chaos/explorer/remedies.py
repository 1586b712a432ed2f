"""What a person does when a reason tells them to. Each returns whether it changed anything."""

from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.commands.replace import ask_for_replacement
from cnpg_nstance.kube.resources import CLAIMS, CLUSTERS, POSTGRES_MACHINES
from cnpg_nstance.sandbox.objects import key_of
from tests.harness.chaos.explorer.actions import ask_to_replace, set_limits
from tests.harness.virtual.script import QUORUM


def mend_template(db, row):
    """The image or the network is fixed, and the Failed records are deleted."""
    causes = ["never_join", "bad_image", "no_streaming"]
    causes += ["sold_out"] * db.stage.cloud.habits.sold_out_leaves_a_vm
    mended = [db.stage.end(action, db) for action in causes]
    failed = [each for each in db.records() if each.get("status", {}).get("phase") == "Failed"]
    for record in failed:
        db.store.delete(POSTGRES_MACHINES, *key_of(record))
    return any(mended) or bool(failed)


def mend_every_template(db, row):
    return any([mend_template(each, row) for each in db.stage.subjects])  # noqa: C419 - all of them


async def look_in_the_cloud(db, row):
    """`replace --assume-lost`, if the VM is off. That gives up whatever it may have gone on committing."""
    if db.stage.cloud.behind(row.node):
        return False
    record = db.store.get(POSTGRES_MACHINES, db.key[0], row.machine)
    if not record or record["spec"].get("assumeLost"):
        return False
    await ask_for_replacement(db.stage.api, db.key[0], row.machine, assume_lost=True)
    db.stage.lookout.start_again(db)
    return True


async def leave_bad_image(db, row):
    """The image is fixed, and the instance is replaced. One that has gone back needs no more."""
    vm = db.home(row.instance)
    if not (vm and vm.bad_image):
        return mend_template(db, row)
    db.stage.end("bad_image", db)
    return await approve(db, row)


async def stop_the_crashes(db, row):
    return "keeps crashing" in row.message and await leave_bad_image(db, row)


def wake(db, row):
    return "Wake the Cluster" in row.message and db.stage.end("hibernate", db)


def allow_more_moves(db, row):
    raised = db.stage.config.limits.concurrent_moves < len(db.stage.subjects)
    if raised:
        set_limits(db.stage, concurrent_moves=len(db.stage.subjects))
    return raised


async def approve(db, row):
    """Once for each VM of ours. Elsewhere the word stands on the pod, so a rollback asks for it again."""
    vm, pod = db.home(row.instance), db.pod(row.instance)
    if vm and pod and not db.record_of(vm):
        asked = names.REPLACE_ANNOTATION in pod["metadata"].get("annotations", {})
    else:
        asked = vm in db.unwanted
    return not asked and await ask_to_replace(db, row.instance)


def promote(db, row):
    """As `kubectl cnpg promote` does, with the most advanced replica that is up."""
    copies = db.copies()
    replicas = [name for name in copies if name != db.primary() and db.is_up(name)]
    if not replicas or db.target() != db.primary():
        return False
    db.stage.referee.commits[db.name].note_consent()
    target = max(replicas, key=lambda name: copies[name].position)
    db.store.patch(CLUSTERS, *db.key, {"status": {"targetPrimary": target}}, "status")
    return True


def overrule_quorum(db, row):
    """Only `failoverQuorum` makes CloudNativePG leave a failover to a person."""
    return db.shape.synchronous == "quorum" and promote(db, row)


def clone_diverged_replicas(db, row):
    """A diverged replica reads Ready, but never streams. As `kubectl cnpg destroy` does."""
    diverged = [name for name in db.tally().diverged if name in db.members()]
    for name in diverged:
        db.store.delete(CLAIMS, db.key[0], name)
        if db.pod(name):
            db.delete_pod(name)
    return bool(diverged)


def heal_instance(db, row):
    """What the pod's log would lead to. A VM that holds the last copy can only be mended in place."""
    vm = db.home(row.instance)
    if db.local and vm and vm.bad_image and db.primary() not in db.copies():
        vm.bad_image = False
        db.stage.world.bad_images.discard(vm.node)
        if db.pod(row.instance):
            db.delete_pod(row.instance)
        return True
    if "streaming probe" in row.message and db.cluster["spec"].get("probes"):
        db.change(probes=None)
        return True
    copy = db.copies().get(row.instance)
    if "kubectl cnpg promote" in row.message and copy and copy.of_a_primary and db.target() == db.primary():
        db.stage.referee.commits[db.name].note_consent()
        db.store.patch(CLUSTERS, *db.key, {"status": {"targetPrimary": row.instance}}, "status")
        return True
    return clone_diverged_replicas(db, row)


def allow_rebuilds(db, row):
    allowed = "rebuildReplicas" in db.parameters
    db.set_parameters(rebuildReplicas="true")
    return not allowed


def ignore_instances(db, row):
    db.stage.end("reset_instances", db)
    db.stage.referee.resets.pop(db.name, None)
    db.annotate(names.SURGE_ANNOTATION, None)
    return True


def add_instance(db, row):
    alone = db.instances == 1
    if alone:
        db.scale(2)
    return alone


def allow_evacuation(db, row):
    if db.instances < 3:
        db.scale(3)
    else:
        db.change(postgresql=QUORUM)
        db.shape = replace(db.shape, synchronous="quorum")
    return True


def give_up_cluster(db, row):
    """A restore makes a new Cluster. This one is deleted, and its VMs must go."""
    db.store.delete(CLUSTERS, *db.key)
    return True
