"""What the stories of overlapping trouble share. They run on the virtual clock, with real-sized delays."""

import asyncio
from dataclasses import replace

from cnpg_nstance import names
from cnpg_nstance.commands.status import overview
from cnpg_nstance.kube.resources import CLUSTERS, EVENTS, NODES, PODS
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.objects import is_instance, name_of, node_of
from tests.harness.virtual import script
from tests.harness.virtual.store import kind_of

NOTICE_SECONDS = 120
BOOT_SECONDS = 20


def story(**options):
    return script.on_virtual_clock(**{"boot_seconds": BOOT_SECONDS, **options})


def set_config(stage, **settings):
    """Before the story's first wait, when the plugin starts."""
    stage.config = replace(stage.config, **settings)


def set_limits(stage, **limits):
    set_config(stage, limits=replace(stage.config.limits, **limits))


def break_image(stage, instance_type):
    """PostgreSQL does not start on VMs of that type. Returns the instances that were ever sent to one."""
    hit = set()

    def placed(kind, old, new):
        if (
            kind == kind_of(PODS)
            and new
            and is_instance(new)
            and node_of(new) != (node_of(old) if old else "")
        ):
            scope, vm = f"{new['metadata']['namespace']}/{name_of(new)}", stage.cloud.behind(node_of(new))
            bad = bool(vm) and vm.instance_type == instance_type
            hit.update([name_of(new)] * bad)
            asyncio.get_running_loop().call_soon(stage.faults.switch, Fault.POSTGRES_DOWN, scope, bad)

    stage.store.listeners.append(placed)
    return hit


def bought(stage):
    return [vm for vm in stage.cloud.ledger() if vm.on_demand]


class Database(script.Database):
    def set_parameters(self, enabled=True, **parameters):
        self.change(plugins=[{"name": names.PLUGIN, "enabled": enabled, "parameters": parameters}])

    async def give_notice(self, instance, seconds=NOTICE_SECONDS):
        await self.stage.give_notice(vm := self.vm(instance), seconds)
        return vm

    async def hibernate(self):
        self.annotate("cnpg.io/hibernation", "on")
        await script.until(lambda: not self.pods(), "hibernation")
        await asyncio.sleep(60)

    def wake(self):
        self.annotate("cnpg.io/hibernation", "off")

    def types(self):
        return [self.vm(name).instance_type for name in sorted(self.pods()) if self.vm(name)]

    def vms(self):
        return [vm for name in sorted(self.pods()) if (vm := self.vm(name))]

    def zones(self):
        return sorted(vm.shard for vm in self.vms())

    async def leaves(self, old):
        """Until it is at rest, and none of those VMs is left."""
        await script.until(lambda: all(vm.ended_by for vm in old), "the old VMs to go")
        await self.settled()

    def fences(self):
        return (
            self.store.need(CLUSTERS, *self.key)["metadata"]
            .get("annotations", {})
            .get("cnpg.io/fencedInstances")
        )

    def events(self, reason):
        return [
            each["message"]
            for each in self.store.all(EVENTS)
            if (each["reason"], each["involvedObject"]["name"]) == (reason, self.key[1])
        ]

    def label_node(self, node, **labels):
        self.store.patch(NODES, "", node, {"metadata": {"labels": labels}})

    async def rows(self):
        """As `status` shows them."""
        return [row for row in await overview(self.stage.api, self.key[0]) if row.cluster == self.key[1]]

    async def reasons(self):
        """Each with one of its messages."""
        return {row.reason: row.message for row in await self.rows() if row.reason}

    async def shows(self, reason):
        """Waits for it, and returns its message."""
        for _ in range(script.PATIENCE_SECONDS):
            if reason in (found := await self.reasons()):
                return found[reason]
            await asyncio.sleep(1)
        raise AssertionError(f"status never showed {reason}, and ends with {found}")

    def assert_unharmed(self):
        tally = self.tally()
        assert (tally.lost, tally.diverged, self.fences()) == (0, (), None)
        assert self.stage.referee.wrongly_deleted == set()
        assert self.stage.wrong_holds == []
