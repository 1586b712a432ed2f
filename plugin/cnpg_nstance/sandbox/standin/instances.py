"""Making, removing and restarting instances. Each step that acts or must wait ends the visit."""

import itertools

from cnpg_nstance.sandbox.objects import (
    INSTANCE_LABEL,
    JOB_ROLE_LABEL,
    ROLE_LABEL,
    active,
    annotation,
    condition,
    deleting,
    fenced,
    finished,
    key_of,
    label,
    name_of,
    ready,
)
from cnpg_nstance.sandbox.standin import specs
from cnpg_nstance.sandbox.standin.status import HIBERNATION, requested_image
from cnpg_nstance.sandbox.standin.visit import Phase, Stop, Visit, of_instance, succeeded


async def hibernate(visit: Visit) -> None:
    reason = condition(visit.cluster, HIBERNATION).get("reason")
    if reason == "DeletingPods":
        await visit.delete(
            visit.world.pods, min(visit.pods, key=lambda pod: label(pod, ROLE_LABEL) != "primary")
        )
    if reason not in (None, "WaitingForHealthy"):
        raise Stop(None)


async def upgrade_major_version(visit: Visit) -> None:
    world, wanted = visit.world, requested_image(visit.spec)
    if job := next((each for each in visit.jobs if label(each, JOB_ROLE_LABEL) == "major-upgrade"), None):
        if succeeded(job):
            await visit.delete(world.claims, *(c for c in visit.claims if label(c, ROLE_LABEL) != "primary"))
            await visit.set_status(pgDataImageInfo=wanted, targetPgDataImageInfo=None)
            await visit.delete(world.jobs, job)
        raise Stop
    if wanted["majorVersion"] > visit.status["pgDataImageInfo"]["majorVersion"] and visit.current_primary:
        reason = f"Upgrading to major version {wanted['majorVersion']}"
        await visit.set_phase(Phase.MAJOR_UPGRADE, reason, targetPgDataImageInfo=wanted)
        await visit.delete(world.pods, *visit.pods)
        await visit.delete(world.jobs, *visit.jobs)
        if not visit.pods and not visit.jobs:
            await visit.create(world.jobs, specs.job(visit.cluster, visit.current_primary, "major-upgrade"))
        raise Stop


async def await_jobs_and_pods(visit: Visit) -> None:
    world = visit.world
    if failed := [name_of(job) for job in visit.jobs if condition(job, "Failed").get("status") == "True"]:
        await visit.set_phase(Phase.UNRECOVERABLE, f"These Jobs failed: {', '.join(failed)}")
    if not all(map(succeeded, visit.jobs)):
        raise Stop
    window = visit.spec.get("nodeMaintenanceWindow", {})
    for pod in itertools.filterfalse(deleting, visit.pods):
        stuck = condition(pod, "PodScheduled").get("reason") == "Unschedulable"
        if finished(pod) or (stuck and await visit.outdated(pod)):
            await visit.delete(world.pods, pod)
            raise Stop
        if stuck and window.get("inProgress") and not window.get("reusePVC", True):
            # Even the primary's.
            await visit.delete(world.pods, pod)
            await visit.delete(world.claims, *of_instance(visit.claims, name_of(pod)))
            raise Stop
    if not all(map(active, visit.pods)):
        if visit.status.get("phase") not in (Phase.PRIMARY_RESTART, Phase.IN_PLACE_RESTART):
            await visit.set_phase(Phase.INACTIVE, "Some instances are not yet active")
        raise Stop


async def create_missing_claims(visit: Visit) -> None:
    """Only for running pods. A new pod that lacks one of its claims stays Pending."""
    for pod in visit.pods:
        data, *others = specs.claims(visit.cluster, name_of(pod))
        if visit.world.claims.get(*key_of(data)):
            for claim in others:
                await visit.create(visit.world.claims, claim)


async def create_missing_pod(visit: Visit) -> None:
    world = visit.world
    unprepared, ignored = set(), set()
    for claim in itertools.filterfalse(deleting, visit.claims):
        instance = label(claim, INSTANCE_LABEL)
        if annotation(claim, specs.CLAIM_STATUS) == "ready":
            continue
        if annotation(claim, specs.CLAIM_STATUS) not in ("", "initializing"):
            ignored.add(instance)  # CloudNativePG passes over a claim whose status it does not know
        elif of_instance(visit.jobs + visit.pods, instance):
            await visit.patch(
                world.claims, claim, {"metadata": {"annotations": {specs.CLAIM_STATUS: "ready"}}}
            )
        else:
            unprepared.add(instance)
    names = (name for name in visit.status.get("instanceNames", ()) if name not in ignored)
    podless = [name for name in names if not of_instance(visit.pods, name)]
    if not podless:
        return
    first = visit.current_primary or visit.target_primary or podless[0]
    instance = first if first in podless else podless[0]
    if any(map(deleting, of_instance(visit.claims, instance))):
        raise Stop
    if instance not in unprepared:
        await visit.create(world.pods, await visit.build_pod(instance))
    elif instance == first:
        await _bootstrap(visit, instance)
    # A replica's claim whose Job was removed waits for ever, until somebody deletes the claim.
    raise Stop


async def scale(visit: Visit) -> None:
    names, wanted = visit.status.get("instanceNames", []), visit.spec["instances"]
    free = next(
        name for serial in itertools.count(1) if (name := f"{name_of(visit.cluster)}-{serial}") not in names
    )
    if not names:
        if visit.initialized:
            await visit.set_phase(Phase.UNRECOVERABLE, "The Cluster had instances, and no volume is left")
            raise Stop(None)
        await _create_claims(visit, free)
        await _bootstrap(visit, free)
        raise Stop
    for pod in visit.pods:
        given_up = annotation(pod, "alpha.cnpg.io/unrecoverable") == "true"
        if given_up and name_of(pod) not in (visit.current_primary, visit.target_primary):
            await _remove(visit, name_of(pod))
    if visit.reporting < len(names):
        raise Stop
    if len(names) < wanted and visit.reporting == len(names):
        await visit.set_phase(Phase.NEW_REPLICA, f"Creating replica {free}-join")
        if not of_instance(visit.claims, free):  # its name's last user may still be on the way out
            await visit.create(visit.world.jobs, specs.job(visit.cluster, free, "join"))
            await _create_claims(visit, free)
        raise Stop
    replicas = [
        each.name for each in visit.instances if ready(each.pod) and each.name != visit.current_primary
    ]
    if len(names) > wanted and replicas:
        await _remove(visit, max(replicas, key=specs.serial_of))
    if not visit.count("readyInstances") == len(names) == len(visit.instances) == wanted:
        raise Stop
    if not all(each.report for each in visit.instances):
        raise Stop


async def roll_out(visit: Visit) -> None:
    if visit.status.get("phase") == Phase.IN_PLACE_RESTART:
        raise Stop  # the instance manager ends that phase
    for each in reversed(visit.instances):
        if fenced(visit.cluster, each.name):
            continue
        outdated = await visit.outdated(each.pod)
        if not (outdated or (each.report and each.report.pending_restart)):
            continue
        reason = f"The pod of {each.name} is out of date" if outdated else f"{each.name} has new settings"
        if each.name != visit.current_primary:
            await visit.set_phase(Phase.ROLLOUT, reason)
        elif each.report and each.report.for_decrease:
            raise Stop  # its instance manager restarts it
        elif visit.spec.get("primaryUpdateStrategy") == "supervised":
            await visit.set_phase(Phase.WAITING_FOR_USER, "The primary needs a supervised switchover")
            raise Stop(None)
        elif visit.spec.get("primaryUpdateMethod") != "switchover":
            await visit.set_phase(Phase.PRIMARY_RESTART if outdated else Phase.IN_PLACE_RESTART, reason)
            if not outdated:
                raise Stop
        elif len(visit.instances) > 1:
            if visit.instances[1].streaming:
                await visit.choose_primary(visit.instances[1].name, Phase.ROLLOUT, reason)
            raise Stop
        else:
            await visit.set_phase(Phase.ROLLOUT, reason)
        await visit.delete(visit.world.pods, each.pod)
        raise Stop


async def _bootstrap(visit: Visit, instance: str) -> None:
    if visit.target_primary != instance:
        await visit.choose_primary(instance, Phase.FIRST_PRIMARY, f"Creating primary instance {instance}")
    await visit.create(
        visit.world.jobs, specs.job(visit.cluster, instance, specs.bootstrap_role(visit.cluster))
    )


async def _create_claims(visit: Visit, instance: str) -> None:
    for claim in specs.claims(visit.cluster, instance):
        # CloudNativePG adds the role a moment later. Here that write would race the scheduler's, which
        # then backs off for two seconds.
        if visit.current_primary not in ("", instance):
            claim["metadata"]["labels"] |= specs.role_labels("replica")
        await visit.create(visit.world.claims, claim)


async def _remove(visit: Visit, instance: str) -> None:
    world = visit.world
    for cache, objects in ((world.claims, visit.claims), (world.pods, visit.pods), (world.jobs, visit.jobs)):
        await visit.delete(cache, *of_instance(objects, instance))
    raise Stop
