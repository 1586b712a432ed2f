"""`Spec` and its CRD are written apart. The API server drops a field that the CRD lacks, without a word."""

import msgspec
import yaml

from cnpg_nstance.postgres.record import Spec
from tests.harness.paths import ROOT

CRD = ROOT / "manifests" / "crds" / "postgresmachines.yaml"


def shape(schema, definitions):
    """What both schemas can say: names, types, choices, and what is required."""
    if "anyOf" in schema:  # None is never stored
        (schema,) = (each for each in schema["anyOf"] if each != {"type": "null"})
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "enum" in schema:
        return {"enum": set(schema["enum"])}
    return {
        "type": schema["type"],
        "required": set(schema.get("required", ())),
        "properties": {name: shape(each, definitions) for name, each in schema.get("properties", {}).items()},
        **{
            key: shape(schema[key], definitions) for key in ("items", "additionalProperties") if key in schema
        },
    }


def test_spec_and_its_crd_agree():
    (version,) = yaml.safe_load(CRD.read_bytes())["spec"]["versions"]
    ours = msgspec.json.schema(Spec)
    assert shape(version["schema"]["openAPIV3Schema"]["properties"]["spec"], {}) == shape(ours, ours["$defs"])
