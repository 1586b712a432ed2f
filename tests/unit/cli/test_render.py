import json

import jsonpatch
import pytest
import yaml
from click.testing import CliRunner

from cnpg_nstance import names
from cnpg_nstance.cli import main
from tests.harness.hooks import UID, cluster, job, pod, pod_spec


@pytest.fixture
def render(tmp_path):
    def run(of, target, *flags):
        paths = [tmp_path / "cluster.yaml", tmp_path / "object.yaml"]
        for path, content in zip(paths, (of, target), strict=True):
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        return CliRunner().invoke(main, ["render", *map(str, paths), *flags], catch_exceptions=False)

    return run


@pytest.mark.parametrize("target", [pod(), job()])
def test_it_pins_and_gates_once(render, target):
    result = json.loads(render(cluster(), target).stdout)
    assert pod_spec(result)["nodeSelector"][names.NODE_CLUSTER_LABEL] == UID
    assert pod_spec(result)["schedulingGates"] == [{"name": names.GATE}]
    assert jsonpatch.apply_patch(target, render(cluster(), target, "--patch").stdout) == result
    assert json.loads(render(cluster(), result, "--patch").stdout) == []


def test_it_finds_its_objects_among_others(render):
    neighbour = cluster() | {"metadata": {"name": "other", "uid": "other"}}
    namesake = cluster() | {"apiVersion": "cluster.x-k8s.io/v1beta2"}
    everything = [{"kind": "Secret"}, neighbour, namesake, cluster(), pod()]
    expected = json.loads(render(cluster(), pod()).stdout)
    for text in (yaml.safe_dump_all(everything), yaml.safe_dump({"kind": "List", "items": everything})):
        assert json.loads(render(f"# all\n---\n{text}", text).stdout) == expected
        assert json.loads(CliRunner().invoke(main, ["render", "-", "-"], input=text).stdout) == expected


def test_numbers_and_booleans_where_text_is_meant(render):
    of = cluster({"revision": 1.5, "rebuildReplicas": True})
    target = yaml.safe_dump(pod(nodeSelector={"v": "V"}, priority=5, hostPID=False)).replace(
        "v: V", "v: 1.10"
    )
    spec = json.loads(render(of, target).stdout)["spec"]
    assert (spec["nodeSelector"]["v"], spec["priority"], spec["hostPID"]) == ("1.10", 5, False)


def test_a_cluster_that_is_not_created_yet(render):
    of = cluster() | {"metadata": {"name": "ledger"}}
    assert "UID" in render(of, pod()).stderr
    owned = pod()
    owned["metadata"]["ownerReferences"] = [{"kind": "Cluster", "uid": UID}]
    assert UID in render(of, owned, "--patch").stdout


def test_without_the_stanza_nothing_changes(render):
    result = render(cluster(plugins=[]), pod())
    assert json.loads(result.stdout) == pod()
    assert names.PLUGIN in result.stderr


@pytest.mark.parametrize(
    ("of", "target", "named"),
    [
        (pod(), cluster(), ["object.yaml", "v1 Cluster ledger", "CLUSTER, then OBJECT"]),
        (cluster(), [pod(), job()], ["object.yaml", "ledger-1-join"]),
        (cluster(), pod(tolerations="all"), ["object.yaml", "tolerations"]),
        (cluster({"shard": "a"}), pod(), ["cluster.yaml", '"shards"']),
        ("", pod(), ["cluster.yaml"]),
    ],
)
def test_refusals(render, of, target, named):
    result = render(of, target)
    assert (result.exit_code, result.stdout) == (1, "")
    assert [part for part in named if part not in result.stderr] == []


def test_a_config_adds_its_checks(render, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "cluster_id: c\ntenant: t\nshards: {a: {registration_addr: 127.0.0.1:1, operator_addr: 127.0.0.1:2}}"
    )
    of = cluster({"template": "pg", "vars.DISK": "big"})
    assert render(of, pod()).exit_code == 0
    assert "allow.vars" in render(of, pod(), "--config", str(config)).stderr
