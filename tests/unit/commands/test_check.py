"""`check`, and what `plan` refuses before it contacts anything."""

import json

import pytest
import yaml
from click.testing import CliRunner

from cnpg_nstance import names
from cnpg_nstance.cli import main

SHARD = {"registration_addr": "127.0.0.1:1", "operator_addr": "127.0.0.1:1"}
CONFIG = {
    "cluster_id": "prod",
    "tenant": "databases",
    "shards": {"a": SHARD},
    "defaults": {"template": "postgres"},
    "namespaces": {"dev-*": {"allow": {"instance_types": ["small"]}}},
}


def cluster(name="db", namespace=None, spec=None, **parameters):
    return {
        "apiVersion": "postgresql.cnpg.io/v1",
        "kind": "Cluster",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"plugins": [{"name": names.PLUGIN, "parameters": parameters}], **(spec or {})},
    }


def config_map(name, config):
    return {"kind": "ConfigMap", "metadata": {"name": name}, "data": {"config.yaml": yaml.safe_dump(config)}}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, stdin=None, **files):
        for name, documents in files.items():
            text = yaml.safe_dump_all(documents, sort_keys=False)
            (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)

    return run


def test_other_kinds_and_other_programs_configs_are_skipped(run):
    namesake = cluster(typo="1") | {"apiVersion": "cluster.x-k8s.io/v1beta2"}
    catalog = {"apiVersion": "postgresql.cnpg.io/v1", "kind": "ClusterImageCatalog"}
    items = [
        catalog,
        {"kind": "ClusterRole"},
        config_map("app", {"port": 1}),
        namesake,
        cluster(),
        config_map("c", CONFIG),
    ]
    result = run("check", "-", stdin=json.dumps({"kind": "List", "items": items}))
    assert (result.exit_code, result.output) == (0, "Checked 1 Cluster and 1 config: all is valid.\n")


def test_every_fault_is_named_with_its_file_and_cluster(run):
    one = [
        cluster("a", instanceTyp="x", moveStrategy="fast", shards="b"),
        cluster("b", spec={"instances": "3"}),
    ]
    result = run("check", "one", "missing", "two", one=one, two=[CONFIG, cluster("c", onDrain="no")])
    assert result.exit_code == 1
    expected = [
        ("Cannot read missing", ""),
        ("one: Cluster default/a", "instanceTyp"),
        ("one: Cluster default/a", "moveStrategy"),
        ("one: Cluster default/a", "unknown shard"),
        ("one: Cluster default/b", "spec.instances"),
        ("two: Cluster default/c", "onDrain"),
    ]
    for line, (start, word) in zip(result.stderr.splitlines(), expected, strict=True):
        assert (line.startswith(start), word in line) == (True, True), line


@pytest.mark.parametrize(
    ("namespace", "flags", "allowed"),
    [("dev-1", (), False), ("prod", ("-n", "dev-1"), True), (None, ("-n", "dev-1"), False), (None, (), True)],
)
def test_the_team_is_that_of_the_manifests_namespace(run, namespace, flags, allowed):
    manifest = cluster(namespace=namespace, instanceType="large")
    result = run("check", "db", "--config", "config", *flags, db=[manifest], config=[CONFIG])
    assert (result.exit_code, "namespaces.dev-*.allow" in result.stderr) == (int(not allowed), not allowed)


def test_a_template_is_needed_from_one_side(run):
    clusters = [cluster("a", template="postgres", instanceType="large"), cluster("b", instanceType="large")]
    result = run("check", "all", all=[CONFIG | {"defaults": None}, *clusters])
    assert [line.split(": ")[1:3] for line in result.stderr.splitlines()] == [
        ["Cluster default/b", "No Nstance template"]
    ]


def test_each_section_of_a_config_has_its_say(run):
    broken = CONFIG | {"limits": {"machines": "many"}, "timeout": {}, "templates": {"a": {"max_age": "old"}}}
    result = run("check", "config", config=[config_map("cnpg-nstance-config", broken)])
    keys = [line.split()[1] for line in result.stderr.splitlines()]
    assert (result.exit_code, keys) == (1, ["limits.machines", "templates.a.max_age", "timeout"])


@pytest.mark.parametrize(
    ("first", "second", "hidden"),
    [("*", "dev", True), ("d*", "dev-[ab]*", True), ("dev-?", "dev-*", False), ("dev", "dev*", False)],
)
def test_a_hidden_team_is_a_warning(run, first, second, hidden):
    result = run("check", "config", config=[CONFIG | {"namespaces": {first: {}, second: {}}}])
    assert (result.exit_code, "never applies" in result.stderr) == (0, hidden)


@pytest.mark.parametrize("kind", ["cluster", "Postgres", "\uff23\uff4c\uff55\uff53\uff54\uff45\uff52"])
def test_a_cluster_of_a_mistyped_kind_is_refused_and_not_skipped(run, kind):
    result = run("check", "all", all=[cluster() | {"kind": kind}, CONFIG])
    assert (result.exit_code, "It needs kind: Cluster" in result.output) == (1, True)


def test_slips_that_are_no_fault_of_a_parameter_are_warnings(run):
    misspelt = cluster(
        spec={"plugins": [{"name": "cnpg.nstance.io"}, {"name": "barman-cloud.cloudnative-pg.io"}]}
    )
    result = run("check", "all", all=[misspelt, CONFIG | {"templates": {"postgress": {"revision": "2"}}}])
    assert (result.exit_code, result.stderr.count("Warning"), "all is valid" in result.output) == (
        0,
        2,
        False,
    )


STANZA = {"name": names.PLUGIN}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (cluster(rebuildReplicas=True), 'write "true"'),
        (cluster(revision=2), 'write "2"'),
        (
            cluster() | {"metadata": {"name": "db", "annotations": {names.PAUSE_ANNOTATION: True}}},
            "annotation",
        ),
        (cluster(spec={"plugins": [STANZA | {"parameter": {"revision": "2"}}]}), "did you mean parameters"),
        (cluster(spec={"plugins": [STANZA | {"instanceType": "large"}]}), "go under `parameters`"),
        (cluster(spec={"parameters": {"revision": "2"}}), "indent it"),
        (cluster(spec={"plugins": [STANZA, STANZA]}), "twice"),
        (cluster() | {"spec": {}, "plugins": [STANZA]}, 'under "plugins"'),
        (cluster() | {"spec": {"postgresql": {"plugins": [STANZA]}}}, 'under "spec.postgresql.plugins"'),
        (cluster() | {"spec": {"plugin": STANZA}}, 'under "spec.plugin"'),
        (cluster(spec={"instances": 1000}), "more than 100"),
    ],
)
def test_what_kubernetes_or_the_plugin_would_not_take_is_a_fault(run, document, words):
    result = run("check", "db", db=[document])
    assert (result.exit_code, [words in line for line in result.stderr.splitlines()]) == (1, [True])


def test_a_cluster_as_kubectl_prints_it_is_valid(run):
    assert run("check", "db", db=[cluster() | {"status": {"pluginStatus": [STANZA]}}]).exit_code == 0


@pytest.mark.parametrize(
    ("limits", "rule"),
    [
        ({"limits": {"machines": 7}}, "need 8 VMs, but limits.machines is 7"),
        ({"limits": {"machines_per_namespace": 3}}, "dev-a need 4 VMs"),
        (
            {"namespaces": {"dev-*": {"limits": {"machines": 5}}}},
            "6 VMs, but namespaces.dev-*.limits.machines",
        ),
        ({"limits": {"machines": 8, "machines_per_namespace": 4}}, None),
        (
            {
                "limits": {"machines_per_namespace": 2},
                "namespaces": {"dev-*": {"limits": {"machines_per_namespace": 4}}},
            },
            None,
        ),
    ],
)
def test_the_clusters_count_together_against_each_limit(run, limits, rule):
    places = (
        ("a", "dev-a"),
        ("a", "dev-a"),
        ("b", "dev-a"),
        ("a", "dev-b"),
        ("a", "prod"),
        ("asleep", "prod"),
    )
    clusters = [cluster(*place, spec={"instances": 2}) for place in places]
    clusters[-1]["metadata"]["annotations"] = {"cnpg.io/hibernation": "on"}
    result = run("check", "all", all=[CONFIG | limits, *clusters])
    assert (result.exit_code, [rule in line for line in result.stderr.splitlines()]) == (
        (1, [True]) if rule else (0, [])
    )


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": None},
        {"spec": []},
        {"kind": "cluster"},
        {"apiVersion": "postgres.cnpg.io/v1"},
        {"spec": {"instances": 0}},
        {"spec": {"affinity": "none"}},
        {"spec": {"resources": {"requests": "much"}}},
        {"spec": {"plugins": [{"name": names.PLUGIN, "parameters": {"vars": {"A": "b"}}}]}},
        {"metadata": {"name": "\x1b[2J\n"}, "spec": None},
    ],
)
def test_a_malformed_cluster_is_one_line(run, change):
    result = run("check", "db", db=[cluster() | change])
    assert (result.exit_code, len(result.stderr.splitlines()), "\x1b" in result.stderr) == (1, 1, False)


def test_plan_needs_a_cluster_or_a_config(run):
    result = run("plan", "-f", "other", "--kubeconfig", "none", other=[{"kind": "Secret"}])
    assert (result.exit_code, "neither a Cluster" in result.stderr) == (1, True)
