"""Whether the database owner's clients outlast a switchover behind a paused Pooler.

Each new primary sets the owner's password from its Secret. A plain one gets a new salt, after which PgBouncer
cannot log in for the clients that it has. A SCRAM verifier is set unchanged.
"""

import base64
import re
from collections.abc import Iterator

from cnpg_nstance.cnpg.cluster import Stanza, read_cluster
from cnpg_nstance.cnpg.poolers import read_pooler
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, ok, warning
from cnpg_nstance.kube.resources import Json

# Both keys are 32 bytes. With anything around it, even a line break, it counts as a plain password.
_VERIFIER = re.compile(rb"SCRAM-SHA-256\$\d+:[A-Za-z0-9+/]+=*\$[A-Za-z0-9+/]{43}=:[A-Za-z0-9+/]{43}=")
# In the order in which CloudNativePG looks for the Secret.
_BOOTSTRAPS = ("recovery", "pg_basebackup", "initdb")


def owner_secrets(facts: Facts) -> Iterator[tuple[str, str, str]]:
    """The namespace, the name and the owner's Secret of each Cluster whose Pooler we would pause."""
    poolers = filter(None, map(read_pooler, facts.poolers or ()))
    pooled = {(each.meta.namespace, each.cluster) for each in poolers if each.pausable}
    for obj in facts.clusters or ():
        cluster = read_cluster(obj)
        namespace, name = cluster.meta.namespace, cluster.meta.name
        default = facts.config is not None and facts.config.team_of(namespace).defaults.pause_poolers
        asked = cluster.parameters.get("pausePoolers", "").strip().lower()
        pauses = cluster.stanza is Stanza.ENABLED and {"true": True, "false": False}.get(asked, default)
        if pauses and (namespace, name) in pooled and _sets_a_password(name, obj["spec"]):
            bootstrap = obj["spec"].get("bootstrap") or {}
            named = (bootstrap.get(each, {}).get("secret", {}).get("name") for each in _BOOTSTRAPS)
            yield namespace, name, next(filter(None, named), f"{name}-app")


def _sets_a_password(name: str, spec: Json) -> bool:
    """A replica Cluster does not, and the import of a whole server may have no owner."""
    replica = spec.get("replica") or {}
    own = replica.get("self") or name
    if replica.get("enabled", (replica.get("primary") or own) != own):
        return False
    initdb = (spec.get("bootstrap") or {}).get("initdb", {})
    return bool(initdb.get("database") or initdb.get("import", {}).get("type") != "monolith")


def check_owners(facts: Facts) -> Iterator[Finding]:
    for namespace, cluster, name in owner_secrets(facts):
        secret = facts.owner_secrets.get((namespace, name))
        title = f"Secret {namespace}/{name}, of the owner of Cluster {cluster},"
        if secret is None:
            yield warning(
                f"{title} was not checked for a SCRAM verifier, since it cannot be read.",
                "Run doctor as a user who may read it.",
            )
        elif not secret:
            yield warning(
                f"{title} was not checked for a SCRAM verifier, since it does not exist.",
                "Create it (docs/poolers.md), or run doctor again once CloudNativePG has.",
            )
        elif _VERIFIER.fullmatch(base64.b64decode((secret.get("data") or {}).get("password", ""))):
            yield ok(f"{title} holds a SCRAM verifier.")
        else:
            yield warning(
                f"{title} holds no SCRAM verifier, so a switchover drops the owner's clients "
                "even while their Pooler is paused.",
                "Give applications the plain password from another Secret, then put its SCRAM-SHA-256 "
                "verifier into this one (docs/poolers.md). Nothing, if no client logs in as the owner.",
            )
