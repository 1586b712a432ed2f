"""`cnpg-nstance replace`."""

import time

import click

from cnpg_nstance.cli.common import kubeconfig_options, namespace_option, with_kubernetes
from cnpg_nstance.cli.completion import instance_names
from cnpg_nstance.cli.output import output_option, say, warn
from cnpg_nstance.cli.status import print_rows
from cnpg_nstance.commands import replace_outcome
from cnpg_nstance.commands.cluster_objects import read_listings
from cnpg_nstance.commands.plugin_state import read_leader
from cnpg_nstance.commands.replace import ask_for_replacement, cancel_replacement, find_on_node, listing_with
from cnpg_nstance.commands.status import overview
from cnpg_nstance.kube.api import KubeApi


@click.command("replace")
@click.argument("instance", required=False, shell_complete=instance_names)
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
@output_option
@kubeconfig_options
def command(
    instance: str | None,
    namespace: str | None,
    node: str | None,
    now: bool,
    cancel: bool,
    assume_lost: bool,
    output: str,
) -> None:
    """Ask for, or approve, an instance's move to a fresh VM. With -o it then prints what `status` does."""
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
        for within, name in targets:
            if assume_lost:
                lines = [await ask_for_replacement(api, within, name, assume_lost=True)]
            elif cancel:
                lines = await _cancel(api, within, name, may_answer=may_answer)
            else:
                lines = await _ask(api, within, name, now=now, may_answer=may_answer)
            say(*lines, aside=output != "text")
        if output != "text":
            rows = [row for within in sorted(dict(targets)) for row in await overview(api, within)]
            named = [r for r in rows if {(r.namespace, r.instance), (r.namespace, r.machine)} & {*targets}]
            print_rows(named, output)

    with_kubernetes(namespace or None, work)


async def _ask(api: KubeApi, namespace: str, instance: str, *, now: bool, may_answer: bool) -> list[str]:
    listing = listing_with(await read_listings(api, namespace), namespace, instance)
    return [
        await ask_for_replacement(api, namespace, instance, assume_lost=False, now=now),
        *await replace_outcome.after_request(
            api, listing, instance, time.time(), plugin_may_answer=may_answer
        ),
        f"Follow it with: cnpg-nstance status {listing.name} -n {namespace} -w",
    ]


async def _cancel(api: KubeApi, namespace: str, instance: str, *, may_answer: bool) -> list[str]:
    listing = listing_with(await read_listings(api, namespace), namespace, instance)
    if not await cancel_replacement(api, listing, instance):
        return [f"There is no request for {instance} to take back. If there was one, its move is over."]
    remarks = await replace_outcome.after_cancellation(api, listing, instance, plugin_may_answer=may_answer)
    return [f"Took back the request for {instance}.", *remarks]
