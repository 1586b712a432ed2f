"""What happens to the plugin, and where the world must come to rest afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS, PODS
from cnpg_nstance.sandbox.objects import node_of, primaries
from tests.harness.clients import Clients
from tests.harness.virtual.referee import NSTANCE_MACHINES
from tests.harness.virtual.stage import NAMESPACE, STATIC_GROUP

NAME = "db"
# They connect to each Cluster just before a scenario's last step.
WRITERS = Clients(held=10, fresh=2)


@dataclass(frozen=True)
class Scenario:
    name: str
    # The world settles after each. Only the last one meets faults.
    steps: tuple[Callable, ...]
    # What the undisturbed run must end with: live VMs by type, Ready instances, VMs bought, promotions.
    types: str
    ready: int
    bought: int = 0
    promotions: int = 0
    planned: bool = True
    # Commits that asynchronous replication has yet to send when a primary's VM dies without notice.
    may_lose: int = 0
    stage: dict = field(default_factory=dict)


def create(instances=3, storage="zonal", plugin=True, **parameters):
    async def step(stage):
        spec = {"instances": instances, "storage": {"size": "1Gi", "storageClass": storage}}
        spec |= _stanza(parameters) if plugin else {}
        stage.store.create(CLUSTERS, {"metadata": {"namespace": NAMESPACE, "name": NAME}, "spec": spec})

    return step


def edit(**changes):
    async def step(stage):
        stage.store.patch(CLUSTERS, NAMESPACE, NAME, changes)

    return step


def set_parameters(**parameters):
    return edit(spec=_stanza(parameters))


def hibernation(state):
    return edit(metadata={"annotations": {"cnpg.io/hibernation": state}})


async def delete(stage):
    stage.store.delete(CLUSTERS, NAMESPACE, NAME)


async def drain_primary(stage):
    await stage.give_notice(_primary_vm(stage), 300)


async def evacuate_primary(stage):
    await edit(metadata={"annotations": {names.EVACUATE_ANNOTATION: _primary_vm(stage).shard}})(stage)


async def lose_primary(stage):
    stage.cloud.kill(_primary_vm(stage))


async def nothing(stage):
    pass


async def create_machine(stage):
    metadata = {"namespace": NAMESPACE, "name": "machine"}
    stage.store.create(NSTANCE_MACHINES, {"metadata": metadata, "spec": {"group": STATIC_GROUP}})


async def delete_machine(stage):
    stage.store.delete(NSTANCE_MACHINES, NAMESPACE, "machine")


def _stanza(parameters):
    return {"plugins": [{"name": names.PLUGIN, "parameters": parameters}]}


def _primary_vm(stage):
    primary = primaries(stage.store.need(CLUSTERS, NAMESPACE, NAME))[0]
    return stage.cloud.behind(node_of(stage.store.need(PODS, NAMESPACE, primary)))


_TWO, _THREE = "small small", "small small small"
_GROUPS, _CLUSTER_API = {"mode": "groups"}, {"cluster_api": True}
_RESIZE = set_parameters(instanceType="large")
_SURGE = {"moveStrategy": "surge"}
_SURGED = set_parameters(instanceType="large", **_SURGE)

SCENARIOS = {
    each.name: each
    for each in (
        Scenario("create", (nothing, create()), _THREE, 3, bought=3),
        Scenario("scale-up", (create(2), edit(spec={"instances": 3})), _THREE, 3, bought=1),
        Scenario("scale-down", (create(), edit(spec={"instances": 2})), _TWO, 2),
        Scenario("resize", (create(), _RESIZE), "large large large", 3, bought=3, promotions=1),
        Scenario("surge", (create(1, **_SURGE), _SURGED), "large", 1, bought=1, promotions=1),
        Scenario("evacuate", (create(), evacuate_primary), _THREE, 3, bought=1, promotions=1),
        Scenario("drain", (create(), drain_primary), _THREE, 3, bought=1, promotions=1, planned=False),
        Scenario(
            "loss", (create(), lose_primary), _THREE, 3, bought=1, promotions=1, planned=False, may_lose=2
        ),
        Scenario(
            "power-off",
            (create(), lose_primary),
            _THREE,
            3,
            bought=1,
            promotions=1,
            planned=False,
            may_lose=2,
            stage={"probes": True},
        ),
        Scenario("hibernate", (create(2), hibernation("on")), "", 0),
        Scenario("wake", (create(2), hibernation("on"), hibernation("off")), _TWO, 2, bought=2),
        Scenario("delete", (create(2), delete), "", 0),
        Scenario(
            "local-rebuild",
            (create(storage="local"), drain_primary),
            _THREE,
            3,
            bought=1,
            promotions=1,
            planned=False,
        ),
        Scenario(
            "groups-drain",
            (create(), drain_primary),
            _THREE,
            3,
            bought=1,
            promotions=1,
            planned=False,
            stage=_GROUPS,
        ),
        Scenario("machine-create", (nothing, create_machine), "small", 1, bought=1, stage=_CLUSTER_API),
        Scenario("machine-delete", (create_machine, delete_machine), "", 0, stage=_CLUSTER_API),
    )
}
