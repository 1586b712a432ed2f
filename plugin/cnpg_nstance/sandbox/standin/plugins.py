"""The operator's side of CNPG-I, whatever carries the calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import jsonpatch

from cnpg_nstance.kube.resources import Json

Stage = Literal["Pre", "Post"]
Verb = Literal["CREATE", "EVALUATE", "PATCH", "DELETE"]


class PluginError(Exception):
    """A call failed, or its patch does not apply."""


class UnknownPlugin(Exception):
    pass


@dataclass(frozen=True)
class Verdict:
    proceed: bool = True
    requeue_after: float | None = None


class Plugin(Protocol):
    """Each method may raise PluginError, and does nothing for what the plugin has not advertised."""

    async def probe(self) -> None: ...

    async def reconcile(self, stage: Stage, cluster: Json) -> Verdict: ...

    async def lifecycle(self, verb: Verb, cluster: Json, obj: Json) -> list[Json]:
        """Returns a JSON patch."""


class Chain:
    """One Cluster's enabled plugins, in name order."""

    def __init__(self, registered: Mapping[str, Plugin], cluster: Json) -> None:
        wanted = sorted(
            {each["name"] for each in cluster["spec"].get("plugins", ()) if each.get("enabled", True)}
        )
        if missing := [name for name in wanted if name not in registered]:
            raise UnknownPlugin(missing[0])
        self._plugins = [registered[name] for name in wanted]

    async def probe(self) -> None:
        for plugin in self._plugins:
            await plugin.probe()

    async def reconcile(self, stage: Stage, cluster: Json) -> Verdict:
        for plugin in self._plugins:
            if not (verdict := await plugin.reconcile(stage, cluster)).proceed:
                return verdict
        return Verdict()

    async def lifecycle(self, verb: Verb, cluster: Json, obj: Json) -> Json:
        for plugin in self._plugins:
            if patch := await plugin.lifecycle(verb, cluster, obj):
                try:
                    obj = jsonpatch.apply_patch(obj, patch)
                except (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException) as error:
                    raise PluginError(f"its patch does not apply: {error}") from error
        return obj
