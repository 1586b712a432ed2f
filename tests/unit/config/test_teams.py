"""The config's keys for a fleet, and the parameters that they bear on."""

import pytest

from cnpg_nstance.cnpg.parameters import ParameterError, parse_parameters
from cnpg_nstance.config.loader import load_config
from cnpg_nstance.config.model import Template
from cnpg_nstance.errors import UserError

BASE = """\
cluster_id: a
tenant: a
shards:
  a: {registration_addr: "127.0.0.1:1", operator_addr: "127.0.0.1:2", cordoned: True}
  b: {registration_addr: "127.0.0.1:1", operator_addr: "127.0.0.1:2"}
"""
FLEET = f"""{BASE}
templates:
  pg: {{revision: 2027-01-15, max_age: 1d12h}}
  other:
defaults:
  template: pg
  vars: {{A: 1, B: 1}}
  pausePoolers: true
  maintenance_window: Sun 02:00-06:00
  fallbackTypes: [medium, large]
allow: {{subnet_pools: [private], instance_types: [large]}}
namespaces:
  dev-*:
    defaults: {{vars: {{B: 2}}, pausePoolers: false, onDrain: Replace, fallbackTypes: []}}
    allow: {{instance_types: [small], shards: [b]}}
    limits: {{machines: 4}}
  "*":
    defaults: {{fallbackTypes: "tiny, small"}}
  prod:
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (path := tmp_path / "config.yaml").write_text(text)
        return load_config(path, {})

    return load


def test_a_team_overrides_key_by_key_and_the_first_match_wins(load):
    config = load(FLEET)
    assert config.templates == {"pg": Template("2027-01-15", 36 * 3600), "other": Template()}
    assert [shard.cordoned for shard in config.shards.values()] == [True, False]
    assert config.defaults.fallback_types == ("medium", "large")
    dev, prod = config.team_of("dev-a"), config.team_of("prod")
    assert (dev.defaults.vars, dev.defaults.pause_poolers) == ({"A": "1", "B": "2"}, False)
    assert (dev.defaults.on_drain, dev.defaults.fallback_types, dev.limits) == (
        "replace",
        (),
        {"machines": 4},
    )
    assert (dev.defaults.maintenance_window.text, dev.allow.subnet_pools) == ("Sun 02:00-06:00", ("private",))
    assert (prod.glob, prod.defaults.fallback_types, prod.defaults.pause_poolers) == (
        "*",
        ("tiny", "small"),
        True,
    )


@pytest.mark.parametrize(
    ("namespace", "raw", "named"),
    [
        (
            "dev-a",
            {"instanceType": "large"},
            'be "large".* namespaces.dev-\\*.allow.instance_types .*lists small',
        ),
        ("dev-a", {"fallbackTypes": "small,large"}, '"fallbackTypes" may not be "large"'),
        ("dev-a", {"shards": "a,b"}, 'be "a".* namespaces.dev-\\*.allow.shards .*lists b'),
        ("dev-a", {"subnetPool": "public"}, "to allow.subnet_pools .*lists private"),
        ("prod", {"instanceType": "huge"}, "to allow.instance_types .*lists large"),
        ("prod", {"onDrain": "move"}, '"wait" or "replace"'),
        ("prod", {"maintenanceWindow": "Sundays"}, "maintenanceWindow.* as in"),
        ("prod", {"fallbackTypes": "tiny small"}, "commas"),
        ("prod", {"fallbackTypes": "$(reboot)"}, "root shell"),
        ("prod", {"fallbackTypes": ",".join("abcdefghi")}, "more than 8"),
    ],
)
def test_a_refusal_names_the_rule_and_its_value(load, namespace, raw, named):
    with pytest.raises(ParameterError, match=named):
        parse_parameters(raw, load(FLEET), namespace)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("templates: {pg: {max_age: monthly}}", "templates.pg.max_age .*30d"),
        ("templates: {pg: {max_age: 30}}", "templates.pg.max_age .*unit"),
        ("templates: {pg: {maxAge: 1d}}", "did you mean max_age"),
        ("defaults: {maintenanceWindow: Sun 2-6}", "defaults.maintenanceWindow .* as in"),
        ("allow: {shards: [c]}", "allow.shards .*a, b"),
        ("allow: {shards: []}", "at least one"),
        ("namespaces: {Dev: {}}", "lower case"),
        ("namespaces: {dev: {timeouts: {}}}", "defaults, allow, limits"),
        ("namespaces: {dev: {limits: {machines: many}}}", "namespaces.dev.limits.machines"),
        ("namespaces: {dev: {defaults: {onDrain: yes}}}", "namespaces.dev.defaults.onDrain .*wait, replace"),
    ],
)
def test_a_bad_key_is_refused_by_its_path(load, text, named):
    with pytest.raises(UserError, match=named):
        load(f"{BASE}{text}\n")
