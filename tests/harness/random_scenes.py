"""Clusters in random states, for the planner's properties."""

from cnpg_nstance.cnpg.cluster import Stanza
from cnpg_nstance.cnpg.fences import Fences
from cnpg_nstance.cnpg.poolers import Pooler
from cnpg_nstance.cnpg.surge_record import Progress, Surge
from cnpg_nstance.nstance.sighting import Seen, Sighting
from cnpg_nstance.postgres.record import Notes, Settings
from tests.harness.snapshots import NOW, ZONES, Scene, meta, notice

# NOW is a Friday, 08:00 UTC.
CLOSED, OPEN = "Mon 02:00-03:00", "Fri 07:00-09:00"


def ask_for(scene, **parameters):
    return scene.with_cluster(parameters={**scene.cluster.parameters, **parameters})


def add_spare(scene, zone, ready):
    """The VM that a surge or an evacuation has created for a new replica."""
    scene.add_vm(20, "", zone, scene.cluster.parameters.get("instanceType", "small"))
    return scene.with_("records", 20, notes=Notes(planned=True, untried=True)).with_("nodes", 20, ready=ready)


def features(scene, rng, count):
    """Each puts the scene somewhere into a surge, an evacuation, a window or a pause of its Poolers."""

    def surge():
        ask_for(scene, moveStrategy="surge", instanceType="large")
        progress = rng.choice([None, *Progress, Progress.RAISED, Progress.RAISED])
        if progress in (None, Progress.RAISING) or count == 1:
            add_spare(scene, "a", rng.random() < 0.8)
            own = count
            scene.with_cluster(instances=count + (progress is not None and rng.random() < 0.5))
        else:  # the last instance is the extra one
            own = count - 1
            large = {"settings": Settings("postgres", "large"), "requested": Settings(instance_type="large")}
            scene.with_spec(count, **large).with_cluster(instances=own + (progress is not Progress.RESET))
            if rng.random() < 0.6:
                scene.with_cluster(current_primary=f"db-{count}", target_primary=f"db-{count}").cordoned(1)
                rng.choice([lambda: None, lambda: scene.pending(1), lambda: scene.without("claims", 1)])()
        staying = tuple(f"db-{n}" for n in range(2, own + 1))
        scene.with_cluster(surge=progress and Surge(own, "db-1", staying, progress))
        scene.with_cluster(synchronous_replicas=rng.choice([0, own - 1]))

    def evacuation():
        n = rng.randint(1, min(count, 3))
        scene.with_cluster(evacuating=(rng.choice([ZONES[n - 1], ZONES[n - 1], "c"]),))
        if rng.random() < 0.6:
            add_spare(scene, ZONES[n % 3], True)
            if rng.random() < 0.6:
                rng.choice([lambda n: None, scene.pending])(n)
                scene.cordoned(n)

    def window():
        ask_for(scene, maintenanceWindow=rng.choice([CLOSED, CLOSED, OPEN]), instanceType="large")
        if rng.random() < 0.6:
            n = rng.randint(1, count)
            scene.add_vm(10 + n, f"db-{n}", ZONES[(n - 1) % 3], "large")

    def poolers():
        since = rng.choice([None, None, NOW - 1, NOW - 30, NOW - 600])
        paused = since is not None or rng.random() < 0.2
        scene.with_facts(poolers=(Pooler(meta("pool"), "db", paused, since, rng.random() < 0.9),))
        ask_for(scene, pausePoolers="true").with_spec(1, replace=True).add_vm(11, "db-1", "a")

    return [surge, evacuation, window, poolers]


def random_scene(rng):
    count = rng.randint(1, 4)
    scene = Scene(count, local=rng.random() < 0.4)

    def successor(n):
        scene.add_vm(10 + n, f"db-{n}", ZONES[(n - 1) % 3], "large", labelled=rng.random() < 0.7)

    def emptied(n):
        scene.without("pods", n).with_("nodes", n, labels={})

    def about_to_stop(n):
        ask_for(scene, instanceType="large").cordoned(n)
        successor(n)

    def left_for_its_group_mate(n):
        successor(n)
        for each in (n, 10 + n):
            scene.with_spec(each, mode="groups", group=f"group{n}")
        scene.with_("records", n, deleting=True).with_("nodes", n, labels={})
        if n in scene.pods and not scene.volumes[n].hosts and rng.random() < 0.7:
            scene.with_("pods", n, node=f"node{10 + n}")

    upsets = [
        lambda n: ask_for(scene, instanceType="large", rebuildReplicas=rng.choice(["true", ""])),
        lambda n: scene.with_cluster(target_primary=f"db-{n}"),
        lambda n: scene.with_cluster(current_primary=f"db-{n}", target_primary=f"db-{n}"),
        lambda n: scene.with_cluster(instances=n),
        lambda n: scene.with_cluster(stanza=rng.choice(list(Stanza))),
        lambda n: scene.with_cluster(hibernating=True, hibernated=True),
        lambda n: scene.with_facts(cluster=None),
        lambda n: scene.with_spec(n, notice=notice(rng.choice([5, 120, 900]))),
        lambda n: scene.with_spec(n, replace=True).cordoned(n),
        lambda n: scene.with_spec(n, assume_lost=True),
        lambda n: scene.with_spec(n, gone=True).with_("nodes", n, ready=False),
        lambda n: scene.with_("records", n, deleting=True),
        lambda n: scene.with_("records", n, genuine=False),
        lambda n: scene.with_("nodes", n, ready=False),
        lambda n: scene.with_("nodes", n, attached_volumes=1),
        lambda n: scene.with_("volumes", n, bound=False, retained=rng.random() < 0.5).without("claims", n),
        lambda n: scene.cordoned(n, by_us=rng.random() < 0.5),
        lambda n: scene.seen(
            n, Sighting(rng.choice([Seen.ABSENT, Seen.UNCLEAR]), at=NOW - 60, since=NOW - 99, count=5)
        ),
        lambda n: n in scene.pods and scene.with_("pods", n, ready=False, deleting=rng.random() < 0.5),
        lambda n: n in scene.pods and scene.pending(n),
        lambda n: scene.with_cluster(fences=Fences((f"db-{n}",))),
        lambda n: scene.with_spec(n, notice=notice(20, NOW - 100)).cordoned(n),
        emptied,
        successor,
        about_to_stop,
        left_for_its_group_mate,
    ]
    for n in range(1, count + 1):
        if rng.random() < 0.7:
            scene.seen(n, Sighting(Seen.ALIVE, "running", at=NOW, since=NOW, count=1))
    chosen = rng.sample(features(scene, rng, count), rng.choice([0, 0, 1, 1, 2]))
    for feature in chosen:
        feature()
    for _ in range(rng.randint(0, 3) if chosen else rng.randint(1, 9)):
        rng.choice(upsets)(rng.randint(1, count))
    return scene
