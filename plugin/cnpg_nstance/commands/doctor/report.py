"""Which checks run, and how their findings read."""

from collections.abc import Callable, Iterable

import yaml

from cnpg_nstance.commands.doctor import (
    clouds,
    leftovers,
    machines,
    network,
    policy,
    poolers,
    service,
    setup,
    shards,
    uninstall,
)
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, Level
from cnpg_nstance.text.wording import printable

Checks = dict[str, Callable[[Facts], Iterable[Finding]]]
# Each finding with its topic.
Found = list[tuple[str, Finding]]

HEALTH: Checks = {
    "access": setup.check_reads,
    "install": setup.check_install,
    "config": setup.check_config,
    "plugin": setup.check_work,
    "CRDs": setup.check_crds,
    "RBAC": setup.check_permissions,
    "failover": setup.check_lease_access,
    "policy": policy.check_installed,
    "Service": service.check_service,
    "shards": shards.check_shards,
    "streams": shards.check_stock_operator,
    "DaemonSets": machines.check_daemon_sets,
    "Clusters": setup.check_clusters,
    "restarts": setup.check_restart_holds,
    "instances": network.check_instances,
    "Poolers": poolers.check_owners,
    "fences": leftovers.check_leftovers,
    "Nodes": machines.check_machines,
    "cloud": clouds.check_cloud,
    "storage": clouds.check_storage,
}
UNINSTALL: Checks = {
    "access": uninstall.check_reads,
    "config": setup.check_config,
    "Clusters": uninstall.check_clusters,
    "fences": leftovers.check_before_uninstall,
    "records": uninstall.check_records,
    "Nodes": machines.check_nodes,
    "shards": uninstall.check_groups,
    "Service": uninstall.check_service,
    "policy": policy.check_left_behind,
}


def run(checks: Checks, facts: Facts) -> Found:
    return [(topic, finding) for topic, check in checks.items() for finding in check(facts)]


def count(found: Found, level: Level) -> int:
    return sum(finding.level is level for _, finding in found)


def as_data(found: Found) -> list[dict[str, object]]:
    return [{"topic": topic, **vars(each), "level": each.level.name.lower()} for topic, each in found]


def as_text(found: Found) -> str:
    lines = []
    for topic, finding in found:
        lines.append(f"{finding.level:<5} {topic:<11} {printable(finding.message)}")
        if finding.fix:
            lines.append(f"{'':<17} Fix: {printable(finding.fix)}")
        if finding.manifest:
            # Not indented, so that it can be pasted into a shell as it is.
            body = yaml.safe_dump(finding.manifest, sort_keys=False)
            lines.append(f"\nkubectl apply -f - <<'EOF'\n{body}EOF\n")
    failures, warnings = count(found, Level.FAILURE), count(found, Level.WARNING)
    return "\n".join((*lines, f"\nFailures: {failures}. Warnings: {warnings}. Nothing was changed."))
