"""Which checks run, and how their findings read."""

from collections.abc import Callable, Iterable

import yaml

from cnpg_nstance.commands.doctor import (
    clouds,
    leftovers,
    machines,
    network,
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

HEALTH: Checks = {
    "access": setup.check_reads,
    "install": setup.check_install,
    "config": setup.check_config,
    "plugin": setup.check_work,
    "CRDs": setup.check_crds,
    "RBAC": setup.check_permissions,
    "failover": setup.check_lease_access,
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
}


def as_data(checks: Checks, facts: Facts) -> tuple[list[dict[str, object]], bool]:
    """The findings, and whether nothing failed."""
    found = [(topic, finding) for topic, check in checks.items() for finding in check(facts)]
    data = [{"topic": topic, **vars(each), "level": each.level.name.lower()} for topic, each in found]
    return data, all(each.level is not Level.FAILURE for _, each in found)


def report(checks: Checks, facts: Facts) -> tuple[str, bool]:
    """The text, and whether nothing failed."""
    lines, levels = [], []
    for topic, check in checks.items():
        for finding in check(facts):
            levels.append(finding.level)
            lines.append(f"{finding.level:<5} {topic:<11} {printable(finding.message)}")
            if finding.fix:
                lines.append(f"{'':<17} Fix: {printable(finding.fix)}")
            if finding.manifest:
                # Not indented, so that it can be pasted into a shell as it is.
                body = yaml.safe_dump(finding.manifest, sort_keys=False)
                lines.append(f"\nkubectl apply -f - <<'EOF'\n{body}EOF\n")
    failures = levels.count(Level.FAILURE)
    lines.append(f"\nFailures: {failures}. Warnings: {levels.count(Level.WARNING)}. Nothing was changed.")
    return "\n".join(lines), not failures
