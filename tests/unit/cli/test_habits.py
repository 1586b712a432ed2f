"""What users of kubectl expect of a command: folders, -o, --context and completion."""

import json
import subprocess
import sys
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner

from cnpg_nstance import names
from cnpg_nstance.cli import main
from cnpg_nstance.cli.output import addressed
from cnpg_nstance.kube.transport import default_namespace

PROGRAMS = Path(sys.executable).parent


def cluster(name, **parameters):
    stanza = {"name": names.PLUGIN, "parameters": parameters}
    return json.dumps({"kind": "Cluster", "metadata": {"name": name}, "spec": {"plugins": [stanza]}})


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(main, words, catch_exceptions=False)


@pytest.fixture
def folder(tmp_path):
    for name, text in {
        "a.yaml": cluster("a"),
        "b.YML": cluster("b"),
        "c.json": cluster("c"),
        "README.md": "# Not: [YAML",
        ".#a.yaml": "an editor's: [",
        ".git/x.yaml": "git's: [",
        "shop.yaml/d.yaml": cluster("d", instancetype="x"),
    }.items():
        (path := tmp_path / "clusters" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return "clusters"


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    """No context is current, and nothing listens at its server."""
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "u", "user": {"token": "t"}}],
        "contexts": [
            {"name": name, "context": {"cluster": "c", "user": "u", "namespace": f"in-{name}"}}
            for name in ("prod", "staging")
        ],
    }
    (path := tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("KUBECONFIG", str(path))
    return path


def test_a_folder_stands_for_its_manifests_and_says_what_it_leaves_out(run, folder):
    flat = run("check", folder, f"./{folder}/a.yaml")
    assert (flat.exit_code, "3 Clusters" in flat.stdout, "Add -R" in flat.stderr) == (0, True, True)
    deep = run("check", "-R", "-f", folder)
    assert (deep.exit_code, "4 Clusters" in deep.stdout, "Add -R" in deep.stderr) == (1, True, False)
    assert "clusters/shop.yaml/d.yaml: Cluster default/d" in deep.stderr


@pytest.mark.parametrize("words", [("check",), ("plan", "-f")])
def test_a_folder_without_manifests_is_refused(run, folder, tmp_path, words):
    (tmp_path / "empty").mkdir()
    for path, advice in ((".", "Add -R"), ("empty", "another folder")):
        result = run(*words, path)
        assert (result.exit_code, advice in result.stderr) == (1, True)


def test_the_config_is_one_file_and_may_lie_among_the_clusters(run, folder, tmp_path):
    assert run("check", folder, "--config", folder).exit_code == 1
    shards = {"a": dict.fromkeys(("registration_addr", "operator_addr"), "127.0.0.1:1")}
    config = {"cluster_id": "c", "tenant": "t", "shards": shards, "defaults": {"template": "postgres"}}
    (tmp_path / folder / "config.yaml").write_text(json.dumps(config))
    result = run("check", folder, "--config", f"./{folder}/config.yaml")
    assert (result.exit_code, "3 Clusters and 1 config" in result.stdout) == (0, True)


def test_json_and_yaml_hold_the_same(run, folder):
    as_json, as_yaml = (run("check", "-R", folder, "-o", form) for form in ("json", "yaml"))
    found = json.loads(as_json.stdout)
    assert (as_json.exit_code, as_yaml.exit_code, found["clusters"], len(found["faults"])) == (1, 1, 4, 1)
    assert yaml.safe_load(as_yaml.stdout) == found


@pytest.mark.parametrize("name", ["status", "wait", "plan", "replace", "evacuate", "doctor"])
def test_every_command_for_kubernetes_takes_the_same_flags(run, name):
    assert all(flag in run(name, "--help").stdout for flag in ("--context", "--kubeconfig", "json|yaml|wide"))


def test_a_context_chooses_the_server_and_the_namespace(run, kubeconfig):
    assert default_namespace(None, "staging") == "in-staging"
    for words in (("status", "--context", "prod"), ("--context=prod", "-n", "shop", "status")):
        assert "cannot reach Kubernetes at https://127.0.0.1:1" in run(*words).stderr
    assert run("--context=prod", "shard", "groups", "--help").exit_code == 0
    unknown = run("status", "--context", "prd")
    assert (unknown.exit_code, 'no context "prd"' in unknown.stderr) == (1, True)
    assert "prod, staging" in unknown.stderr
    assert "no current context" in run("status").stderr


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("`cnpg-nstance replace db-1 --now`", "`cnpg-nstance --context 'a b' replace db-1 --now`"),
        ("Run: kubectl delete pod db-1", "Run: kubectl --context 'a b' delete pod db-1"),
        ("`kubectl cnpg promote db db-2`", "`kubectl cnpg --context 'a b' promote db db-2`"),
        (
            "kubectl exec deployment/cnpg-nstance -- cnpg-nstance doctor",
            "kubectl --context 'a b' exec deployment/cnpg-nstance -- cnpg-nstance doctor",
        ),
        ("`cnpg-nstance check x`", "`cnpg-nstance check x`"),
    ],
)
def test_a_suggested_command_goes_to_the_same_kubernetes_cluster(said, shown):
    with click.Context(main) as context:
        assert addressed(said) == said
        context.meta["--context"] = "a b"
        assert addressed(said) == shown


@pytest.mark.parametrize("words", [(), ("db", "-A"), ("db", "--all")])
def test_wait_needs_a_cluster_or_all_of_them(run, words):
    result = run("wait", *words)
    assert (result.exit_code, "Either name a CLUSTER" in result.stderr) == (2, True)


def test_bash_completes_commands_and_contexts(kubeconfig):
    script = """
        source <(cnpg-nstance completion bash)
        try() {
            COMP_WORDS=(cnpg-nstance "$@"); COMP_CWORD=$#; COMPREPLY=()
            _cnpg_nstance_completion cnpg-nstance
        }
        try eva; echo "${COMPREPLY[@]}"
        try status --context st; echo "${COMPREPLY[@]}"
        try wait --context prod ""; echo "[${COMPREPLY[@]}]"
    """
    env = {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "KUBECONFIG": str(kubeconfig)}
    result = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["evacuate", "staging", "[]"], "")


def test_the_programs_that_kubectl_looks_for():
    def output(program, *words):
        return subprocess.run([PROGRAMS / program, *words], capture_output=True, text=True, check=True).stdout

    assert output("kubectl-cnpg_nstance", "wait", "-h").startswith("Usage: kubectl cnpg-nstance wait")
    assert output("kubectl_complete-cnpg_nstance", "status", "--outd").split() == ["--outdated", ":4"]
    assert output("kubectl_complete-cnpg_nstance", "plan", "-f", "").split() == [":0"]
