"""Gathers the facts from the shards. It opens no stream: that would silence the plugin's own."""

import asyncio
import ssl
from contextlib import AsyncExitStack

from cnpg_nstance import names
from cnpg_nstance.commands.doctor.facts import NstanceFacts, ShardFacts
from cnpg_nstance.config.model import Config
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.nstance.errors import ShardError
from cnpg_nstance.nstance.fleet import Fleet
from cnpg_nstance.nstance.keys import trust_only
from cnpg_nstance.nstance.link import Link, NotConnected
from cnpg_nstance.nstance.secrets import IdentityProblem, IdentitySecrets
from cnpg_nstance.nstance.shard import Shard


async def probe(api: KubeApi, config: Config) -> NstanceFacts:
    secrets = IdentitySecrets(api, config.environment, config.tenant)
    try:
        trust = trust_only(await secrets.ca())
    except IdentityProblem as error:
        return NstanceFacts(str(error))
    fleet = Fleet(config, api)
    async with AsyncExitStack() as stack:
        identity, problem = None, ""
        try:
            identity = await stack.enter_async_context(fleet.read_only())
        except IdentityProblem as error:
            problem = str(error) + await _nonce_problem(secrets)
        answers = await asyncio.gather(
            *(
                _probe_shard(fleet.shards[name] if identity else None, shard.registration_addr, trust)
                for name, shard in config.shards.items()
            )
        )
    shards = dict(zip(config.shards, answers, strict=True))
    if identity is None:
        return NstanceFacts(problem, shards=shards)
    return NstanceFacts("", identity.issued, identity.expiry, shards)


async def _nonce_problem(secrets: IdentitySecrets) -> str:
    try:
        await secrets.nonce()
    except IdentityProblem as error:
        return f", and {error}"
    return ""


async def _probe_shard(shard: Shard | None, registration_addr: str, trust: ssl.SSLContext) -> ShardFacts:
    handshake = asyncio.create_task(_connect(registration_addr, trust))
    if shard is None:
        return ShardFacts(await handshake)
    try:
        generation = await shard.generation()
        groups = await shard.list_groups()
    except ShardError as error:
        return ShardFacts(await handshake, error.message)
    empty = (group for group in groups if group.key.startswith(names.GROUP_PREFIX) and group.size == 0)
    replacements = frozenset(each for group in empty for each in group.provider_ids)
    return ShardFacts(await handshake, "", generation, tuple(group.key for group in groups), replacements)


async def _connect(address: str, trust: ssl.SSLContext) -> str:
    """Why it cannot, or nothing. No call is made."""
    link = Link(address, trust)
    try:
        async with link.borrow():
            return ""
    except NotConnected as error:
        return str(error)
    finally:
        await link.close()
