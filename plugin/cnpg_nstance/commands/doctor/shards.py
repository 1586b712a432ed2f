"""Checks of the Nstance side: our certificate, each shard, and who else listens to them."""

from collections.abc import Iterator

from cryptography.x509.oid import NameOID

from cnpg_nstance.commands.doctor.facts import Facts, ShardFacts
from cnpg_nstance.commands.doctor.findings import Finding, failure, ok, warning
from cnpg_nstance.commands.doctor.service import certificates_in
from cnpg_nstance.config.model import Config, Environment
from cnpg_nstance.kube.lease import held_by_this_program, looks_held
from cnpg_nstance.text.values import format_time

# It renews at half of its life, so by this share of it renewal has been failing for a while.
_OVERDUE = 0.6
_OWN_TENANT = (
    "Give the plugin an Nstance tenant of its own, with NAT, in another namespace than that operator's."
)


def check_shards(facts: Facts) -> Iterator[Finding]:
    if not (facts.config and (nstance := facts.nstance)):
        return
    lasts = f"The plugin's certificate lasts until {format_time(nstance.expiry)}."
    if nstance.problem:
        yield failure(
            f"The plugin has no way into the shards: {nstance.problem}.",
            "It needs the CA and an unused nonce (docs/install.md), and then registers by itself. "
            'Look for "Nstance identity" in its log.',
        )
    elif facts.now > nstance.issued + _OVERDUE * (nstance.expiry - nstance.issued):
        yield warning(
            f"{lasts} Its renewal is overdue.",
            "The plugin must reach the shard that is cluster leader before then, or it needs a new nonce. "
            'Look for "cannot renew" in its log.',
        )
    else:
        yield ok(lasts)
    for name, shard in nstance.shards.items():
        yield from _check_shard(facts.config, name, shard, registered=not nstance.problem)


def _check_shard(config: Config, name: str, shard: ShardFacts, *, registered: bool) -> Iterator[Finding]:
    mode = config.shards[name].mode
    if shard.error:
        yield failure(f"Shard {name}: {shard.error}", _remedy(config, name, "operator_addr", shard.error))
    elif shard.registration_error:
        yield (warning if registered else failure)(
            f"Shard {name} takes no registration: {shard.registration_error}",
            _remedy(config, name, "registration_addr", shard.registration_error),
        )
    if shard.generation == "old" and mode != "groups":
        yield failure(
            f"Shard {name} is of the old generation, which cannot create on-demand instances.",
            f"Upgrade it, or set shards.{name}.mode: groups.",
        )
    elif shard.generation == "new" and mode == "groups":
        yield warning(
            f"Shard {name} is of the new generation, but in mode groups, where it may rotate our VMs.",
            f"Remove shards.{name}.mode.",
        )
    elif shard.generation:
        yield ok(f"Shard {name} answers, and is of the {shard.generation} generation.")


def _remedy(config: Config, name: str, key: str, error: str) -> str:
    environment = config.environment
    if "not trusted" in error:
        return (
            f"ConfigMap {environment.namespace}/{environment.ca_configmap} must hold this shard's CA, "
            f"and its certificate must name the host of shards.{name}.{key}. "
            "That of a shard made by Nstance's Terraform modules names its leader IP, and no DNS name."
        )
    if "TLS" in error:
        return f"Check that shards.{name}.{key} is that port of a shard of this Nstance cluster."
    return (
        f"Check the shard and shards.{name}.{key}. If only the cluster's network reaches it, "
        "run doctor with --config in the plugin's container."
    )


def check_stock_operator(facts: Facts) -> Iterator[Finding]:
    if facts.stock_leases is None:
        return
    held = {each["metadata"]["namespace"]: each for each in facts.stock_leases if looks_held(each, facts.now)}
    others = sorted({*held, *facts.stock_namespaces})
    streams = facts.config.streams if facts.config else "auto"
    if not others and streams == "never":
        yield warning(
            "With streams: never, and no other operator, nobody hears a drain notice.", "Remove streams."
        )
    elif not others:
        yield ok("No other Nstance operator runs.")
    for namespace in others:
        ours = held_by_this_program(held.get(namespace, {}))
        who = f"{'The Cluster API mode' if ours else 'The stock Nstance operator'} in {namespace}"
        if namespace != (facts.config.environment.namespace if facts.config else facts.namespace):
            yield _elsewhere(facts, who, streams, namespace)
        elif namespace not in held and streams != "never":
            yield failure(
                f"{who} holds no Lease, so the plugin cannot see it and takes the shards' streams from it.",
                f"Give it --leader-elect, or scale it to zero. Better: {_OWN_TENANT}",
            )
        else:
            yield _beside_us(facts, who, streams, ours=ours)


def _beside_us(facts: Facts, who: str, streams: str, *, ours: bool) -> Finding:
    if not ours and any(each.cluster_api for each in facts.installs or ()):
        return failure(
            f"{who} holds the Lease, so --cluster-api does nothing.", "Scale that operator to zero."
        )
    if ours and facts.install and facts.install.cluster_api:
        return ok(f"{who} is this install's own.")
    if streams == "always":
        return failure(
            f"{who} and the plugin take the shards' streams from each other, and both miss drain notices.",
            f"Remove streams: always. Better: {_OWN_TENANT}",
        )
    return warning(
        f"{who} has the shards' streams. The plugin sees only its cordons, and cannot stop it from "
        "draining a database's VM at the wrong moment.",
        _OWN_TENANT,
    )


def _elsewhere(facts: Facts, who: str, streams: str, namespace: str) -> Finding:
    chain = certificates_in(facts.secrets.get((namespace, Environment.cert_secret)) or {}, "tls.crt")
    tenants = [
        each.value
        for leaf in chain[:1]
        for each in leaf.subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)
    ]
    if facts.config and facts.config.tenant in tenants:
        if streams == "never":
            return _beside_us(facts, who, streams, ours=False)
        return failure(
            f"{who} is on the plugin's tenant, so the two take the shards' streams from each other.",
            f"{_OWN_TENANT} Until then, set streams: never.",
        )
    shards = facts.nstance.shards if facts.nstance else {}
    if streams != "never" and (old := [name for name, shard in shards.items() if shard.generation == "old"]):
        return failure(
            f"{who} loses its notices to the plugin, and its workers are then deleted undrained: "
            f"old shards ({', '.join(old)}) serve one subscriber, whatever the tenants.",
            "Upgrade them, or set streams: never.",
        )
    if not (tenants and facts.config):
        return warning(f"{who} runs, and may be on the plugin's tenant.", f"If so: {_OWN_TENANT}")
    return ok(f"{who} has another tenant.")
