"""`cnpg-nstance plan`."""

import os
import time
from collections.abc import Sequence

import click

from cnpg_nstance.cli.common import kubeconfig_options, with_kubernetes
from cnpg_nstance.cli.folders import filename_option, files_in, recursive_option
from cnpg_nstance.cli.output import addressed, encoded, is_for_programs, output_option
from cnpg_nstance.commands.manifests import clusters_among, doubts, read_manifest, slips, title_of, unquoted
from cnpg_nstance.commands.preview import show
from cnpg_nstance.commands.preview.fleet import preview
from cnpg_nstance.commands.preview.model import ClusterPreview
from cnpg_nstance.config.loader import config_among, load_config, read_config
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.text.documents import read_documents, source_name
from cnpg_nstance.text.wording import printable, quoted

config_option = click.option(
    "--config", "config_file", metavar="F", help="The config to plan with. Default: the plugin's ConfigMap."
)


@click.command("plan")
@filename_option(
    "files",
    help="Cluster manifests, the plugin's config, or a folder of them; - is standard input. May be repeated.",
)
@recursive_option
@config_option
@click.option(
    "-n",
    "--namespace",
    help="Of manifests that name none. Default: that of the kubeconfig's context. "
    "With a config, only this namespace is shown.",
)
@output_option
@click.option(
    "--fail-on-downtime",
    is_flag=True,
    help="Exit with 1 if writes would stop for longer than a switchover, or an instance could not start.",
)
@kubeconfig_options
def command(
    files: Sequence[str],
    recursive: bool,
    config_file: str | None,
    namespace: str | None,
    output: str,
    fail_on_downtime: bool,
) -> None:
    """Show what applying a Cluster, or a config, would do. Changes nothing."""
    if not (files or config_file):
        raise click.UsageError("Name a Cluster manifest or a config with -f FILE.")
    clusters, new_config = _read_files(files, recursive=recursive)
    given = new_config or (load_config(config_file) if config_file else None)

    async def work(api: KubeApi, default_namespace: str) -> list[ClusterPreview]:
        manifests = _manifests(clusters, default_namespace, insist=bool(namespace))
        config = given or await running_config(api)
        return await preview(
            api, config, time.time(), manifests, others=bool(new_config), namespace=namespace or ""
        )

    previews = with_kubernetes(namespace or None, work)
    problems = [f"Cluster {each.namespace}/{each.name}: {each.problem}" for each in previews if each.problem]
    if not problems or len(problems) < len(previews):
        print_previews(previews, output)
    for each in (each for each in previews if fail_on_downtime and each.fails):
        what = (
            "an instance could not start"
            if each.cannot_start
            else "writes would stop for longer than a switchover"
        )
        problems.append(f"Cluster {each.namespace}/{each.name}: {what}.")
    if problems:
        raise UserError("\n".join(problems))


def print_previews(previews: Sequence[ClusterPreview], output: str) -> None:
    if is_for_programs(output):
        click.echo(encoded(show.as_data(previews), output))
    else:
        click.echo(addressed(show.as_text(previews)))


async def running_config(api: KubeApi) -> Config:
    # Imported here, so that --help need not load gRPC.
    from cnpg_nstance.commands.doctor.reading import Reader

    return await Reader(api, os.environ, time.time()).running_config()


def _read_files(files: Sequence[str], *, recursive: bool) -> tuple[list[tuple[str, Json]], Config | None]:
    """Each Cluster with the name of its file, and the config if there is one."""
    clusters: list[tuple[str, Json]] = []
    config = None
    for file in files_in(files, recursive=recursive):
        source, documents = source_name(file), read_documents(file)
        clusters += ((source, each) for each in clusters_among(documents))
        if found := config_among(documents):
            if config:
                raise UserError(f"{source} holds a second config. Plan with one at a time.")
            config = read_config(found, source)
    if not (clusters or config):
        raise UserError(
            f"{', '.join(map(source_name, files))}: found neither a Cluster (postgresql.cnpg.io) "
            "nor the plugin's config, which has cluster_id, tenant and shards."
        )
    return clusters, config


def _manifests(clusters: list[tuple[str, Json]], namespace: str, *, insist: bool) -> list[Json]:
    manifests: dict[str, Json] = {}
    for source, document in clusters:
        title = title_of(document, namespace)
        try:
            manifest = read_manifest(document, namespace)
            if slip := next(slips(document), None):
                raise UserError(slip)
            for remark in (*unquoted(document), *doubts(document)):
                click.echo(printable(f"Warning: {source}: {title}: {remark}"), err=True)
            if insist and manifest["metadata"]["namespace"] != namespace:
                raise UserError(f"Its namespace is not {quoted(namespace)}. Leave out -n.")
            if manifests.setdefault(title, manifest) != manifest:
                raise UserError("It is given twice, and the two differ. Keep one.")
        except UserError as error:
            raise UserError(f"{source}: {title}: {error}") from None
    return list(manifests.values())
