"""Gathers the facts from Kubernetes. A read that is refused is noted, and the others go on."""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import yaml

import cnpg_nstance
from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import Stanza, read_cluster
from cnpg_nstance.cnpg.objects import OF_AN_INSTANCE
from cnpg_nstance.commands.doctor import poolers, service
from cnpg_nstance.commands.doctor.facts import Facts, LeaseAccess, Permission
from cnpg_nstance.commands.doctor.install import (
    DEFAULT_NAME,
    Source,
    find_installs,
    operator_namespaces,
    stock_operator_namespaces,
)
from cnpg_nstance.commands.doctor.probing import probe
from cnpg_nstance.config.loader import CONFIGMAP, load_config, read_config
from cnpg_nstance.config.model import Config, Environment
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import NotFound, Refused
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import Json, Resource
from cnpg_nstance.postgres.controller.caches import installation_of
from cnpg_nstance.text.documents import digest, parse_documents

T = TypeVar("T")

DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
BINDINGS = Resource("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings", False)
NETWORK_POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
# Creating one only asks a question: nothing is stored.
REVIEWS = Resource("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews", False)

# Each needs a TLS connection of its own, and a busy API server lets dozens of handshakes time out.
_REVIEWS_AT_ONCE = 6
_SHIPPED = Path(cnpg_nstance.__file__).parent / "install"
_ADMISSION = {
    kind: Resource("admissionregistration.k8s.io/v1", kind, plural, False)
    for kind, plural in (
        ("ValidatingAdmissionPolicy", "validatingadmissionpolicies"),
        ("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"),
    )
}
_LEASE_POLICY = "cnpg-nstance-fast-failover"
_RULES_CRD = "parameterrules.cnpg.nstance.dev"
_PATCH_LEASES = Permission("patch", "coordination.k8s.io", "leases")
_DEFAULT_CONFIG = Source(CONFIGMAP, "config.yaml")
_DEFAULT_NAMESPACE = "cnpg-system"
_EXAMPLE_KUBECONFIG = "prod--default-kubeconfig"
_CNPG_CRDS = ("clusters.postgresql.cnpg.io", "backups.postgresql.cnpg.io")
_CLUSTER_API_CRDS = ("clusters.cluster.x-k8s.io", "machinepools.cluster.x-k8s.io")


class Reader:
    def __init__(self, api: KubeApi, environ: Mapping[str, str], now: float) -> None:
        self._api, self._environ = api, environ
        self._facts = Facts(now)

    async def read(self, namespace: str | None, fallback: str, config_file: Path | None) -> Facts:
        """`namespace` is what the user named; `fallback` serves when nothing tells where the install is."""
        facts = self._facts
        await self._read_install(namespace, fallback)
        await self._read_config(config_file)
        await self._read_crds()
        await self._read_permissions()
        await self._read_policy()
        await self._read_service()
        await self._read_leases()
        await self._read_machines()
        await self._read_lease_access()
        await self._read_owner_secrets()
        if facts.config:
            facts.nstance = await self._try(probe(self._api, facts.config))
        return facts

    async def running_config(self) -> Config:
        """For a command that needs only that."""
        facts = self._facts
        await self._read_install(self._environ.get("NSTANCE_NAMESPACE") or None, _DEFAULT_NAMESPACE)
        refused = len(facts.unread)
        await self._read_config(None)
        if facts.config:
            return facts.config
        missing = f"no ConfigMap in namespace {facts.namespace} has it"
        cause = facts.config_problem or next(iter(facts.unread[refused:]), missing)
        raise UserError(
            f"Cannot read the plugin's config: {cause.removesuffix('.')}. "
            "Give it with --config, or name the plugin's namespace in NSTANCE_NAMESPACE."
        )

    async def _read_install(self, namespace: str | None, fallback: str) -> None:
        facts = self._facts
        if (deployments := await self._list(DEPLOYMENTS)) is not None:
            facts.installs = [
                each for each in find_installs(deployments) if namespace in (None, each.namespace)
            ]
            facts.operator_namespaces = operator_namespaces(deployments)
            facts.stock_namespaces = stock_operator_namespaces(deployments)
        if install := facts.install:
            facts.namespace, facts.account = install.namespace, install.account
            self._environ = install.environ
            return
        subjects = (await self._get(BINDINGS, "", DEFAULT_NAME) or {}).get("subjects") or ()
        bound = {each["namespace"]: each["name"] for each in subjects if each["kind"] == "ServiceAccount"}
        named = namespace or self._environ.get("NSTANCE_NAMESPACE")
        facts.namespace = named or next(iter([*bound, *facts.operator_namespaces]), fallback)
        facts.account = bound.get(facts.namespace, DEFAULT_NAME)
        self._environ = {**self._environ, "NSTANCE_NAMESPACE": facts.namespace}

    async def _read_config(self, file: Path | None) -> None:
        facts = self._facts
        if file:
            facts.config, facts.config_source = load_config(file, self._environ, facts.namespace), str(file)
            return
        source = facts.install.config if facts.install else _DEFAULT_CONFIG
        if (
            source is None
            or (found := await self._get(resources.CONFIG_MAPS, facts.namespace, source.name)) is None
        ):
            return
        facts.config_source = f"ConfigMap {facts.namespace}/{source.name}"
        if (text := found.get("data", {}).get(source.key)) is not None:
            try:
                documents = parse_documents(text.encode(), facts.config_source)
                facts.config = read_config(documents, facts.config_source, self._environ, facts.namespace)
                facts.config_digest = digest(documents)
            except UserError as error:
                facts.config_problem = str(error)
        elif facts.install:
            facts.config_problem = f"{facts.config_source} does not exist, or has no {source.key}."

    async def _read_crds(self) -> None:
        facts = self._facts
        for wanted, file, foreign in (
            (facts.install is None or facts.install.serves_hooks, "postgresmachines.yaml", _CNPG_CRDS),
            (facts.install is None or facts.install.serves_hooks, "postgreshistories.yaml", ()),
            (any(each.cluster_api for each in facts.installs or ()), "nstance.yaml", _CLUSTER_API_CRDS),
        ):
            if wanted:
                facts.needed_crds |= {crd["metadata"]["name"]: crd for crd in _shipped("crds", file)}
                facts.needed_crds |= dict.fromkeys(foreign)
        facts.crds = {name: await self._get(resources.CRDS, "", name) for name in facts.needed_crds}

    async def _read_permissions(self) -> None:
        facts, install = self._facts, self._facts.install
        files = ["plugin.yaml"] if install is None or install.serves_hooks else []
        files += ["cluster-api.yaml"] if install and install.cluster_api else []
        environment = facts.config.environment if facts.config else Environment(facts.namespace)
        permissions = list(
            dict.fromkeys(
                permission for file in files for permission in _permissions(file, environment, facts.config)
            )
        )
        for each in (each for file in files for each in _shipped("rbac", file) if each["kind"] in _ADMISSION):
            if await self._get(_ADMISSION[each["kind"]], "", each["metadata"]["name"]) == {}:
                facts.missing_policies.append(f"{each['kind']} {each['metadata']['name']}")
        # One alone first, so that a user who may not ask is told once.
        if await self._try(self._allowed(permissions[0])) is not None:
            allowed: list[bool] = []
            for start in range(0, len(permissions), _REVIEWS_AT_ONCE):
                allowed += await asyncio.gather(
                    *map(self._allowed, permissions[start : start + _REVIEWS_AT_ONCE])
                )
            facts.denied = [
                permission for permission, granted in zip(permissions, allowed, strict=True) if not granted
            ]

    async def _read_policy(self) -> None:
        parts = [(resource, name) for name in names.PARAMETER_POLICIES for resource in _ADMISSION.values()]
        for resource, name in (*parts, (resources.CRDS, _RULES_CRD)):
            found = await self._get(resource, "", name)
            self._facts.policy_parts[f"{resource.kind} {name}"] = None if found is None else bool(found)
        if found:
            rules = await self._get(resources.PARAMETER_RULES, "", names.PARAMETER_RULES)
            self._facts.parameter_rules = rules

    async def _read_lease_access(self) -> None:
        facts = self._facts
        if facts.denied is None or facts.install is None or not facts.install.serves_hooks:
            return
        everywhere, namespaces = await self._allowed(_PATCH_LEASES), {}
        if not everywhere:
            clusters = map(read_cluster, facts.clusters or ())
            for name in sorted({each.meta.namespace for each in clusters if each.stanza is Stanza.ENABLED}):
                namespaces[name] = await self._allowed(replace(_PATCH_LEASES, namespace=name))
        missing = [
            f"{kind} {_LEASE_POLICY}"
            for kind, resource in _ADMISSION.items()
            if await self._get(resource, "", _LEASE_POLICY) == {}
        ]
        facts.lease_access = LeaseAccess(everywhere, namespaces, tuple(missing))

    async def _allowed(self, permission: Permission) -> bool:
        namespace = self._facts.namespace
        resource, _, subresource = permission.resource.partition("/")
        spec = {
            "user": f"system:serviceaccount:{namespace}:{self._facts.account}",
            "groups": [
                "system:authenticated",
                "system:serviceaccounts",
                f"system:serviceaccounts:{namespace}",
            ],
            "resourceAttributes": vars(replace(permission, resource=resource)) | {"subresource": subresource},
        }
        return bool((await self._api.create(REVIEWS, {"spec": spec}))["status"]["allowed"])

    async def _read_service(self) -> None:
        facts = self._facts
        facts.services = await self._list(resources.SERVICES, labels=f"{service.LABEL}={names.PLUGIN}")
        for found in facts.services or ():
            for annotation in (service.SERVER_SECRET, service.CLIENT_SECRET):
                if name := annotations_of(found).get(annotation):
                    await self._read_secret(found["metadata"]["namespace"], name)
        if facts.install and facts.install.client_trust:
            await self._read_secret(facts.namespace, facts.install.client_trust.name)

    async def _read_leases(self) -> None:
        facts = self._facts
        home = facts.config.environment.namespace if facts.config else facts.namespace
        facts.own_lease = await self._get(resources.LEASES, home, names.LEASE)
        facts.stock_leases = await self._list(
            resources.LEASES, fields=f"metadata.name={names.STOCK_OPERATOR_LEASE}"
        )
        with_lease = {lease["metadata"]["namespace"] for lease in facts.stock_leases or ()}
        for namespace in sorted(with_lease.union(facts.stock_namespaces) - {home}):
            # Its certificate is the only place that is sure to name its tenant.
            await self._read_secret(namespace, Environment.cert_secret)

    async def _read_machines(self) -> None:
        facts = self._facts
        facts.installation = await self._try(installation_of(self._api))
        facts.clusters = await self._list(resources.CLUSTERS)
        facts.pods = await self._list(resources.PODS, labels=OF_AN_INSTANCE)
        facts.claims = await self._list(resources.CLAIMS, labels=OF_AN_INSTANCE)
        facts.poolers = await self._list(resources.POOLERS)
        facts.network_policies = await self._list(NETWORK_POLICIES)
        facts.namespaces = await self._list(resources.NAMESPACES) if facts.network_policies else []
        facts.daemon_sets = await self._list(resources.DAEMON_SETS)
        facts.volumes = await self._list(resources.VOLUMES)
        facts.csi_nodes = await self._list(resources.CSI_NODES)
        facts.pulls = await self._list(resources.EVENTS, fields="reason=Pulled")
        # Before and after the Nodes, so that a VM that comes or goes meanwhile is not taken for a stray.
        before = await self._list(resources.POSTGRES_MACHINES)
        facts.nodes = await self._list(resources.NODES)
        if before is not None and (after := await self._list(resources.POSTGRES_MACHINES)) is not None:
            facts.records = list({each["metadata"]["uid"]: each for each in (*before, *after)}.values())

    async def _read_owner_secrets(self) -> None:
        facts = self._facts
        for namespace, _, name in poolers.owner_secrets(facts):
            with suppress(Refused):  # the check says so itself
                secret = await self._api.get(resources.SECRETS, namespace, name)
                facts.owner_secrets[namespace, name] = secret or {}

    async def _read_secret(self, namespace: str, name: str) -> None:
        self._facts.secrets[namespace, name] = await self._get(resources.SECRETS, namespace, name)

    async def _get(self, resource: Resource, namespace: str, name: str) -> Json | None:
        async def get() -> Json:
            return await self._api.get(resource, namespace, name) or {}

        return await self._try(get())

    async def _list(self, resource: Resource, *, labels: str = "", fields: str = "") -> list[Json] | None:
        try:
            return await self._try(self._api.list(resource, labels=labels, fields=fields))
        except NotFound:
            return []  # without its CRD there are none

    async def _try(self, read: Awaitable[T]) -> T | None:
        try:
            return await read
        except Refused as error:
            if str(error) not in self._facts.unread:
                self._facts.unread.append(str(error))
            return None


def _shipped(folder: str, file: str) -> list[Json]:
    return [each for each in yaml.safe_load_all((_SHIPPED / folder / file).read_bytes()) if each]


def _permissions(file: str, environment: Environment, config: Config | None) -> Iterator[Permission]:
    """What the role that we ship grants, with the names that this install gives its Secrets."""
    renamed = {stock: getattr(environment, key) for key, stock in vars(Environment()).items()}
    if config:
        renamed[_EXAMPLE_KUBECONFIG] = f"{config.cluster_id}--{config.tenant}-kubeconfig"
    account, *objects = _shipped("rbac", file)
    # A file's other roles are for other accounts.
    for role in (each for each in objects if each["metadata"]["name"] == account["metadata"]["name"]):
        namespace = environment.namespace if role["kind"] == "Role" else ""
        for rule in role.get("rules") or ():
            yield from (
                Permission(verb, group, resource, renamed.get(name, name) if name else "", namespace)
                for group in rule.get("apiGroups", ())
                for resource in rule["resources"]
                for name in rule.get("resourceNames", [""])
                if config or name != _EXAMPLE_KUBECONFIG
                for verb in rule["verbs"]
            )
