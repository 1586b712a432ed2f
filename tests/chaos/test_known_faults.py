"""Where the plugin still fails its promises, beside the nearest cases in which it keeps them.

Each test asserts the right result. Remove its mark once the plugin gives it.
"""

import pytest

from tests.chaos.scenarios import WRITERS
from tests.chaos.script import Database, known_fault, on_virtual_clock, until, within

BOOT_SECONDS = 20
DELETED_NODE = known_fault(
    "the Node is deleted before it is tainted, so its volume waits for a forced detach"
)


@pytest.mark.parametrize(
    "cloud", [None, pytest.param("aws", marks=DELETED_NODE), pytest.param("gcp", marks=DELETED_NODE)]
)
@on_virtual_clock(boot_seconds=BOOT_SECONDS)
async def test_an_instance_returns_soon_after_its_vm_is_lost(stage, cloud):
    db = await Database(stage).start(1, WRITERS)
    stage.cloud.kill(db.vm("db-1"))
    await db.settled()
    assert db.tally().fresh_gap < 150


@known_fault("the plugin knows a Node only by its providerID")
@on_virtual_clock(cloud="proxmox")
async def test_an_instance_gets_its_vm_on_proxmox(stage):
    db = Database(stage).create(1)
    await until(lambda: any(vm.node for vm in stage.cloud.live()), "a Node")
    assert await within(300, db.is_healthy) is not None
