"""`cnpg-nstance replace`."""

import time

import click

from cnpg_nstance.cli.common import kubeconfig_option, namespace_option, say, warn, with_kubernetes
from cnpg_nstance.commands import replace_outcome
from cnpg_nstance.commands.cluster_objects import read_listings
from cnpg_nstance.commands.plugin_state import read_leader
from cnpg_nstance.commands.replace import ask_for_replacement, cancel_replacement, find_on_node, listing_with
from cnpg_nstance.kube.api import KubeApi


@click.command("replace")
@click.argument("instance", required=False)
@namespace_option
@click.option("--node", metavar="NODE", help="In place of INSTANCE: the one on this Node, in any namespace.")
@click.option("--now", is_flag=True, help="Go past a pause and a maintenance window.")
@click.option("--cancel", is_flag=True, help="Take the request back.")
@click.option(
    "--assume-lost",
    is_flag=True,
    help="Declare that the VM is off, when its shard cannot say. Its volumes are detached by force: "
    "if it still runs, they can be corrupted.",
)
@kubeconfig_option
def command(
    instance: str | None,
    namespace: str | None,
    node: str | None,
    now: bool,
    cancel: bool,
    assume_lost: bool,
    kubeconfig: str | None,
) -> None:
    """Ask for, or approve, an instance's move to a fresh VM."""
    if (instance is None) == (node is None):
        raise click.UsageError("Name either an INSTANCE or --node NODE.")
    if now + cancel + assume_lost > 1:
        raise click.UsageError("Give only one of --now, --cancel and --assume-lost.")

    async def work(api: KubeApi, default: str) -> None:
        targets = [(default, instance or "")]
        if node is not None:
            targets = await find_on_node(api, node, default, everywhere=not namespace, any_vm=assume_lost)
        leader = await read_leader(api, time.time())
        if leader and leader.trouble:
            warn(leader.trouble)
        may_answer = leader is None or leader.leads
        for target in targets:
            if assume_lost:
                say(await ask_for_replacement(api, *target, assume_lost=True))
            elif cancel:
                await _cancel(api, *target, may_answer=may_answer)
            else:
                await _ask(api, *target, now=now, may_answer=may_answer)

    with_kubernetes(kubeconfig, namespace or None, work)


async def _ask(api: KubeApi, namespace: str, instance: str, *, now: bool, may_answer: bool) -> None:
    listing = listing_with(await read_listings(api, namespace), namespace, instance)
    say(await ask_for_replacement(api, namespace, instance, assume_lost=False, now=now))
    say(
        *await replace_outcome.after_request(
            api, listing, instance, time.time(), plugin_may_answer=may_answer
        )
    )
    say(f"Follow it with: cnpg-nstance status {listing.name} -n {namespace} -w")


async def _cancel(api: KubeApi, namespace: str, instance: str, *, may_answer: bool) -> None:
    listing = listing_with(await read_listings(api, namespace), namespace, instance)
    if await cancel_replacement(api, listing, instance):
        remarks = await replace_outcome.after_cancellation(
            api, listing, instance, plugin_may_answer=may_answer
        )
        say(f"Took back the request for {instance}.", *remarks)
    else:
        say(f"There is no request for {instance} to take back. If there was one, its move is over.")
