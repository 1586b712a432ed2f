"""Node-local claims of temporary tablespaces. They hold no data, so a move replaces them.

Nothing is remembered between the deletion and the creation: CloudNativePG creates the instance's next pod all
the same, and a Pending pod that names a missing claim is what asks for it.
"""

from collections.abc import Iterator

from cnpg_nstance.cnpg.objects import Claim
from cnpg_nstance.postgres.plan.model.actions import Action, CreateScratchClaim, DeleteClaim, Why
from cnpg_nstance.postgres.plan.model.snapshot import Machine
from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View


def renew(view: View, instance: Instance, machine: Machine | None) -> Iterator[Action]:
    """`machine` is the VM that the instance's next pod can go to now."""
    if instance.running or instance.unfinished_jobs or view.cluster.reconciliation_disabled:
        return
    pgdata = next((claim for claim in instance.claims if claim.meta.name == instance.name), None)
    if pgdata is None:
        # The instance was removed just as its claim was created. CloudNativePG would count it for ever.
        if all(_is_scratch(view, claim.meta.name) and not claim.volume for claim in instance.claims):
            yield from map(DeleteClaim, instance.claims)
        return
    if not pgdata.initialised or any(pgdata.meta.uid in each.notes.discarding for each in view.machines):
        return
    for claim in _out_of_reach(view, instance, machine):
        message = f"Replacing claim {claim.meta.name}: its temporary tablespace is on another VM"
        yield DeleteClaim(claim, why=Why("ReplacingScratch", message))
    present = {claim.meta.name for claim in view.snapshot.claims}
    yield from (CreateScratchClaim(name, pgdata) for name in _named(view, instance) if name not in present)


def is_ready(view: View, instance: Instance, machine: Machine) -> bool:
    """Whether the scheduler would find every such claim, and could use it on that VM."""
    present = {claim.meta.name for claim in instance.claims}
    return present.issuperset(_named(view, instance)) and not _out_of_reach(view, instance, machine)


def _out_of_reach(view: View, instance: Instance, machine: Machine | None) -> list[Claim]:
    # A pod that was created without the plugin cannot come to our VMs.
    unpinned = any(pod.unschedulable and not pod.pinned_to for pod in instance.pending) and not instance.hosts
    found = []
    for claim in instance.claims:
        volume = view.snapshot.volumes.get(claim.volume)
        if volume and volume.hosts and not volume.unpinned and _is_scratch(view, claim.meta.name):
            on_ours = any(each.hosts & volume.hosts for each in view.machines)
            if (unpinned and on_ours) or (machine and not unpinned and not machine.hosts & volume.hosts):
                found.append(claim)
    return found


def _named(view: View, instance: Instance) -> list[str]:
    return [name for pod in instance.pending for name in pod.claims if _is_scratch(view, name)]


def _is_scratch(view: View, claim: str) -> bool:
    return claim.endswith(view.cluster.scratch_suffixes)
