"""The admission policies beside a running plugin and operator."""

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import CLUSTERS, PARAMETER_RULES
from tests.harness.database import stanza
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for


def refusal(db, **parameters):
    spec = {"instances": 1, "storage": {"size": "1Gi"}, "plugins": [stanza(**parameters)]}
    trial = {"metadata": {"namespace": db.namespace, "name": "trial"}, "spec": spec}
    try:
        db.kube.create(CLUSTERS, trial, dry_run=True)
    except Refused as error:
        return str(error)
    return ""


@pytest.fixture
def install_policy(db):
    """The sandbox is shared, and other scenarios store bad stanzas on purpose."""
    folder = ROOT / "manifests" / "policy"

    def install():
        db.sandbox.run_kubectl("apply", "-k", folder)
        wait_for(lambda: refusal(db, sizing="big") and refusal(db, shards="none"), "both policies")

    yield install
    db.sandbox.run_kubectl("delete", "--ignore-not-found", "-k", folder)
    wait_for(lambda: not (refusal(db, sizing="big") or refusal(db, shards="none")), "the policies to end")


@pytest.mark.thorough
@pytest.mark.seconds(40)
def test_mistakes_fail_at_apply_and_an_earlier_one_blocks_no_failover(db, install_policy):
    db.create(2).settled()
    db.ask_for(sizing="big", shards="none")
    install_policy()
    with pytest.raises(Refused, match='the nearest valid one is "instanceType"'):
        db.ask_for(sizing="big", shards="none", instancetype="large")

    primary = db.primary()
    lost = db.nodes()[primary]
    db.sandbox.kill(lost)
    db.wait(lambda: db.primary() != primary, "the failover")
    db.wait(lambda: db.is_healthy() and lost not in db.nodes().values(), "the repair")
    db.ask_for(shards="none")
    db.ask_for()
    db.settled()


@pytest.mark.seconds(30)
def test_the_policy_follows_the_plugins_config(db, install_policy):
    install_policy()
    assert not refusal(db, instanceType="large")
    team = {db.namespace: {"allow": {"instance_types": ["medium"]}}}
    db.sandbox.restart_plugin(config={"namespaces": team})
    said = wait_for(lambda: refusal(db, instanceType="large"), "the new rules")
    assert (
        f"namespaces.{db.namespace}.allow.instance_types in the plugin's config, which lists medium" in said
    )
    assert not refusal(db, instanceType="medium", fallbackTypes="small")

    first = db.kube.delete(PARAMETER_RULES, "", names.PARAMETER_RULES)["details"]["uid"]
    again = wait_for(lambda: db.kube.get(PARAMETER_RULES, "", names.PARAMETER_RULES), "the rules to return")
    assert again["metadata"]["uid"] != first
