"""The steps before the Pre hook: the image, leftovers of an earlier Cluster, budgets and the status."""

import re
from collections import defaultdict

from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.objects import (
    INSTANCE_LABEL,
    ROLE_LABEL,
    active,
    annotation,
    condition,
    deleting,
    key_of,
    label,
    name_of,
    owner,
    phase,
    ready,
    synchronous,
)
from cnpg_nstance.sandbox.standin import specs
from cnpg_nstance.sandbox.standin.visit import Phase, Stop, Visit, of_instance, succeeded

HIBERNATION = "cnpg.io/hibernation"
_DEFAULT_MAJOR = 18


def requested_image(spec: Json) -> Json:
    major = spec.get("imageCatalogRef", {}).get("major", _DEFAULT_MAJOR)
    image = spec.get("imageName") or f"ghcr.io/cloudnative-pg/postgresql:{major}"
    tag = re.search(r":(\d+)[^/]*$", image.partition("@")[0])
    return {"image": image, "majorVersion": int(tag[1]) if tag else major}


async def record_image(visit: Visit) -> None:
    wanted = requested_image(visit.spec)
    on_disk = visit.status.get("pgDataImageInfo", wanted)
    if wanted["majorVersion"] < on_disk["majorVersion"]:
        raise Stop(None)
    same_major = wanted["majorVersion"] == on_disk["majorVersion"]
    await visit.set_status(image=wanted["image"], pgDataImageInfo=wanted if same_major else on_disk)


async def adopt_orphans(visit: Visit) -> None:
    world, key = visit.world, key_of(visit.cluster)
    owners = (owner(each, "Cluster") or {} for each in visit.pods + visit.jobs + visit.claims)
    if any(each["uid"] != visit.cluster["metadata"]["uid"] for each in owners):
        raise Stop  # garbage collection has yet to remove an earlier Cluster of this name
    if visit.initialized:
        return
    claims = [each for each in world.claims.by("cluster", key) if annotation(each, specs.SERIAL)]
    orphans = [each for each in claims if not each["metadata"].get("ownerReferences") and not deleting(each)]
    if not orphans:
        return
    pods = world.pods.by("cluster", key)
    if any(pod["spec"].get("initContainers") and phase(pod) in ("", "Pending") for pod in pods):
        raise Stop  # a restore fills the volumes through these pods
    for pod in pods:
        if not pod["metadata"].get("ownerReferences"):
            await visit.delete(world.pods, pod)
    primary = max(
        claims, key=lambda each: (label(each, ROLE_LABEL) == "primary", int(annotation(each, specs.SERIAL)))
    )
    await visit.set_status(targetPrimary=label(primary, INSTANCE_LABEL))
    adopted = {
        "ownerReferences": specs.owner_references(visit.cluster),
        "annotations": {specs.CLAIM_STATUS: "ready"},
    }
    for claim in orphans:
        await visit.patch(world.claims, claim, {"metadata": adopted})
    raise Stop


async def keep_budgets(visit: Visit) -> None:
    budgets, minimums = visit.world.budgets, specs.minimum_available(visit.cluster)
    for role in ("primary", "replica"):
        found = budgets.get(visit.cluster["metadata"]["namespace"], specs.budget_name(visit.cluster, role))
        if role not in minimums:
            await visit.delete(budgets, *([found] if found else []))
        elif not found:
            await visit.create(budgets, specs.budget(visit.cluster, role, minimums[role]))
        elif found["spec"].get("minAvailable") != minimums[role]:
            await visit.patch(budgets, found, {"spec": {"minAvailable": minimums[role]}})


async def keep_quorum(visit: Visit) -> None:
    """The primary fills it in."""
    quorums = visit.world.quorums
    if synchronous(visit.cluster).get("failoverQuorum"):
        await visit.create(quorums, specs.failover_quorum(visit.cluster))
    elif found := quorums.get(*key_of(visit.cluster)):
        await visit.delete(quorums, found)


async def refresh(visit: Visit) -> None:
    claims = [each for each in visit.claims if not deleting(each) and phase(each) != "Lost"]
    names = sorted({label(each, INSTANCE_LABEL) for each in claims})
    running = [name_of(pod) for pod in visit.pods if active(pod)]
    ready_count = sum(active(pod) and ready(pod) for pod in visit.pods)

    health = defaultdict(list)
    for pod in visit.pods:
        if not deleting(pod):
            health["healthy" if ready(pod) else "replicating" if active(pod) else "failed"].append(
                name_of(pod)
            )
    uses: Json = {f"{use}PVC": [] for use in ("unusable", "healthy", "initializing", "dangling")}
    for claim in claims:
        uses[f"{_use(visit, claims, label(claim, INSTANCE_LABEL))}PVC"].append(name_of(claim))

    target = visit.target_primary
    if visit.current_primary and not (ready_count and target in running):
        target = visit.current_primary
    started = bool(names) or visit.initialized
    await visit.set_status(
        instances=len(names),
        instanceNames=names,
        readyInstances=ready_count,
        instancesStatus=dict(health),
        pvcCount=len(visit.claims),
        jobCount=len(visit.jobs),
        targetPrimary=target,
        conditions=visit.conditions(
            {
                "Initialized": (started, "BootstrapCompleted" if started else "BootstrapPending"),
                HIBERNATION: _hibernation(visit),
            }
        ),
        **uses,
    )


def _use(visit: Visit, claims: list[Json], instance: str) -> str:
    if len(of_instance(claims, instance)) < len(specs.claims(visit.cluster, instance)):
        return "unusable"
    if of_instance(visit.pods, instance):
        return "healthy"
    return "dangling" if all(map(succeeded, of_instance(visit.jobs, instance))) else "initializing"


def _hibernation(visit: Visit) -> tuple[bool, str] | None:
    if annotation(visit.cluster, HIBERNATION) != "on":
        return None
    begun = condition(visit.cluster, HIBERNATION).get("reason") not in (None, "WaitingForHealthy")
    if not begun and visit.status.get("phase") != Phase.HEALTHY:
        return False, "WaitingForHealthy"
    if not visit.pods:
        return True, "Hibernated"
    return False, "WaitingPodsDeletion" if any(map(deleting, visit.pods)) else "DeletingPods"
