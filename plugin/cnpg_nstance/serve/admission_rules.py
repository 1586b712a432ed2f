"""Publishes what the config allows, for the admission policy in manifests/policy/allow-lists.yaml to read."""

import asyncio
import logging
import re
import string
from collections.abc import Callable
from fnmatch import fnmatchcase

from cnpg_nstance import names
from cnpg_nstance.cnpg.parameters import allow_lists
from cnpg_nstance.config.model import Config, Team
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.resources import PARAMETER_RULES, Json

log = logging.getLogger(__name__)

POLL_SECONDS = 5
_NAMESPACE_CHARACTERS = string.ascii_lowercase + string.digits + "-"
# A set in brackets, as fnmatch delimits it, or else one character.
_GLOB_PART = re.compile(r"\[!?+\]?+[^\]]*\]|.")


async def keep_published(api: KubeApi, config: Callable[[], Config]) -> None:
    """Until cancelled. Writes only when the object is missing, or differs from the config in force."""
    logged: set[int] = set()  # the HTTP statuses of the failures since the last success
    while True:
        try:
            await _publish(api, rules_of(config()))
            logged.clear()
        except KubeError as error:
            if error.status not in logged:
                log.warning(
                    "cannot publish the config's allow lists, so the admission policy has old ones or none. "
                    "If this lasts, apply this version's CRDs and roles: %s",
                    error,
                )
            logged.add(error.status)
        await asyncio.sleep(POLL_SECONDS)


async def _publish(api: KubeApi, spec: Json) -> None:
    found = await api.get(PARAMETER_RULES, "", names.PARAMETER_RULES)
    if found is None:
        await api.create(PARAMETER_RULES, {"metadata": {"name": names.PARAMETER_RULES}, "spec": spec})
    elif found.get("spec") != spec:
        await api.replace(PARAMETER_RULES, found | {"spec": spec})


def rules_of(config: Config) -> Json:
    """The spec of the ParameterRules. Its last team stands for the config's top level."""
    teams = (*config.teams, config.top_level)
    return {"shards": sorted(config.shards), "teams": [_rules_of_team(team) for team in teams]}


def _rules_of_team(team: Team) -> Json:
    return {
        "namespaces": _as_regex(team.glob or "*"),
        "hasDefaultTemplate": bool(team.defaults.template),
        "allow": {
            key: {"values": sorted(allowed.values), "source": allowed.source}
            for key, allowed in allow_lists(team).items()
        },
    }


def _as_regex(glob: str) -> str:
    """The API server's regular expressions lack the atomic groups that `fnmatch.translate` writes."""

    def translated(part: re.Match[str]) -> str:
        if part[0] == "*":
            return ".*"
        matching = "".join(each for each in _NAMESPACE_CHARACTERS if fnmatchcase(each, part[0]))
        # No namespace has a "#", so that stands for a part that matches nothing.
        return f"[{matching}]" if len(matching) > 1 else matching or "#"

    return f"^{_GLOB_PART.sub(translated, glob)}$"
