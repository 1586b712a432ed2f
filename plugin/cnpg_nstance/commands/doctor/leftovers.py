"""Fences, Pooler pauses and parked claims of ours. Each keeps something down until the plugin undoes it."""

import json
from collections.abc import Iterator

from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.cnpg.objects import read_claim
from cnpg_nstance.cnpg.poolers import pause_patch, read_pooler
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, failure, ok, warning
from cnpg_nstance.config.model import Timeouts
from cnpg_nstance.kube.lease import looks_held

# How long a fence may stand in an ordinary move, and how late a pause may end.
FENCE_SECONDS = 300
SLACK_SECONDS = 30


def check_leftovers(facts: Facts) -> Iterator[Finding]:
    # Where the Lease cannot be read, only the time tells.
    yield from _check(facts, is_tended=facts.own_lease is None or looks_held(facts.own_lease, facts.now))


def check_before_uninstall(facts: Facts) -> Iterator[Finding]:
    yield from _check(facts, is_tended=False)


def _check(facts: Facts, *, is_tended: bool) -> Iterator[Finding]:
    found = [*_fences(facts), *_pauses(facts), *_parked(facts)]
    for message, fix, is_overdue in found:
        if is_tended and not is_overdue:
            yield warning(message, "Nothing, during a move or a repair: run doctor again in a minute.")
        else:
            yield failure(message, fix)
    if not found and facts.clusters is not None and facts.poolers is not None:
        yield ok("No fence or Pooler pause of the plugin's is in place.")


def _fences(facts: Facts) -> Iterator[tuple[str, str, bool]]:
    for cluster in map(read_cluster, facts.clusters or ()):
        name, namespace = cluster.meta.name, cluster.meta.namespace
        for instance, fence in cluster.fences.own.items():
            if cluster.fences.cover(instance):
                yield (
                    f"The plugin has fenced {namespace}/{instance}, which keeps it down.",
                    f"A running plugin lifts that as soon as it is safe: see `cnpg-nstance status {name} -n "
                    f"{namespace}`. Lifting it by hand can promote a replica that lacks commits: "
                    f"kubectl cnpg fencing off {name} {instance} -n {namespace}",
                    facts.now - fence.since > FENCE_SECONDS,
                )


def _pauses(facts: Facts) -> Iterator[tuple[str, str, bool]]:
    limit = (facts.config.timeouts if facts.config else Timeouts()).pooler_pause + SLACK_SECONDS
    for pooler in filter(None, map(read_pooler, facts.poolers or ())):
        if pooler.paused and pooler.our_pause is not None:
            name, namespace = pooler.meta.name, pooler.meta.namespace
            yield (
                f"The plugin has paused Pooler {namespace}/{name}, so its clients wait.",
                f"Start the plugin, which resumes it. Or: kubectl patch poolers.postgresql.cnpg.io {name} "
                f"-n {namespace} --type=merge -p '{json.dumps(pause_patch(None))}'",
                facts.now - pooler.our_pause > limit,
            )


def _parked(facts: Facts) -> Iterator[tuple[str, str, bool]]:
    for claim in (each for each in map(read_claim, facts.claims or ()) if each.parked):
        name, namespace = claim.meta.name, claim.meta.namespace
        yield (
            f"The plugin has parked claim {namespace}/{name}, so CloudNativePG starts no pod for it.",
            "Start the plugin, which undoes that. Or: "
            f"kubectl annotate pvc {name} -n {namespace} cnpg.io/pvcStatus=ready --overwrite",
            False,
        )
