"""Checks of what an install puts into Kubernetes."""

from collections import defaultdict
from collections.abc import Iterator

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL, Stanza, read_cluster
from cnpg_nstance.cnpg.pod_spec import HOLDS_SAFELY, operator_version
from cnpg_nstance.commands.doctor.facts import Facts, Permission
from cnpg_nstance.commands.doctor.findings import Finding, failure, ok, warning
from cnpg_nstance.commands.doctor.install import DEFAULT_NAME
from cnpg_nstance.config.templates import known_templates, misspelling, misspelt_templates
from cnpg_nstance.kube.lease import looks_held
from cnpg_nstance.kube.meta import holds, labels_of
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.postgres.record import read_record
from cnpg_nstance.serve.lease_note import Report, report_on
from cnpg_nstance.text.wording import listed, quoted

_APPLY_CRDS = "Apply this version's CRDs: kubectl apply --server-side -k manifests/crds"
_APPLY_ROLES = "Apply this version's roles from manifests/, bound to that account (docs/install.md)."
_APPLY_LEASE_ACCESS = (
    "Apply this version's install again, with Helm's fastFailover.enabled=true if you use the chart "
    "(docs/install.md)."
)
_DRY_RUN = Permission("create", "", "pods")


def check_reads(facts: Facts) -> Iterator[Finding]:
    for cause in facts.unread:
        yield warning(f"Left unchecked: {cause}", "Run doctor as a user who may read that.")


def check_install(facts: Facts) -> Iterator[Finding]:
    if facts.installs is None:
        return
    if (install := facts.install) is None:
        if facts.operator_namespaces:
            yield failure(
                f"CloudNativePG runs in {', '.join(facts.operator_namespaces)}, "
                "but no Deployment runs the plugin.",
                "Install it there (docs/install.md). Upgrading the operator can drop the sidecar's patch.",
            )
        else:
            yield warning(
                "No Deployment runs the plugin or CloudNativePG.",
                "Nothing, if they run outside Kubernetes, as in the sandbox. Else see docs/install.md.",
            )
        return
    for each in facts.installs:
        look = (
            f"See its Events, and: kubectl -n {each.namespace} logs deployment/{each.name} --all-containers"
        )
        count = f"{each} has {each.ready_replicas} of {each.replicas} replicas ready."
        if not each.ready_replicas:
            yield failure(count + (" No Cluster that uses it fails over." if each.serves_hooks else ""), look)
        else:
            yield warning(count, look) if each.ready_replicas < each.replicas else ok(count)
    if len(serving := [each for each in facts.installs if each.serves_hooks]) > 1:
        yield warning(
            f"The plugin is installed more than once: {', '.join(map(str, serving))}. The first is checked.",
            "Keep one install for each CloudNativePG operator. -n chooses which to check.",
        )
    if not install.serves_hooks:
        return
    if "--leader-elect" not in install.flags:
        if install.replicas > 1:
            yield failure(f"All replicas of {install} act at once.", "Add --leader-elect to its arguments.")
    elif (
        install.ready_replicas
        and facts.own_lease is not None
        and not looks_held(facts.own_lease, facts.now)
        and not _report(facts).problem
    ):
        yield failure(
            f"No replica holds the Lease {names.LEASE}, so no VM is managed.",
            'Look for "no VM is managed" and "cannot claim Lease" in the log of the plugin, '
            "and check this machine's clock.",
        )


def check_config(facts: Facts) -> Iterator[Finding]:
    if facts.config:
        yield ok(f"{facts.config_source} is valid.")
    elif facts.config_problem:
        yield failure(
            facts.config_problem,
            "Correct it (docs/configure.md). The plugin then takes it up by itself.",
        )
    else:
        yield warning(
            f"Found no config in namespace {facts.namespace}, so the shards are left unchecked.",
            "Name it with --config. A sandbox's is config.yaml in its folder.",
        )


def check_work(facts: Facts) -> Iterator[Finding]:
    """What the running plugin says of itself, and whether it runs on the config as that is now."""
    report = _report(facts)
    if report.problem:
        yield failure(
            f"No VM is managed: {report.problem.rstrip('.')}.",
            "Correct that. The plugin then starts to work by itself.",
        )
    is_running = looks_held(facts.own_lease, facts.now)
    if is_running and report.refused:
        yield failure(
            f"The plugin has refused its changed config, and keeps the last good one: {report.refused}",
            "Correct it now. A replica that restarts has no good config, and manages no VM.",
        )
    elif is_running and (report.unread or (report.config and facts.config_digest not in ("", report.config))):
        yield warning(
            "The config has changed since the plugin read it, so the change has no effect yet.",
            "Wait two minutes for the kubelet to deliver it. It never does if the mount has a subPath.",
        )
    if facts.config is None or facts.records is None:
        return
    in_use = {read_record(obj, None).spec.settings.template for obj in facts.records}
    misspelt = misspelt_templates(facts.config, in_use)
    for name, meant in misspelt.items():
        yield failure(f"{misspelling(name, meant)}.", f"Rename templates.{name} to templates.{meant}.")
    for name in sorted(facts.config.templates.keys() - known_templates(facts.config, in_use) - {*misspelt}):
        yield warning(
            f"The config's `templates` has {quoted(name)}, which no VM, default or allow list uses.",
            f"Correct the name, unless it is for later use. The VMs' templates are {listed(sorted(in_use))}.",
        )


def _report(facts: Facts) -> Report:
    return report_on(facts.own_lease) if facts.own_lease else Report()


def check_crds(facts: Facts) -> Iterator[Finding]:
    problems = [found for name in facts.needed_crds if (found := _crd_problem(facts, name))]
    yield from problems
    if not problems and None not in facts.crds.values():
        yield ok(f"All {len(facts.crds)} are installed.")


def _crd_problem(facts: Facts, name: str) -> Finding | None:
    crd, shipped = facts.crds[name], facts.needed_crds[name]
    if crd is None:
        return None
    if not holds(crd, "Established"):
        owner = "CloudNativePG" if name.endswith("cnpg.io") else "Cluster API"
        return failure(f"The CRD {name} is not installed.", _APPLY_CRDS if shipped else f"Install {owner}.")
    if "deletionTimestamp" in crd["metadata"]:
        return failure(
            f"The CRD {name} is being deleted.", "Once it has gone, install it and run doctor again."
        )
    # Kubernetes drops the fields that a CRD does not know, silently.
    if shipped and (missing := sorted(_fields(shipped) - _fields(crd))):
        return failure(f"The CRD {name} is out of date: it lacks {', '.join(missing[:3])}.", _APPLY_CRDS)
    return None


def _fields(crd: Json) -> set[str]:
    def below(schema: Json, path: str) -> Iterator[str]:
        yield path
        for key, inner in schema.get("properties", {}).items():
            yield from below(inner, f"{path}.{key}")

    served = (version for version in crd["spec"]["versions"] if version["served"])
    return {path for each in served for path in below(each["schema"]["openAPIV3Schema"], each["name"])}


def check_permissions(facts: Facts) -> Iterator[Finding]:
    account = f"ServiceAccount {facts.namespace}/{facts.account}"
    verbs = defaultdict(list)
    for each in facts.denied or ():
        verbs[f"{each.resource} {each.name}".strip()].append(each.verb)
    # A sidecar's account is the operator's, which creates pods in earnest.
    is_sidecar = facts.install is not None and not facts.install.over_service
    if (
        facts.missing_policies
        and facts.denied is not None
        and _DRY_RUN not in facts.denied
        and not is_sidecar
    ):
        yield warning(
            f"{account} may create pods. That is not confined to dry runs, since these are missing: "
            f"{listed(facts.missing_policies)}.",
            _APPLY_ROLES,
        )
    if verbs:
        yield failure(
            f"{account} may not: {'; '.join(f'{each} ({_joined(verbs[each])})' for each in verbs)}.",
            f"{_APPLY_ROLES} A Secret that an NSTANCE_* variable renames needs its new name in the Role.",
        )
    elif facts.denied is not None:
        yield ok(f"{account} has every permission that it needs.")


def check_lease_access(facts: Facts) -> Iterator[Finding]:
    if (access := facts.lease_access) is None or facts.install is None:
        return
    account = f"ServiceAccount {facts.namespace}/{facts.account}"
    granted = access.everywhere or any(access.namespaces.values())
    lacking = [name for name, allowed in access.namespaces.items() if not allowed]
    problems = []
    if lacking or not granted:
        where = f" in {listed(lacking)}" if granted else ""
        problems.append(
            warning(
                f"{account} may not patch Leases{where}, so a failover from a dead VM takes 15 s longer.",
                _APPLY_LEASE_ACCESS,
            )
        )
    # A sidecar's account is the operator's, which may update every Lease anyway.
    if granted and facts.install.over_service:
        unconfined = f"{account} may patch Leases. That is not confined to emptying a Cluster's, since"
        if access.missing_policies:
            missing = listed(access.missing_policies)
            problems.append(warning(f"{unconfined} these are missing: {missing}.", _APPLY_LEASE_ACCESS))
        elif facts.account != DEFAULT_NAME:
            problems.append(
                warning(
                    f"{unconfined} the policy that we ship matches only accounts named {DEFAULT_NAME}.",
                    "Give the account that name. Nothing, if you have put its name into the policy.",
                )
            )
    yield from problems or [ok("The plugin may empty a dead primary's Lease.")]


def _joined(verbs: list[str]) -> str:
    return ", ".join(dict.fromkeys(verbs))


def check_clusters(facts: Facts) -> Iterator[Finding]:
    if facts.clusters is None:
        return
    ours = [cluster for cluster in map(read_cluster, facts.clusters) if cluster.stanza is Stanza.ENABLED]
    # CloudNativePG has two such phases: for a plugin that it does not know, and for one that fails.
    stuck = [cluster for cluster in ours if "plugin" in cluster.phase]
    for cluster in stuck:
        yield failure(
            f"Cluster {cluster.meta.namespace}/{cluster.meta.name} cannot fail over: "
            f"{cluster.phase_reason or cluster.phase}",
            "Correct the parameter, or bring back the plugin, that this names.",
        )
    if not stuck:
        yield ok(f"{len(ours)} use the plugin, and none is held up by a plugin.")


def check_restart_holds(facts: Facts) -> Iterator[Finding]:
    """By the version that each pod names, which is what the hooks go by."""
    newest: dict[str, tuple[int, ...]] = {}
    for pod in facts.pods or ():
        name = f"{pod['metadata']['namespace']}/{labels_of(pod).get(CLUSTER_LABEL)}"
        newest[name] = max(newest.get(name, ()), operator_version(pod))
    ours = (each.meta for each in map(read_cluster, facts.clusters or ()) if each.stanza is Stanza.ENABLED)
    titles = (f"{meta.namespace}/{meta.name}" for meta in ours)
    if old := [name for name in titles if () < newest.get(name, ()) < HOLDS_SAFELY]:
        yield warning(
            f"The pods of {listed(old)} are from a CloudNativePG before 1.29.1, where holding a restart "
            "could delay a failover. So a new image or setting restarts them at once, even in a resize.",
            "Upgrade CloudNativePG. Until then, make such a change before or after a resize.",
        )
