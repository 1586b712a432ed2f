"""`cnpg-nstance evacuate`."""

import sys
import time
from collections.abc import Iterator, Sequence

import click

from cnpg_nstance.cli.common import (
    all_namespaces_option,
    kubeconfig_options,
    namespace_option,
    with_kubernetes,
)
from cnpg_nstance.cli.output import encoded, is_for_programs, output_option, say
from cnpg_nstance.cli.plan import config_option, print_previews, running_config
from cnpg_nstance.commands import evacuate
from cnpg_nstance.commands.preview import show
from cnpg_nstance.commands.preview.model import ClusterPreview
from cnpg_nstance.config.loader import load_config
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.text.wording import listed


@click.command("evacuate")
@click.argument("shard")
@namespace_option
@all_namespaces_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Without it or a terminal, nothing is changed.")
@click.option(
    "--now", is_flag=True, help="Go past a pause and a maintenance window. No other hold is lifted."
)
@click.option("--cancel", is_flag=True, help="Take the request back. What has moved stays where it is.")
@config_option
@output_option
@kubeconfig_options
def command(
    shard: str,
    namespace: str | None,
    all_namespaces: bool,
    yes: bool,
    now: bool,
    cancel: bool,
    config_file: str | None,
    output: str,
) -> None:
    """Show, then move, every instance out of a shard's zone. Exits with 1 if any Cluster stays."""
    if all_namespaces and namespace:
        raise click.UsageError("Give -n or -A, not both.")
    if now and cancel:
        raise click.UsageError("Give --now or --cancel, not both.")
    aside = is_for_programs(output)
    scope = "" if all_namespaces else namespace or None
    given = load_config(config_file) if config_file else None
    if cancel:
        with_kubernetes(scope, lambda api, within: _cancel(api, given, shard, within, output))
        return

    async def look(api: KubeApi, within: str) -> tuple[Config, list[ClusterPreview], str]:
        config = given or await running_config(api)
        previews = await evacuate.preview_evacuation(api, config, time.time(), shard, within, at_once=now)
        return config, previews, within

    config, found, within = with_kubernetes(scope, look)
    able, zone = [each for each in found if not evacuate.refusal(each)], config.zone_of(shard)
    if not found:
        where = f" in namespace {within}. Try -A" if within else ""
        say(f"Zone {zone} has no instance of any Cluster{where}.", aside=aside)
    if able or aside:
        print_previews(able, output)
    for each in found:
        if why := evacuate.refusal(each):
            say(f"Refused: Cluster {each.namespace}/{each.name}: {why}", aside=True)
    say(*_advice(config, shard, able), aside=aside)

    async def mark(api: KubeApi, _: str) -> None:
        for each in able:
            await evacuate.ask(api, each.namespace, each.name, shard, at_once=now)
            say(f"Cluster {each.namespace}/{each.name} is to leave zone {zone}.", aside=aside)
        say(f"Follow it with: cnpg-nstance status {f'-n {within}' if within else '-A'}", aside=aside)

    question = f"Move {show.counted(len(able), 'Cluster')} out of zone {zone}?"
    if able and (yes or (sys.stdin.isatty() and click.confirm(question, err=aside))):
        with_kubernetes(scope, mark)
    elif able:
        raise UserError("Nothing was changed. Add --yes to go ahead.")
    if len(able) < len(found):
        raise UserError(f"{show.counted(len(found) - len(able), 'Cluster')} cannot leave zone {zone} safely.")


def _advice(config: Config, shard: str, able: Sequence[ClusterPreview]) -> Iterator[str]:
    moves = (move for each in able for move in each.moves)
    waiting = (Reason.PAUSED, Reason.OUTSIDE_WINDOW)
    if held := [move.instance for move in moves if any(hold.reason in waiting for hold in move.holds)]:
        yield f"A pause or a window holds {listed(held)}. With --now, the evacuation does not wait for those."
    for name, each in config.shards.items():
        if each.zone == config.zone_of(shard) and not each.cordoned:
            yield f"To keep later VMs out of the zone, set shards.{name}.cordoned: true in the config."


async def _cancel(api: KubeApi, given: Config | None, shard: str, within: str, output: str) -> None:
    aside = is_for_programs(output)
    # The config is needed only to tell a slip, so a shard that has left it can still be taken back.
    if not (keys := await evacuate.asked(api, within, shard)):
        evacuate.check_shard(given or await running_config(api), shard)
        where = f" in namespace {within}. Try -A." if within else "."
        say(f"No Cluster is evacuating {shard}{where}", aside=aside)
    for namespace, name in keys:
        await evacuate.cancel(api, namespace, name, shard)
        say(f"Cluster {namespace}/{name} no longer evacuates {shard}.", aside=aside)
    if aside:
        click.echo(encoded([{"namespace": namespace, "name": name} for namespace, name in keys], output))
