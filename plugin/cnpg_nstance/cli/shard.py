"""`cnpg-nstance shard`: the embedded shard, and a client for any shard."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import json
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import click

from cnpg_nstance.cli.common import chosen_kubeconfig, kubeconfig_options
from cnpg_nstance.cli.output import encoded, is_for_programs, output_option
from cnpg_nstance.config.loader import load_config
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.nstance import identity_files, replies
from cnpg_nstance.nstance.errors import ShardError
from cnpg_nstance.nstance.ids import is_instance_id, new_instance_id
from cnpg_nstance.nstance.keys import Identity, public_key_of
from cnpg_nstance.nstance.link import Link
from cnpg_nstance.nstance.secrets import IdentitySecrets
from cnpg_nstance.nstance.shard import Shard, StreamRpc
from cnpg_nstance.nstance.types import GroupSettings
from cnpg_nstance.text.addresses import split_address
from cnpg_nstance.text.tables import table
from cnpg_nstance.text.values import format_time
from cnpg_nstance.text.wording import listed, printable, quoted

Row = Mapping[str, Any]

_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_PORT = click.IntRange(0, 65535)
_TIMES = ("delete_at", "expires_at", "last_modified")
_GROUP_COLUMNS = ("key", "template", "size", "actual_size", "instance_type", "subnet_pool", "is_static")
_STREAMS: dict[str, tuple[StreamRpc, Callable[[str, Any], Any]]] = {
    "groups": ("WatchGroups", replies.change_of),
    "instances": ("WatchInstances", replies.notice_of),
    "errors": ("WatchErrors", replies.fault_of),
}


@click.group("shard")
def command() -> None:
    """Run the embedded shard, or call any Nstance shard."""


@command.command()
@click.option("--dir", "directory", type=_DIRECTORY, required=True, help="Where its CA and state are kept.")
@click.option("--config", type=_FILE, help="Templates, static groups and more. Optional.")
@click.option("--registration-port", type=_PORT, default=8992, show_default=True, help="0 picks a free one.")
@click.option("--operator-port", type=_PORT, default=8993, show_default=True, help="0 picks a free one.")
def serve(directory: Path, config: Path | None, registration_port: int, operator_port: int) -> None:
    """Serve Nstance's shard protocol on 127.0.0.1. It starts no real VM: they are simulated."""
    asyncio.run(_standalone().serve(directory, config, (registration_port, operator_port), click.echo))


@command.command()
@click.option("--dir", "directory", type=_DIRECTORY, required=True, help="As given to `shard serve`.")
@click.option("--tenant", default="default", show_default=True)
@click.option("--hours", type=click.IntRange(1, 87600), default=3, show_default=True, help="Its lifetime.")
def nonce(directory: Path, tenant: str, hours: int) -> None:
    """Print a single-use registration nonce for the embedded shard."""
    click.echo(_standalone().mint_nonce(directory, tenant, hours * 3600))


@command.command()
@click.option("--address", metavar="HOST:PORT", required=True, help="The cluster leader's registration port.")
@click.option("--ca", type=click.File(errors="replace"), required=True, help="The cluster's CA certificate.")
@click.option("--nonce-file", type=click.File(errors="replace"), required=True, help="- is standard input.")
@click.option("--identity", type=_DIRECTORY, required=True, help="Where to keep the key and certificate.")
@output_option
def register(address: str, ca: IO[str], nonce_file: IO[str], identity: Path, output: str) -> None:
    """Trade a nonce for a certificate."""
    made = _run(
        identity_files.register_into(identity, _checked(address), ca.read(), nonce_file.read().strip())
    )
    _show({"tenant": made.tenant, "expires_at": made.expiry}, output)


@dataclasses.dataclass(frozen=True)
class _Session:
    shard: Shard
    identity: Identity
    # None when the identity came from Kubernetes.
    directory: Path | None
    output: str


def _client(name: str) -> Callable[[Callable[..., Awaitable[None]]], click.Command]:
    """Make a command of a coroutine that takes a _Session."""

    def decorate(action: Callable[..., Awaitable[None]]) -> click.Command:
        async def connected(
            address: str | None,
            identity: Path | None,
            config: Path | None,
            shard: str | None,
            output: str,
            **arguments: Any,
        ) -> None:
            if address and identity and not (config or shard):
                shard, found = _checked(address), identity_files.load_identity(identity)
            elif config and not (address or identity):
                shard, address, found = await _from_installation(config, shard)
            else:
                raise click.UsageError("Give either --address and --identity, or --config and --shard.")
            if found.expiry <= time.time():
                raise UserError(
                    f"The certificate expired at {format_time(found.expiry)}. Register with a new nonce."
                )
            link = Link(address, found.context())
            session = _Session(Shard(shard, link), found, identity, output)
            try:
                await action(session, **arguments)
            finally:
                await session.shard.drain_calls()
                await link.close()

        @command.command(name)
        @click.option("--address", metavar="HOST:PORT", help="The shard's operator port.")
        @click.option("--identity", type=_DIRECTORY, help="Holds ca.crt, tls.crt and tls.key.")
        @click.option("--config", type=_FILE, help="Or the plugin's config, with its identity in Kubernetes.")
        @click.option("--shard", metavar="ID", help="Which shard of that config.")
        @kubeconfig_options
        @output_option
        @functools.wraps(action)
        def call(**options: Any) -> None:
            _run(connected(**options))

        return call

    return decorate


def _vm_options(action: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
    def pairs(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
        split = [each.partition("=") for each in given]
        if not all(name and equals for name, equals, _ in split):
            raise click.BadParameter("write it as NAME=VALUE")
        return {name: value for name, _, value in split}

    action = click.option("--var", "vars", metavar="NAME=VALUE", multiple=True, callback=pairs)(action)
    for flag in ("--subnet-pool", "--instance-type", "--template"):
        action = click.option(flag, default="")(action)
    return action


@_client("groups")
async def groups(session: _Session) -> None:
    """List the tenant's groups. On-demand VMs are not counted."""
    _show([vars(group) for group in await session.shard.list_groups()], session.output, _GROUP_COLUMNS)


@_client("upsert-group")
@click.argument("key")
@click.option("--size", type=click.IntRange(0, 2**31 - 1), required=True, help="Surplus VMs go undrained.")
@_vm_options
async def upsert_group(session: _Session, key: str, **settings: Any) -> None:
    """Make or change a group."""
    group = await session.shard.upsert_group(key, GroupSettings(**settings))
    _show(vars(group), session.output, _GROUP_COLUMNS)


@_client("delete-group")
@click.argument("key")
async def delete_group(session: _Session, key: str) -> None:
    """Delete a group and its managed VMs, undrained. Its on-demand VMs keep running."""
    await session.shard.delete_group(key)
    _show({"key": key}, session.output)


@_client("create-instance")
@click.argument("group")
@click.option("--id", "instance_id", help="To retry a create. Minted if left out.")
@_vm_options
async def create_instance(session: _Session, group: str, instance_id: str | None, **settings: Any) -> None:
    """Start an on-demand VM in a group. Keep its id: no call lists such VMs."""
    instance_id = instance_id or new_instance_id("cli", time.time())
    if not is_instance_id(instance_id):
        raise UserError(f"{quoted(instance_id)} is not an instance id. Leave out --id to have one minted.")
    click.echo(f"Creating {instance_id}. Killing this command can leak its VM.", err=True)
    status = await session.shard.create_instance(instance_id, group, **settings)
    _show({"instance_id": instance_id, "status": status}, session.output)


@_client("instance")
@click.argument("instance_id")
async def instance(session: _Session, instance_id: str) -> None:
    """Show what the cloud says of one VM."""
    _show(
        {"instance_id": instance_id, **vars(await session.shard.instance_status(instance_id))}, session.output
    )


@_client("delete-instance")
@click.argument("instance_id")
async def delete_instance(session: _Session, instance_id: str) -> None:
    """Delete a VM at once, undrained."""
    status = await session.shard.delete_instance(instance_id)
    if status == "unknown":
        raise UserError("Nothing was deleted: the shard could not look the VM up. `shard instance` says why.")
    _show({"instance_id": instance_id, "status": status}, session.output)


@_client("ack-drained")
@click.argument("instance_id")
async def ack_drained(session: _Session, instance_id: str) -> None:
    """Say that a VM is drained. The shard then deletes it, even if it had sent no notice."""
    await session.shard.acknowledge_drained(instance_id)
    _show({"instance_id": instance_id}, session.output)


@_client("config")
async def config_status(session: _Session) -> None:
    """Show the version of the shard's config, and the shard's generation."""
    status = await session.shard.config_status()
    _show({"generation": await session.shard.generation(), **vars(status)}, session.output)


@_client("refresh")
async def refresh(session: _Session) -> None:
    """Have the shard read its config again, and bring its groups to size."""
    _show(vars(await session.shard.refresh_config()), session.output)


@_client("renew")
async def renew(session: _Session) -> None:
    """Renew the certificate in --identity. Only the cluster leader agrees."""
    if session.directory is None:
        raise UserError("The plugin renews its own certificate. This command is for --identity.")
    certificate = await session.shard.renew_certificate(public_key_of(session.identity.key))
    identity_files.save_certificate(session.directory, certificate)
    renewed = identity_files.load_identity(session.directory)
    _show({"tenant": renewed.tenant, "expires_at": renewed.expiry}, session.output)


@_client("watch")
@click.argument("stream", type=click.Choice(list(_STREAMS)))
async def watch(session: _Session, stream: str) -> None:
    """Print a stream's events, one a line. This displaces its current subscriber, such as an operator."""
    click.echo(
        "Warning: a shard feeds one subscriber per stream, and this displaces the current one. The plugin "
        "takes the stream back within 30 seconds; the stock operator misses events until it reconnects.",
        err=True,
    )
    printing = asyncio.create_task(_print_events(session, stream))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, printing.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await printing


async def _print_events(session: _Session, stream: str) -> None:
    rpc, read = _STREAMS[stream]
    async with contextlib.aclosing(session.shard.watch(rpc)) as events:
        async for event in events:
            row = _dated(dataclasses.asdict(read(session.shard.name, event)))
            if session.output == "json":
                click.echo(json.dumps(row))
            elif session.output == "yaml":
                click.echo(encoded(row, "yaml"))
            else:
                row |= row.pop("group") if stream == "groups" else {}
                click.echo(" ".join(f"{name}={json.dumps(value)}" for name, value in row.items()))


def _standalone() -> Any:
    try:
        return importlib.import_module("cnpg_nstance.shardserver.standalone")
    except ModuleNotFoundError as error:
        if error.name != "jwt":
            raise
        raise UserError(
            "The embedded shard needs PyJWT. In the repository, run: pip install '.[sandbox]'"
        ) from None


def _checked(address: str) -> str:
    with contextlib.suppress(ValueError):
        if all(split_address(address)):
            return address
    raise UserError(f"--address must be HOST:PORT, not {quoted(address)}.")


async def _from_installation(path: Path, shard: str | None) -> tuple[str, str, Identity]:
    # Slow to import, and no other way in needs it.
    from cnpg_nstance.kube.transport import connect, default_namespace

    config = load_config(path, namespace=default_namespace(*chosen_kubeconfig()))
    if shard is None and len(config.shards) == 1:
        (shard,) = config.shards
    if shard is None or shard not in config.shards:
        raise UserError(f"--shard must be one of {listed(config.shards)}.")
    async with connect(*chosen_kubeconfig()) as api:
        secrets = IdentitySecrets(api, config.environment, config.tenant)
        if (identity := await secrets.identity(await secrets.ca())) is None:
            raise UserError(
                f"{secrets.certificate_secret} holds no certificate: the plugin has not registered."
            )
    return shard, config.shards[shard].operator_addr, identity


def _run(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return asyncio.run(work)
    except ShardError as error:
        raise UserError(str(error)) from None
    except KubeError as error:
        raise UserError(
            f"Cannot read the plugin's identity from Kubernetes: {printable(str(error))}"
        ) from None


def _dated(row: Row) -> dict[str, Any]:
    return {name: format_time(value) if name in _TIMES and value else value for name, value in row.items()}


def _show(result: Row | list[Row], output: str, columns: Sequence[str] = ()) -> None:
    rows = [_dated(row) for row in (result if isinstance(result, list) else [result])]
    if is_for_programs(output):
        click.echo(encoded(rows if isinstance(result, list) else rows[0], output))
        return
    columns = list(rows[0]) if rows and (output == "wide" or not columns) else columns
    cells = ([row[name] for name in columns] for row in rows)
    click.echo("\n".join(table([name.upper() for name in columns], cells)))
