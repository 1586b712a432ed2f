"""The policies that refuse a bad stanza: that they agree with `check`, and which requests they judge."""

import ast
import re
import secrets
from functools import partial
from importlib.resources import files

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.commands.manifests import parameter_faults
from cnpg_nstance.kube import resources
from cnpg_nstance.kube.errors import Refused
from cnpg_nstance.kube.resources import CLUSTERS, PARAMETER_RULES
from cnpg_nstance.serve.admission_rules import rules_of
from cnpg_nstance.text.wording import quoted
from tests.harness.database import stanza
from tests.harness.paths import ROOT
from tests.harness.stanzas import CONFIG, NAMESPACES, mixed_stanzas, single_parameters
from tests.harness.wait import wait_for

POLICY = ROOT / "manifests" / "policy"
SHOP = NAMESPACES[0]
OTHER_PLUGIN = {"name": "other.example", "parameters": {"theirs": "a b"}}
# One mistake for each policy, and a list with two.
MISTAKES = {"sizing": "big", "instanceType": "huge", "shards": "c, z"}


def cluster(namespace, *plugins, **metadata):
    spec = {"instances": 3, "storage": {"size": "1Gi"}, "plugins": [OTHER_PLUGIN, *plugins]}
    return {"metadata": {"namespace": namespace, "name": secrets.token_hex(4), **metadata}, "spec": spec}


def refusal(write, *arguments, **options):
    """What a policy of ours says to it, if anything."""
    try:
        write(*arguments, **options)
    except Refused as error:
        return re.search(r"(?s)binding 'cnpg-nstance-[a-z-]+' denied request: (.*)", str(error))[1]
    return ""


def on_create(plane, namespace, parameters):
    return refusal(plane.kube.create, CLUSTERS, cluster(namespace, stanza(**parameters)), dry_run=True)


def publish(plane, spec):
    plane.kube.apply(PARAMETER_RULES, {"metadata": {"name": names.PARAMETER_RULES}, "spec": spec})


def await_both(plane):
    for key in ("sizing", "instanceType"):
        wait_for(partial(on_create, plane, SHOP, {key: MISTAKES[key]}), f"the policy that judges {key}")


@pytest.fixture(scope="module", autouse=True)
def installed(plane):
    for name in NAMESPACES:
        plane.kube.apply(resources.NAMESPACES, {"metadata": {"name": name}})
    publish(plane, rules_of(CONFIG))
    plane.run_kubectl("apply", "-k", POLICY)
    await_both(plane)


@pytest.fixture
def stored(plane):
    """Stores a Cluster whatever its stanza says, and returns a function that patches it."""

    def store(ours, namespace=SHOP):
        restored = cluster(
            namespace, ours, labels={"velero.io/restore-name": "r"}, finalizers=["a.example/b"]
        )
        return partial(
            plane.kube.patch, CLUSTERS, namespace, plane.kube.create(CLUSTERS, restored)["metadata"]["name"]
        )

    return store


def to(ours):
    return {"spec": {"plugins": [OTHER_PLUGIN, ours]}}


def requoted(message):
    """CEL quotes a text whole, and leaves what is not ASCII unescaped."""
    return re.sub(r'"(?:[^"\\]|\\.)*"', lambda text: quoted(ast.literal_eval(text[0])), message)


def disagreement(plane, namespace, parameters):
    """A refusal must give all that `check` finds without a config, or all that the config adds."""
    said = requoted(on_create(plane, namespace, parameters))
    read = read_cluster(cluster(namespace, stanza(**parameters), uid="u"))
    faults, in_any_config = parameter_faults(read, CONFIG), parameter_faults(read, None)
    groups = [each for each in (in_any_config, [f for f in faults if f not in in_any_config]) if each] or [[]]
    if any(len(said) == len(" ".join(group)) and all(each in said for each in group) for group in groups):
        return None
    return namespace, parameters, said, faults


def test_each_parameter_is_judged_as_check_judges_it(plane):
    stanzas = [{key: value} for key, value in single_parameters()]
    assert [found for each in stanzas if (found := disagreement(plane, SHOP, each))] == []


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_whole_stanzas_are_judged_as_check_judges_them_for_each_team(plane, namespace):
    stanzas = [
        {},
        {"template": " "},
        *({"template": "pg", "instanceType": each} for each in ("small", "huge")),
    ]
    stanzas += mixed_stanzas(namespace, 40)
    assert [found for each in stanzas if (found := disagreement(plane, namespace, each))] == []


def test_the_policy_lists_the_time_zones_of_tzdata():
    policy, _ = yaml.safe_load_all((POLICY / "parameters.yaml").read_text())
    [zones] = (each["expression"] for each in policy["spec"]["variables"] if each["name"] == "zones")
    assert set(zones.split("'''")[1].split()) == set((files("tzdata") / "zones").read_text().split())


@pytest.mark.parametrize("key", ["", "?", "vars", "k" * 5000], ids=lambda key: key[:5])
def test_a_key_that_is_like_no_parameter_is_refused(plane, key):
    assert on_create(plane, SHOP, {key: "a"}).startswith(f'Unknown parameter "{key[:80]}')


def test_a_large_stanza_is_within_the_limits_of_cost(plane):
    variables = {f"vars.V{number}": "x" * 1024 for number in range(100)}
    assert "is not allowed" in on_create(plane, SHOP, variables)
    assert "Unknown parameter" in on_create(plane, SHOP, {f"key{number}": "" for number in range(50)})


def test_earlier_mistakes_block_no_other_edit(plane, stored):
    patch = stored(stanza(**MISTAKES))
    patch({"status": {"phase": "Failing over", "targetPrimary": "db-2"}}, subresource="status")
    patch({"spec": {"instances": 4}}, subresource="scale")
    patch({"metadata": {"annotations": {names.PAUSE_ANNOTATION: "true"}, "labels": None}})
    patch({"spec": {"instances": 2, "storage": {"size": "2Gi"}}})
    patch({"spec": {"plugins": [stanza(**MISTAKES)]}})
    patch(to(stanza(**MISTAKES, revision="2")))
    patch(to(stanza(**MISTAKES | {"shards": "c, a"})))
    patch(to(stanza(**MISTAKES | {"shards": "a", "sizing": "auto"})))
    patch(to(stanza(instanceType="huge")))
    name = patch({})["metadata"]["name"]
    plane.kube.delete(CLUSTERS, SHOP, name)
    patch({"metadata": {"finalizers": None}})
    assert plane.kube.get(CLUSTERS, SHOP, name) is None


def test_only_the_new_mistake_of_an_edit_is_named(stored):
    patch = stored(stanza(**MISTAKES))
    for change, words in (
        ({"sizing": "bigger"}, 'Parameter "sizing" must be "manual" or "auto", not "bigger".'),
        ({"onDrain": "go"}, 'Parameter "onDrain" must be "wait" or "replace", not "go".'),
        ({"shards": "c, z, y"}, 'Parameter "shards" names the unknown shard "y". The shards are a, b, c.'),
    ):
        assert refusal(patch, to(stanza(**MISTAKES | change))) == words


@pytest.mark.parametrize("key", MISTAKES)
def test_a_stanza_is_judged_whole_when_it_is_enabled_or_added(plane, stored, key):
    bad = stanza(**{key: MISTAKES[key]})
    plane.kube.create(CLUSTERS, cluster(SHOP, bad | {"enabled": False}), dry_run=True)
    patch = stored(stanza())
    patch(to(bad | {"enabled": False}))
    assert key in refusal(patch, to(bad))
    patch({"spec": {"plugins": None}})
    assert key in refusal(patch, to(bad))


def test_the_lack_of_a_template_is_refused_only_when_it_is_new(stored):
    patch = stored({"name": names.PLUGIN}, "other")
    patch(to(stanza(revision="2")))
    patch(to(stanza(template="pg")))
    assert refusal(patch, to({"name": names.PLUGIN})).startswith("No Nstance template")


def test_a_reinstalled_policy_follows_the_rules(plane):
    """With a ConfigMap for its rules, the API server would keep the old ones."""

    def is_allowed():
        return not on_create(plane, SHOP, {"instanceType": "huge"})

    plane.run_kubectl("delete", "-k", POLICY)
    wait_for(is_allowed, "the policies to end")
    plane.run_kubectl("apply", "-k", POLICY)
    await_both(plane)
    plane.kube.delete(PARAMETER_RULES, "", names.PARAMETER_RULES)
    wait_for(is_allowed, "the rules to end")
    publish(plane, rules_of(CONFIG))
    await_both(plane)


def test_without_our_crd_only_the_allow_lists_go_unjudged(plane):
    crd = ROOT / "manifests" / "crds" / "parameterrules.yaml"
    plane.run_kubectl("delete", "-k", POLICY)
    plane.run_kubectl("delete", "-f", crd)
    wait_for(lambda: not on_create(plane, SHOP, {"sizing": "big"}), "the policies to end")
    plane.run_kubectl("apply", "-k", POLICY)
    wait_for(lambda: on_create(plane, SHOP, {"sizing": "big"}), "the policy to take effect")
    assert not on_create(plane, SHOP, {"instanceType": "huge"})
    plane.run_kubectl("apply", "-f", crd)
    plane.run_kubectl("wait", "--for=condition=Established", "-f", crd)
    publish(plane, rules_of(CONFIG))
    await_both(plane)
