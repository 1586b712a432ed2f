"""What a manifest leaves out."""

import json

import pytest

from cnpg_nstance.commands.preview.apply import applied

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
SPEC = {"instances": 3, "primaryUpdateStrategy": "supervised", "smartShutdownTimeout": 180}
MANIFEST = {
    "metadata": {"name": "db", "namespace": "default", "uid": "stale"},
    "spec": {"plugins": [{"name": "new"}]},
    "status": {"currentPrimary": "db-1"},
}


def live(**metadata):
    spec = SPEC | {"plugins": [{"name": "old", "parameters": {"a": "b"}}]}
    return {"metadata": {"name": "db", "uid": "live", **metadata}, "spec": spec, "status": {"phase": "up"}}


def manager(operation, *fields):
    return {"operation": operation, "fieldsV1": {"f:spec": {".": {}, **{f"f:{each}": {} for each in fields}}}}


def test_the_live_object_fills_the_gaps():
    edited = applied(live(), MANIFEST)
    assert (edited["metadata"]["uid"], edited["status"]) == ("live", {"phase": "up"})
    assert edited["spec"] == SPEC | MANIFEST["spec"]


@pytest.mark.parametrize(
    "metadata",
    [
        {"annotations": {LAST_APPLIED: json.dumps({"spec": {"primaryUpdateStrategy": "supervised"}})}},
        {
            "managedFields": [
                manager("Apply", "primaryUpdateStrategy", "instances"),
                manager("Update", "instances"),
            ]
        },
    ],
)
def test_what_only_an_earlier_apply_set_goes(metadata):
    assert applied(live(**metadata), MANIFEST)["spec"].keys() == {
        "instances",
        "smartShutdownTimeout",
        "plugins",
    }
