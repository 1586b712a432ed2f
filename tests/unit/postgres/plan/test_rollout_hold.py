"""Which restarts a closed window holds, and which it must not stand in the way of."""

import pytest
from msgspec.structs import replace

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.cnpg.objects import Pod
from cnpg_nstance.cnpg.pod_spec import read_built
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.postgres.plan.model.snapshot import Machine, Snapshot
from cnpg_nstance.postgres.plan.pods.rollout_hold import hold_restart
from cnpg_nstance.postgres.record import Record, Settings, Spec
from tests.harness.snapshots import CONFIG

MIDNIGHT = 1_800_057_600
MAIN = {"name": "postgres", "image": "postgresql:18.1"}
RUNNING = {"containers": [MAIN], "initContainers": [{"name": "bootstrap-controller", "image": "operator:1"}]}
UPGRADED = RUNNING | {"initContainers": [{"name": "bootstrap-controller", "image": "operator:2"}]}
WAL = {"name": "pg-wal", "persistentVolumeClaim": {"claimName": "db-1-wal"}}


def seconds_held(fresh, in_place=False, ready=True, deleting=False, **changes):
    parameters = {"template": "postgres", "maintenanceWindow": "daily 00:10-01:00"}
    cluster = replace(Cluster(Meta("db", "shop"), parameters=parameters, image=MAIN["image"]), **changes)
    pod = Pod(
        Meta("db-1", "shop", deleting=deleting),
        "db",
        "db-1",
        node="n",
        ready=ready,
        image=MAIN["image"],
        built=read_built(RUNNING),
    )
    settings = Settings("postgres")
    machine = Machine(Record(Meta("db-vm1", "shop"), "db", Spec("a", "id", settings=settings)), node_name="n")
    snapshot = Snapshot(MIDNIGHT, CONFIG, "", "shop", "db", cluster, (machine,), (pod,))
    held = hold_restart(snapshot, "db-1", read_built(fresh), in_place=in_place)
    return held and held.seconds


def test_an_upgrade_of_the_operator_waits_until_the_window_has_opened():
    assert 600 < seconds_held(UPGRADED) < 660


def test_a_pod_that_was_stopped_during_the_pass_is_still_held_and_a_sick_one_is_not():
    assert seconds_held(UPGRADED, ready=False, deleting=True)
    assert seconds_held(UPGRADED, ready=False) is None


@pytest.mark.parametrize(
    ("fresh", "options"),
    [
        (RUNNING, {}),
        (UPGRADED, {"in_place": True}),
        (UPGRADED, {"image": "postgresql:18.2"}),
        (UPGRADED, {"restarted_at": "2027-01-16T00:00:00Z"}),
        (UPGRADED | {"volumes": [WAL]}, {}),
        (UPGRADED | {"containers": [MAIN, {"name": "backup"}]}, {}),
    ],
    ids=["no change", "upgraded in place", "a new image", "asked for", "a new volume", "a new sidecar"],
)
def test_these_are_not_held(fresh, options):
    assert seconds_held(fresh, **options) is None
