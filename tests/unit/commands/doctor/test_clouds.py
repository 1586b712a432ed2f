"""What `doctor` makes of the cloud's habits."""

import dataclasses

import pytest

from cnpg_nstance.commands.doctor import clouds, shards
from cnpg_nstance.commands.doctor.facts import Facts, NstanceFacts, ShardFacts
from cnpg_nstance.config.model import Storage
from cnpg_nstance.kube.scheduling import ZONE_LABEL
from cnpg_nstance.postgres.record import Notes, Settings, Spec, manifest, notes_annotation
from tests.harness.snapshots import CONFIG

LONGHORN = "driver.longhorn.io"


def record(number, notes=None, shard="a", **changes):
    fields = {"instance": f"db-{number}", "provider_id": f"i-{number}", "node_name": f"node{number}"}
    found = manifest("ns", "db", f"db-vm{number}", Spec(shard, f"id{number}", **fields | changes))
    found["metadata"]["annotations"] = notes_annotation(notes) if notes else {}
    return found


def warnings(check, **facts):
    findings = check(Facts(0, **{"config": CONFIG, **facts}))
    return [f"{each.message} {each.fix}" for each in findings if each.level != "ok"]


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([record(1), record(2, requested=Settings(instance_type="large"))], None),
        ([record(1, provider_id="101"), record(2, shard="b", provider_id="102")], None),
        ([record(1, provider_id="101"), record(2, provider_id="102")], "may share a hypervisor"),
        ([record(1, provider_id="101", requested=Settings(subnet_pool="db"))], "Proxmox ignores"),
        ([record(1, provider_id="101", mode="groups", node_name="")], "remove shards.a.mode"),
        ([record(1, Notes(unaccounted=True), gone=True)], "name or tag id1"),
    ],
)
def test_what_the_records_tell_of_the_cloud(records, words):
    assert [words in each for each in warnings(clouds.check_cloud, records=records)] == [True] * bool(words)


@pytest.mark.parametrize("zone", ["a", "pve-2"])
def test_a_node_in_another_zone_than_its_shards(zone):
    node = {"metadata": {"name": "node1", "labels": {ZONE_LABEL: zone}}}
    found = warnings(clouds.check_cloud, records=[record(1)], nodes=[node])
    assert ["pve-2, not a" in each and "Proxmox CSI" in each for each in found] == [True] * (zone != "a")


@pytest.mark.parametrize(
    ("message", "count"), [('Successfully pulled image "pg"', 1), ('Container image "pg" already present', 0)]
)
def test_an_image_that_a_move_had_to_wait_for(message, count):
    pod = {"metadata": {"namespace": "ns", "uid": "u", "labels": {"cnpg.io/instanceName": "db-1"}}}
    about = {"namespace": "ns", "name": "db-1", "uid": "u", "fieldPath": "spec.containers{postgres}"}
    pulls = [{"involvedObject": about, "message": message}]
    found = warnings(clouds.check_cloud, records=[record(1, Notes(role="replica"))], pods=[pod], pulls=pulls)
    assert ["pull the image as the VM boots" in each for each in found] == [True] * count


@pytest.mark.parametrize(
    ("node", "cleared", "count"), [("node1", (), 1), ("node1", (LONGHORN,), 0), ("other", (), 0)]
)
def test_a_storage_system_on_our_vms(node, cleared, count):
    found = warnings(
        clouds.check_storage,
        config=dataclasses.replace(CONFIG, storage=Storage(not_on_vms=cleared)),
        records=[record(1)],
        volumes=[{"metadata": {"name": "pv"}, "spec": {"claimRef": {}, "csi": {"driver": LONGHORN}}}],
        csi_nodes=[{"metadata": {"name": node}, "spec": {"drivers": [{"name": LONGHORN}]}}],
    )
    assert [LONGHORN in each and "storage.not_on_vms" in each for each in found] == [True] * count


@pytest.mark.parametrize(("streams", "count"), [("auto", 1), ("never", 0)])
def test_an_old_shard_has_one_subscriber_whatever_the_tenants(streams, count):
    found = warnings(
        shards.check_stock_operator,
        config=dataclasses.replace(CONFIG, streams=streams),
        nstance=NstanceFacts(shards={"a": ShardFacts(generation="old")}),
        stock_leases=[],
        stock_namespaces=["nstance"],
    )
    assert sum("deleted undrained" in each and "streams: never" in each for each in found) == count


def test_a_certificate_that_does_not_name_the_host():
    error = "TLS: its certificate is not trusted (Hostname mismatch)"
    nstance = NstanceFacts(expiry=1, shards={"a": ShardFacts(error=error)})
    (found,) = warnings(shards.check_shards, nstance=nstance)
    assert "leader IP" in found
