"""Recognising an install by the container that runs `serve`, whatever its objects are called."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from cnpg_nstance.kube.meta import labels_of
from cnpg_nstance.kube.resources import Json

DEFAULT_NAME = "cnpg-nstance"
OPERATOR_LABEL = ("app.kubernetes.io/name", "cloudnative-pg")


@dataclass(frozen=True)
class Source:
    """One key of a ConfigMap or Secret."""

    name: str
    key: str


@dataclass(frozen=True)
class Install:
    namespace: str
    name: str
    account: str
    flags: Mapping[str, str]
    environ: Mapping[str, str]
    replicas: int
    ready_replicas: int
    config: Source | None
    server_cert: Source | None
    client_trust: Source | None
    pod_labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def over_service(self) -> bool:
        return "--server-address" in self.flags

    @property
    def serves_hooks(self) -> bool:
        return self.over_service or "--plugin-path" in self.flags

    @property
    def cluster_api(self) -> bool:
        return "--cluster-api" in self.flags

    def __str__(self) -> str:
        return f"Deployment {self.namespace}/{self.name}"


def find_installs(deployments: Iterable[Json]) -> list[Install]:
    """Those that serve hooks come first."""
    found = [install for deployment in deployments for install in _installs_in(deployment)]
    return sorted(found, key=lambda each: (not each.serves_hooks, each.namespace, each.name))


def operator_namespaces(deployments: Iterable[Json]) -> list[str]:
    key, value = OPERATOR_LABEL
    return sorted(
        {each["metadata"]["namespace"] for each in deployments if labels_of(each).get(key) == value}
    )


def stock_operator_namespaces(deployments: Iterable[Json]) -> list[str]:
    """It takes no Lease unless it is given --leader-elect, so it is also known by its image."""
    return sorted(
        {
            each["metadata"]["namespace"]
            for each in deployments
            if each["spec"].get("replicas", 1) and not any(_installs_in(each))
            for container in each["spec"]["template"]["spec"]["containers"]
            if "nstance-operator" in container.get("image", "")
        }
    )


def _installs_in(deployment: Json) -> Iterator[Install]:
    pod = deployment["spec"]["template"]["spec"]
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        words = [*container.get("command", ()), *container.get("args", ())]
        named = (container["name"], container.get("image", ""), *words[:3])
        if "serve" not in words or "shard" in words or not any(DEFAULT_NAME in each for each in named):
            continue
        flags = _flags(words)
        yield Install(
            namespace=deployment["metadata"]["namespace"],
            name=deployment["metadata"]["name"],
            account=pod.get("serviceAccountName", "default"),
            flags=flags,
            environ={each["name"]: each["value"] for each in container.get("env", ()) if "value" in each},
            replicas=deployment["spec"].get("replicas", 1),
            ready_replicas=deployment.get("status", {}).get("readyReplicas", 0),
            config=_source(pod, container, flags.get("--config", ""), "configMap"),
            server_cert=_source(pod, container, flags.get("--server-cert", ""), "secret"),
            client_trust=_source(pod, container, flags.get("--client-cert", ""), "secret"),
            pod_labels=deployment["spec"]["template"].get("metadata", {}).get("labels") or {},
        )


def _flags(words: list[str]) -> dict[str, str]:
    flags = {}
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flags[name] = value if equals or following.startswith("--") else following
    return flags


def _source(pod: Json, container: Json, path: str, kind: str) -> Source | None:
    """Where the container's file at `path` comes from, if from a volume of that kind."""
    volumes = {volume["name"]: volume[kind] for volume in pod.get("volumes", ()) if kind in volume}
    for mount in container.get("volumeMounts", ()):
        if mount["name"] in volumes and PurePosixPath(path).is_relative_to(mount["mountPath"]):
            volume = volumes[mount["name"]]
            inside = str(mount.get("subPath", "") / PurePosixPath(path).relative_to(mount["mountPath"]))
            keys = {item["path"]: item["key"] for item in volume.get("items", ())}
            return Source(volume.get("name") or volume["secretName"], keys.get(inside, inside))
    return None
