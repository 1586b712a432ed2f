import json
import textwrap

import pytest
import yaml

from cnpg_nstance.config.loader import load_config
from cnpg_nstance.config.model import Allow, Config, Defaults, Environment, Limits, ShardConfig, Timeouts
from cnpg_nstance.errors import UserError

STOCK = """\
cluster_id: 007
tenant: no
shards:
  a:
    registration_addr: 127.0.0.1:8992
    operator_addr: "[::1]:8993"
"""
EXPECTED = Config("007", "no", {"a": ShardConfig("127.0.0.1:8992", "[::1]:8993", "a")})
CONFIGMAP = "kind: ConfigMap\ndata:\n  config.yaml: |\n" + textwrap.indent(STOCK, "    ")


@pytest.fixture
def load(tmp_path):
    def load(content, environ=None, **options):
        path = tmp_path / "my.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, environ or {}, **options)

    return load


@pytest.mark.parametrize(
    "content",
    [
        STOCK,
        STOCK.replace("\n", " # note\r\n").encode("utf-8-sig"),
        STOCK.encode("utf-16"),
        STOCK.replace("\n", "\r").encode("utf-16-be"),
        STOCK.replace("tenant: no", "tenant: ' no '\nstreams: AUTO\ntimeouts: {node_join: ''}"),
        f"# top\n---\n{STOCK}---\n# nothing\n",
        STOCK.replace("shards:", "---\nshards:"),
        f"kind: Namespace\n---\n{STOCK}",
        STOCK + "defaults:\nallow:\nlimits: {}\n",
        STOCK + "sleep:\n  enabled: true\n  inactivity: 30m\n  activity_windows: {https: 5m}\n",
        CONFIGMAP,
        json.dumps({"kind": "List", "items": [yaml.safe_load(CONFIGMAP)]}, indent="\t"),
    ],
)
def test_the_stock_file_however_it_was_saved(load, content):
    assert load(content) == EXPECTED


def test_every_addition(load):
    config = load(f"""{STOCK}    zone: 1.10
    mode: groups
streams: never
defaults: {{template: pg, instance_type: small, subnetPool: db, vars: {{VERSION: 1.10, ON: yes, EMPTY: }}}}
allow: {{templates: [], instance_types: [small, 2], vars: [VERSION]}}
timeouts: {{node_join: 1h1m0.5s, volume_detach: 45}}
limits: {{machines: "100", machines_per_namespace: 0, concurrent_moves: 1}}
""")
    assert config == Config(
        "007",
        "no",
        {"a": ShardConfig("127.0.0.1:8992", "[::1]:8993", "1.10", "groups")},
        "never",
        Defaults("pg", "small", "db", {"VERSION": "1.10", "ON": "yes", "EMPTY": ""}),
        Allow((), ("small", "2"), ("VERSION",)),
        Timeouts(3660.5, 45),
        Limits(100, 0, 1),
    )


def test_the_keys_for_clouds_and_storage(load):
    config = load(f"""{STOCK}    zone_id: use1-az1
    spot_notice: 1m30s
storage: {{on_vms: [a.example], not_on_vms: [driver.longhorn.io]}}
node_labels: {{example.com/tier: 1.10, db: }}
""")
    assert (config.shards["a"].zone_id, config.shards["a"].spot_notice) == ("use1-az1", 90)
    assert list(map(config.storage.is_on_vms, ("a.example", "driver.longhorn.io"))) == [True, False]
    assert config.node_labels == {"example.com/tier": "1.10", "db": ""}
    assert load(STOCK + "node_labels: {}").node_labels == {}
    assert load(STOCK + "node_labels:").node_labels == {"node-role.kubernetes.io/postgres": ""}


def test_environment(load):
    assert load(STOCK, {"NSTANCE_NAMESPACE": ""}, namespace="own").environment == Environment("own")
    environ = {"NSTANCE_NAMESPACE": "set", "NSTANCE_CERT_SECRET": "mine"}
    assert load(STOCK, environ, namespace="own").environment == Environment("set", cert_secret="mine")
    with pytest.raises(UserError, match="NSTANCE_KEY_SECRET"):
        load(STOCK, {"NSTANCE_KEY_SECRET": "a/b"})


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", ["cluster_id"]),
        ("just words", ["cluster_id"]),
        (STOCK + "tenant: other\n", ["line 7", "tenant"]),
        (STOCK + "---\ntenant: other\n", ["tenant"]),
        (STOCK + "limit: {}\n", ["limit ", "limits?"]),
        (STOCK + "limit:\n", ["limits?"]),
        (STOCK.replace("tenant:", "tenent:"), ["tenent", "tenant?"]),
        (STOCK + "allow: {templates: ''}\n", ["allow.templates", "list"]),
        (STOCK + "    zoen: a\n", ["shards.a.zoen", "zone?"]),
        (STOCK.replace("tenant: no", ""), ["tenant", "required"]),
        (STOCK.replace("tenant: no", "tenant: [a]"), ["tenant"]),
        (STOCK.replace("  a:", "  Zone_A:"), ["shards.Zone_A", "lower-case"]),
        (STOCK.split("  a:")[0], ["shards"]),
        *(
            (STOCK.replace("127.0.0.1:8992", address), ["shards.a.registration_addr", "HOST:PORT"])
            for address in (
                "127.0.0.1",
                "8992",
                ":8992",
                "127.0.0.1:0",
                "127.0.0.1:65536",
                "https://127.0.0.1:1",
            )
        ),
        (STOCK + "    spot_notice: soon\n", ["shards.a.spot_notice", "90s"]),
        (STOCK + "storage: {on_vms: [a], not_on_vms: [a]}\n", ["storage", "keep one"]),
        (STOCK + "node_labels: {a b: c}\n", ["node_labels", "label's key"]),
        (STOCK + "node_labels: {a: b c}\n", ["node_labels.a", "label's value"]),
        (STOCK + "node_labels: [a]\n", ["node_labels", "mapping"]),
        (STOCK + "node_labels: {topology.kubernetes.io/zone: a}\n", ["node_labels", "remove it"]),
        (STOCK + "    mode: group\n", ["shards.a.mode", "instances, groups"]),
        (STOCK + "defaults: {instanceType: a, instance_type: b}\n", ["instanceType", "instance_type"]),
        (STOCK + "defaults: {vars: {A: a b}}\n", ["defaults.vars.A", "shell"]),
        (STOCK + "allow: {vars: [CNPG_NSTANCE_TAINT]}\n", ["allow.vars", "reserved"]),
        (STOCK + "allow: {templates: pg}\n", ["allow.templates", "list"]),
        *(
            (STOCK + f"timeouts: {{node_join: {bad}}}\n", ["timeouts.node_join"])
            for bad in ("0", "-5s", "1d")
        ),
        *(
            (STOCK + f"limits: {{machines: {bad}}}\n", ["limits.machines"])
            for bad in ("-1", "1.5", "true", "1.000")
        ),
    ],
)
def test_a_refusal_names_the_file_and_the_key(load, content, named):
    with pytest.raises(UserError) as refusal:
        load(content)
    assert [part for part in ["my.yaml", *named] if part not in str(refusal.value)] == []


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"absent\.yaml"):
        load_config(tmp_path / "absent.yaml", {})
