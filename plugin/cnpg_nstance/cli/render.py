"""`cnpg-nstance render`."""

import json
from typing import Any

import click
import jsonpatch

from cnpg_nstance import names
from cnpg_nstance.cli.output import encoded, output_option
from cnpg_nstance.cnpg.parameters import parse_parameters, sizes_itself
from cnpg_nstance.cnpg.patch import AutoSizing, build_patch
from cnpg_nstance.cnpg.payloads import decode_cluster, decode_workload
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.config.loader import load_config
from cnpg_nstance.errors import UserError
from cnpg_nstance.text.documents import read_documents, source_name
from cnpg_nstance.text.typed import as_object
from cnpg_nstance.text.wording import listed, quoted

_PLACEHOLDER_UID = "00000000-0000-0000-0000-000000000000"
_API_GROUPS = {"Cluster": "postgresql.cnpg.io", "Pod": "v1", "Job": "batch"}


@click.command("render")
@click.argument("cluster_file", metavar="CLUSTER")
@click.argument("object_file", metavar="OBJECT")
@click.option("--patch", "patch_only", is_flag=True, help="Print the JSON patch, not the patched object.")
@click.option("--config", "config_file", metavar="F", help="Also check the parameters against this config.")
@output_option
def command(
    cluster_file: str, object_file: str, patch_only: bool, config_file: str | None, output: str
) -> None:
    """Print a Pod or Job, by default in JSON, as the hook leaves it before its VM is ready.

    CLUSTER and OBJECT are YAML or JSON files, or - for standard input. They may hold other objects too,
    and may be the same file. Nothing is contacted.
    """
    config = load_config(config_file) if config_file else None
    documents = {file: read_documents(file) for file in dict.fromkeys((cluster_file, object_file))}
    target = _only(_objects(documents[object_file], object_file, "Pod", "Job"), object_file)
    clusters = _objects(documents[cluster_file], cluster_file, "Cluster")
    owner = _mapping(_mapping(target, "metadata"), "labels").get("cnpg.io/cluster")
    owners = [each for each in clusters if _mapping(each, "metadata").get("name") == owner]
    definition = _only(owners or clusters, cluster_file)
    has_uid = bool(_mapping(definition, "metadata").get("uid"))
    uid = _owner_uid(target)
    if not has_uid:
        definition["metadata"] = _mapping(definition, "metadata") | {"uid": uid or _PLACEHOLDER_UID}

    try:
        cluster = decode_cluster(json.dumps(definition).encode())
        if cluster.stanza:
            parse_parameters(cluster.stanza.raw_parameters(), config, cluster.metadata.namespace)
    except UserError as error:
        raise UserError(f"{source_name(cluster_file)}: {error}") from None
    try:
        workload = decode_workload(json.dumps(target).encode())
    except UserError as error:
        raise UserError(f"{source_name(object_file)}: {error}") from None
    parameters = cluster.stanza.raw_parameters() if cluster.stanza else {}
    auto = (
        AutoSizing(definition, target, None)
        if sizes_itself(parameters, config, cluster.metadata.namespace)
        else None
    )
    patch = build_patch(cluster, workload, Placement.WAITING, auto) if workload else []

    if not cluster.stanza:
        click.echo(f"No change: the Cluster does not enable the plugin {names.PLUGIN}.", err=True)
    elif workload and not workload.instance:
        click.echo("Not pinned to a VM: the object has no label cnpg.io/instanceName.", err=True)
    elif not (has_uid or uid):
        click.echo("The Cluster has no UID yet: zeros stand for it in the node selector.", err=True)
    result = patch if patch_only else jsonpatch.apply_patch(target, patch)
    click.echo(encoded(result, "yaml" if output == "yaml" else "json"))


def _objects(documents: list[Any], file: str, *kinds: str) -> list[dict[str, Any]]:
    """The distinct objects of these kinds, at least one. Other APIs have a Cluster and a Job too."""
    found = {}
    for document in documents:
        if isinstance(document, dict) and document.get("kind") in kinds:
            group = _API_GROUPS[document["kind"]]
            if str(document.get("apiVersion") or group).partition("/")[0] == group:
                typed = as_object(document)
                found[json.dumps(typed, sort_keys=True)] = typed
    if not found:
        wanted = " or ".join(f"{kind} ({_API_GROUPS[kind]})" for kind in kinds)
        raise UserError(
            f"{source_name(file)} holds no {wanted}; it holds {_described(documents)}. "
            "The arguments are CLUSTER, then OBJECT."
        )
    return list(found.values())


def _only(objects: list[dict[str, Any]], file: str) -> dict[str, Any]:
    if len(objects) > 1:
        raise UserError(f"{source_name(file)} holds {_described(objects)}. Keep the one to render.")
    return objects[0]


def _described(documents: list[Any]) -> str:
    def one(document: Any) -> str:
        if not isinstance(document, dict) or "kind" not in document:
            return "a document with no kind"
        words = (document.get("apiVersion"), document["kind"], _mapping(document, "metadata").get("name"))
        return quoted(" ".join(str(word) for word in words if word))

    return listed(map(one, documents[:5])) if documents else "nothing"


def _owner_uid(target: dict[str, Any]) -> Any:
    owners = _mapping(target, "metadata").get("ownerReferences")
    for owner in owners if isinstance(owners, list) else ():
        if isinstance(owner, dict) and owner.get("kind") == "Cluster":
            return owner.get("uid")
    return None


def _mapping(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
