"""The identity, against a real API server and real shards."""

import asyncio
import base64
import contextlib
import json
import subprocess
import sys
import time

import pytest

from cnpg_nstance.config.model import Config, Environment, ShardConfig
from cnpg_nstance.kube.resources import CONFIG_MAPS, SECRETS, Resource
from cnpg_nstance.kube.transport import connect
from cnpg_nstance.nstance.errors import ShardUnavailable
from cnpg_nstance.nstance.fleet import Fleet
from cnpg_nstance.nstance.secrets import IdentityProblem
from cnpg_nstance.shardserver.pki import Authority
from tests.harness.shard_levers import (
    freeze,
)
from tests.harness.shards import (
    EMPTY_GROUP,
    TENANT,
    answered,
    identity_from,
    in_loop,
    on_ports,
    running,
    until,
)

CERT, KEY, NONCE = "nstance-operator-cert", "nstance-operator-key", "nstance-operator-nonce"


class Site:
    """A namespace, and three shards of which only the last is cluster leader."""

    def __init__(self, kube):
        self.kube = kube
        self.namespace = kube.new_namespace()
        self.authority = Authority.create("sandbox")
        self.servers = {}
        self.api = None

    def fleet(self):
        shards = {n: ShardConfig(s.registration_addr, s.operator_addr, n) for n, s in self.servers.items()}
        return Fleet(Config("sandbox", TENANT, shards, environment=Environment(self.namespace)), self.api)

    def put_ca(self):
        metadata = {"name": "nstance-cluster-ca", "namespace": self.namespace}
        self.kube.apply(CONFIG_MAPS, {"metadata": metadata, "data": {"ca.crt": self.authority.ca_pem}})

    def put(self, name, values):
        data = {key: base64.b64encode(value).decode() for key, value in values.items()}
        self.kube.apply(SECRETS, {"metadata": {"name": name, "namespace": self.namespace}, "data": data})

    def put_nonce(self, tenant=TENANT, **options):
        self.put(NONCE, {"nonce.jwt": self.authority.mint_nonce(tenant, **options).encode() + b"\n"})

    def put_identity(self, identity):
        self.put(CERT, {"tls.crt": identity.certificate, "tls.key": identity.key})

    def read(self, name):
        secret = self.kube.get(SECRETS, self.namespace, name) or {}
        return {key: base64.b64decode(value) for key, value in secret.get("data", {}).items()}

    def calls(self, rpc):
        return [call for server in self.servers.values() for call in server.core.calls if call.rpc == rpc]


@contextlib.asynccontextmanager
async def site_in(plane, **settings):
    site = Site(plane.kube)
    async with contextlib.AsyncExitStack() as stack:
        site.api = await stack.enter_async_context(connect(plane.kubeconfig))
        for name in ("zone-a", "zone-b", "zone-c"):
            shard = on_ports(site.authority, shard=name, cluster_leader=name == "zone-c", **settings)
            site.servers[name], _ = await stack.enter_async_context(shard)
        yield site


@in_loop
async def test_calls_say_what_is_missing_until_registration_succeeds(control_plane):
    async with site_in(control_plane) as site, running((fleet := site.fleet()).run()):
        await until(lambda: fleet.problem)
        with pytest.raises(ShardUnavailable, match="nstance-cluster-ca") as failure:
            await fleet.shards["zone-a"].list_groups()
        assert not failure.value.sent
        site.put_ca()
        site.put_nonce("other")
        await until(lambda: "tenant 'other'" in fleet.problem)
        assert not site.calls("RegisterOperator")

        keys_at_first_use = []
        site.servers["zone-c"].core.on_call = lambda call: keys_at_first_use.append(site.read(KEY))
        await site.servers["zone-a"].stop()
        site.put_nonce()
        stored = await until(lambda: site.read(CERT))
        assert keys_at_first_use[0]["private.key"] == stored["tls.key"]
        assert await fleet.shards["zone-b"].list_groups() == []
        assert fleet.certificate_expiry == pytest.approx(time.time() + 86400, abs=600)


@in_loop
async def test_a_standby_that_is_cluster_leader_is_named_with_the_way_out(control_plane):
    async with site_in(control_plane) as site:
        site.servers["zone-c"].core.cluster_leader = False
        site.put_ca()
        site.put_nonce()
        async with running((fleet := site.fleet()).run()):
            await until(lambda: "register-operator" in fleet.problem)


@pytest.mark.parametrize("generation", ["old", "new"])
@in_loop
async def test_two_processes_share_one_nonce_and_a_restart_needs_none(control_plane, generation):
    async with site_in(control_plane, generation=generation) as site:
        site.put_ca()
        site.put_nonce()
        first, second = site.fleet(), site.fleet()
        async with running(first.run()), running(second.run()):
            for fleet in (first, second):
                await answered(fleet.shards["zone-a"].list_groups)
            await until(lambda: site.read(CERT) and not first.problem and not second.problem)
        assert site.read(CERT)["tls.key"] == site.read(KEY)["private.key"]
        site.kube.delete(SECRETS, site.namespace, NONCE)
        before = site.kube.get(SECRETS, site.namespace, CERT)
        for fleet in (first, site.fleet()):
            async with running(fleet.run()):
                await answered(fleet.shards["zone-a"].list_groups)
        assert site.kube.get(SECRETS, site.namespace, CERT) == before


@in_loop
async def test_a_change_of_shards_keeps_a_certificate_that_is_not_stored(control_plane):
    async with site_in(control_plane) as site:
        site.put_ca()
        site.put_nonce()
        async with running((earlier := site.fleet()).run()):
            stored = await until(lambda: site.read(CERT))
        for name in (CERT, NONCE):
            site.kube.delete(SECRETS, site.namespace, name)
        (fleet := site.fleet()).succeed(earlier)
        async with running(fleet.run()):
            await answered(fleet.shards["zone-a"].list_groups)
            assert await until(lambda: site.read(CERT)) == stored


@in_loop
async def test_the_certificate_renews_at_half_life_through_the_leader(control_plane):
    async with site_in(control_plane) as site:
        site.put_ca()
        # Issued an hour ago, and two seconds short of its half-life.
        site.authority.clock = lambda: time.time() - 3600
        site.put_identity(first := identity_from(site.authority, lifetime=7204))
        site.authority.clock = time.time
        freeze(site.servers["zone-a"])
        async with running((fleet := site.fleet()).run()):
            await until(lambda: site.read(CERT)["tls.crt"] != first.certificate)
            assert fleet.certificate_expiry > first.expiry
            assert min(call.time for call in site.calls("RenewCertificate")) >= first.half_life
            await answered(fleet.shards["zone-b"].list_groups)


@in_loop
async def test_the_shipped_role_is_enough_to_register_and_renew(control_plane):
    async with (
        site_in(control_plane, certificate_lifetime=4) as site,
        connect(control_plane.plugin_kubeconfig) as site.api,
    ):
        role, binding = (
            Resource("rbac.authorization.k8s.io/v1", kind, f"{kind.lower()}s")
            for kind in ("Role", "RoleBinding")
        )
        for resource in (role, binding):
            shipped = site.kube.get(resource, "cnpg-system", "cnpg-nstance")
            site.kube.create(
                resource, shipped | {"metadata": {"name": "cnpg-nstance", "namespace": site.namespace}}
            )
        site.put_ca()
        site.put_nonce()
        async with running(site.fleet().run()):
            first = await until(lambda: site.read(CERT))
            await until(lambda: site.read(CERT) != first)


@in_loop
async def test_an_expired_certificate_asks_for_a_nonce_and_is_replaced(control_plane):
    async with site_in(control_plane) as site:
        site.put_ca()
        site.authority.clock = lambda: time.time() - 7200
        site.put_identity(expired := identity_from(site.authority))
        site.authority.clock = time.time
        site.put_nonce(lifetime=-1)
        async with running((fleet := site.fleet()).run()):
            await until(lambda: "expired" in fleet.problem and "fresh nonce" in fleet.problem)
            assert site.read(NONCE)["nonce.jwt"].decode().strip() not in fleet.problem
            site.put_nonce()
            await until(lambda: site.read(CERT)["tls.crt"] != expired.certificate)
            await answered(fleet.shards["zone-a"].list_groups)


@in_loop
async def test_another_tenants_certificate_is_neither_used_nor_overwritten(control_plane):
    async with site_in(control_plane) as site:
        site.put_ca()
        site.put_nonce()
        site.put_identity(theirs := identity_from(site.authority, "other"))
        async with running((fleet := site.fleet()).run()):
            await until(lambda: "tenant 'other'" in fleet.problem)
            with pytest.raises(ShardUnavailable, match="tenant 'other'"):
                await fleet.shards["zone-a"].list_groups()
        assert site.read(CERT)["tls.crt"] == theirs.certificate


@in_loop
async def test_looking_on_registers_nothing_and_writes_nothing(control_plane, tmp_path):
    async with site_in(control_plane) as site:
        site.put_ca()
        site.put_nonce()
        fleet = site.fleet()
        with pytest.raises(IdentityProblem, match="not registered"):
            await fleet.read_only().__aenter__()
        assert not site.read(KEY)
        site.put_identity(identity_from(site.authority))
        async with fleet.read_only():
            assert await fleet.shards["zone-a"].generation() == "new"
            with pytest.raises(ShardUnavailable):
                await fleet.shards["zone-a"].upsert_group("db", EMPTY_GROUP)
        assert not site.calls("UpsertGroup")

        server = site.servers["zone-b"]
        server.core.upsert_group(TENANT, "db", EMPTY_GROUP)
        addresses = {"registration_addr": server.registration_addr, "operator_addr": server.operator_addr}
        config = tmp_path / "config.yaml"
        config.write_text(json.dumps({"cluster_id": "sandbox", "tenant": TENANT, "shards": {"b": addresses}}))
        command = [sys.executable, "-m", "cnpg_nstance", "shard", "groups", f"--config={config}", "-ojson"]
        environment = {"KUBECONFIG": str(control_plane.kubeconfig), "NSTANCE_NAMESPACE": site.namespace}
        printed = await asyncio.to_thread(subprocess.check_output, command, env=environment)
        assert [group["key"] for group in json.loads(printed)] == ["db"]
