"""The embedded shard as a process of its own, on simulated VMs, with its state in a directory."""

import asyncio
import json
import signal
from collections.abc import Callable
from pathlib import Path

from cnpg_nstance.errors import UserError
from cnpg_nstance.shardserver.embedded import EmbeddedShard
from cnpg_nstance.shardserver.pki import Authority
from cnpg_nstance.shardserver.settings import ShardSettings, key_problem, load_settings
from cnpg_nstance.shardserver.simulated import SimulatedProvider
from cnpg_nstance.text.files import write_whole


def _authority_file(directory: Path) -> Path:
    return directory / "ca.pem"


def mint_nonce(directory: Path, tenant: str, lifetime: float) -> str:
    if problem := key_problem(tenant):
        raise UserError(f"A tenant's name {problem}.")
    if not _authority_file(directory).exists():
        raise UserError(f"{directory} holds no CA. Run `cnpg-nstance shard serve --dir {directory}` first.")
    return Authority.load(_authority_file(directory)).mint_nonce(tenant, lifetime)


async def serve(
    directory: Path, config: Path | None, ports: tuple[int, int], say: Callable[[str], object]
) -> None:
    """Until SIGTERM or SIGINT. Shards of one cluster share a directory, and so a CA."""
    settings = load_settings(config) if config else ShardSettings()
    own = directory / settings.shard
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        own.mkdir(mode=0o700, exist_ok=True)
        authority = Authority.load_or_create(_authority_file(directory), settings.cluster_id)
        write_whole(directory / "ca.crt", authority.ca_pem.encode())
    except OSError as error:
        raise UserError(f"Cannot keep the shard's state in {directory}: {error.strerror}.") from None
    shard = EmbeddedShard(
        settings,
        SimulatedProvider(own / "vms.json"),
        authority,
        database=own / "shard.db",
        registration_port=ports[0],
        operator_port=ports[1],
    )
    if config:
        shard.core.read_settings = lambda: load_settings(config)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        await shard.start()
        addresses = {"registration_addr": shard.registration_addr, "operator_addr": shard.operator_addr}
        write_whole(own / "addresses.json", json.dumps(addresses).encode() + b"\n")
        say(
            f"Shard {settings.shard} ({settings.generation} generation) is serving: registration on "
            f"{shard.registration_addr}, operator on {shard.operator_addr}. It starts no real VM."
        )
        await stop.wait()
    finally:
        await shard.close()
