"""Records examples for test_upgrade.py: runs a release on the virtual clock, and dumps its world at moments.

It runs in that release's own tree, with its harness. Up to 0792d15, import that from `tests.chaos.script`:

    git archive COMMIT | tar -x -C DIR
    cd DIR && PYTHONPATH=plugin:. python PATH/TO/record.py PATH/TO/RELEASE.json.xz
"""

import asyncio
import itertools
import lzma
import sys
from pathlib import Path

import msgspec

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS, JOBS, NAMESPACES, NODES, POOLERS, POSTGRES_MACHINES
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import annotation, deleting, name_of, phase
from tests.harness.virtual.script import Database, on_virtual_clock, until

BOOT_SECONDS = 20
# Every Stage makes these for itself, and nothing reads Events.
LEFT_OUT = {"namespaces", "customresourcedefinitions", "configmaps", "serviceaccounts", "storageclasses"}
LEFT_OUT |= {"events", "volumeattachments"}


def ask_for(db, **parameters):
    db.change(plugins=[{"name": names.PLUGIN, "parameters": parameters}])


def any_cordon(db):
    return any(node["spec"].get("unschedulable") for node in db.store.all(NODES))


async def at_rest(db):
    ask_for(db.create(3), instanceType="small", revision="7")
    await db.settled()


async def at_rest_local(db):
    await db.start(2, storage="local")


async def new_vm_booting(db):
    (await db.start(2)).resize()
    await asyncio.sleep(BOOT_SECONDS / 2)


async def cordoned(db):
    (await db.start(2)).resize()
    await instant(db, lambda: any_cordon(db))


async def replica_stopped(db):
    (await db.start(2)).resize()
    await instant(db, lambda: not db.pod("db-2"))


async def switching_over(db):
    (await db.start(2)).resize()
    await instant(db, lambda: db.target() == "db-2")


async def only_instance_stopping(db):
    (await db.start(1)).resize()
    await instant(db, lambda: deleting(db.pod("db-1")))


async def replica_under_notice(db):
    await db.start(2)
    await db.stage.give_notice(db.vm("db-2"), 120)
    await asyncio.sleep(5)


async def primary_under_notice(db):
    await db.start(2)
    await db.stage.give_notice(db.vm("db-1"), 120)
    await instant(db, lambda: any_cordon(db) and len(db.store.all(POSTGRES_MACHINES)) == 3)


async def local_replica_discarded(db):
    await db.start(2, storage="local")
    ask_for(db, instanceType="large", rebuildReplicas="true")
    await instant(db, lambda: "db-2" not in db.claims())


async def local_replica_cloning(db):
    await local_replica_discarded(db)
    await until(lambda: db.store.all(JOBS), "the join")
    await asyncio.sleep(5)


async def failed_join(db):
    await db.start(1)
    db.stage.faults.switch(Fault.NEVER_JOIN, "large", on=True)
    db.resize()
    await instant(db, lambda: "Failed" in map(phase, db.store.all(POSTGRES_MACHINES)))


def is_annotated(db, name):
    return annotation(db.store.need(CLUSTERS, *db.key), name)


async def only_instance_fenced(db):
    (await db.start(1)).resize()
    await instant(db, lambda: is_annotated(db, names.FENCE_ANNOTATION))


async def primary_fenced_and_gone(db):
    await db.start(2)
    await db.stage.give_notice(db.vm("db-2"), 120)
    db.stage.faults.switch(Fault.HOLD_BOOT, "*", on=True)
    await db.stage.give_notice(db.vm("db-1"), 60)
    await instant(db, lambda: not db.pod("db-1"))


async def pooler_paused(db):
    await db.start(2)
    spec = {"cluster": {"name": "db"}, "pgbouncer": {"poolMode": "transaction"}}
    db.store.create(POOLERS, {"metadata": {"namespace": db.key[0], "name": "main"}, "spec": spec})
    ask_for(db, instanceType="large", pausePoolers="true")
    await instant(db, lambda: db.store.all(POOLERS)[0]["spec"]["pgbouncer"].get("paused"))


async def surge_noted(db, instances=1, **spec):
    await db.start(instances, **spec)
    ask_for(db, instanceType="large", moveStrategy="surge")
    await instant(db, lambda: is_annotated(db, names.SURGE_ANNOTATION))


async def surge_cloning(db):
    await surge_noted(db, storage="local")
    await until(lambda: db.store.all(JOBS), "the join")
    await asyncio.sleep(5)


async def surge_switching_over(db):
    await surge_noted(db)
    await instant(db, lambda: db.target() == "db-2")


async def surge_discarded(db):
    await surge_noted(db)
    await instant(db, lambda: "db-1" not in db.claims())


async def synchronous_surge_steering(db):
    """The release cordons the moved replica's Node, so that the extra one takes over."""
    await surge_noted(db, 2, postgresql={"synchronous": {"method": "any", "number": 1}})
    await until(lambda: (vm := db.vm("db-2")) and vm.instance_type == "large", "the replica's move")
    await instant(db, lambda: db.store.need(NODES, "", db.node("db-2"))["spec"].get("unschedulable"))


async def evacuating(db):
    await db.start(3)
    db.annotate(names.EVACUATE_ANNOTATION, db.vm("db-2").shard)
    await instant(db, lambda: any_cordon(db))


MOMENTS = (
    at_rest,
    at_rest_local,
    new_vm_booting,
    cordoned,
    replica_stopped,
    switching_over,
    only_instance_stopping,
    replica_under_notice,
    primary_under_notice,
    local_replica_discarded,
    local_replica_cloning,
    failed_join,
    only_instance_fenced,
    primary_fenced_and_gone,
    pooler_paused,
    surge_noted,
    surge_cloning,
    surge_switching_over,
    surge_discarded,
    synchronous_surge_steering,
    evacuating,
)


async def instant(db, condition):
    """Returns before anyone has reacted to the write that made the condition true."""
    came = asyncio.Event()
    db.store.listeners.append(lambda *change: came.is_set() or (condition() and came.set()))
    async with asyncio.timeout(1800):
        await came.wait()


def dump(stage):
    store = stage.store
    return {
        "seconds": asyncio.get_running_loop().time(),
        "installation": store.need(NAMESPACES, "", "kube-system")["metadata"]["uid"],
        "version": store.version,
        "objects": {
            " ".join(kind): [obj for obj in objects.values() if not name_of(obj).startswith("worker-")]
            for kind, objects in store.objects.items()
            if objects and kind[1] not in LEFT_OUT
        },
        "vms": stage.cloud.ledger(),
        "shards": {
            name: {
                "groups": {key: group for (_, key), group in core.store.groups().items()},
                "instances": core.store.instances(),
            }
            for name, core in stage.cores.items()
        },
    }


def record(moment, mode):
    found = []

    @on_virtual_clock(mode=mode, boot_seconds=BOOT_SECONDS)
    async def play(stage):
        stage.store._serial = itertools.count(90_000)  # so that no later run gives out the same UIDs
        await moment(Database(stage))
        found.append(msgspec.to_builtins(dump(stage)))

    play()
    return found[0]


if __name__ == "__main__":
    modes = ("instances", "groups")
    examples = {mode: {moment.__name__: record(moment, mode) for moment in MOMENTS} for mode in modes}
    Path(sys.argv[1]).write_bytes(lzma.compress(msgspec.json.encode(examples)))
