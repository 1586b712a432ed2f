import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cnpg_nstance import names
from cnpg_nstance.cnpg.parameters import ParameterError, Parameters, parse_parameters
from cnpg_nstance.config.model import Allow, Config, Defaults, ShardConfig

SHARD = ShardConfig("127.0.0.1:1", "127.0.0.1:2", "zone")
CONFIG = Config(
    "prod",
    "db",
    {"a": SHARD, "b": SHARD},
    defaults=Defaults(template="postgres", instance_type="small", vars={"DISK": "gp3"}),
    allow=Allow(templates=("fast",), instance_types=("large",), vars=("DISK",)),
)


def test_every_parameter():
    raw = {
        "template": "fast",
        "instanceType": " large ",
        "subnetPool": "private",
        "shards": " b , a,b, ",
        "vars.DISK": "type=io2,iops:3000",
        "revision": "March; $(any) text ü",
        "rebuildReplicas": "True",
    }
    assert parse_parameters(raw, CONFIG) == Parameters(
        "fast", "large", "private", ("b", "a"), {"DISK": "type=io2,iops:3000"}, "March; $(any) text ü", True
    )


def test_defaults_are_not_merged_in():
    assert parse_parameters({}, CONFIG) == Parameters()


def test_the_default_may_be_named_without_being_listed():
    assert parse_parameters({"instanceType": "small"}, CONFIG).instance_type == "small"


@pytest.mark.parametrize(
    ("raw", "named"),
    [
        ({"instance_type": "large"}, ['"instance_type"', '"instanceType"']),
        ({"Templat": "fast"}, ['"Templat"', '"template"']),
        ({"var.DISK": "x"}, ['"vars.DISK"']),
        ({"shards": "a,c"}, ['"c"', "a, b"]),
        ({"template": "other"}, ["allow.templates", "fast"]),
        ({"instanceType": "huge"}, ["allow.instance_types", "large"]),
        ({"vars.OTHER": "x"}, ["allow.vars", "OTHER"]),
        ({"vars.DISK": "a b"}, ["vars.DISK", '" "']),
        ({"vars.DISK": "a\n"}, ["vars.DISK", r'"\n"']),
        ({"vars.DISK": "é"}, ["vars.DISK"]),
        ({"vars.": "x"}, ["variable name"]),
        ({"vars.A-B": "x"}, ["variable name"]),
        ({f"vars.{names.TAINT_VARIABLE}": "x"}, ["reserved"]),
        ({"subnetPool": "a;b"}, ["subnetPool", '";"']),
        ({"rebuildReplicas": "yes"}, ["rebuildReplicas", '"true"']),
        ({"revision": "x" * 1025}, ["revision", "1024"]),
    ],
)
def test_a_refusal_names_cause_and_fix(raw, named):
    with pytest.raises(ParameterError) as refusal:
        parse_parameters(raw, CONFIG)
    assert [part for part in named if part not in str(refusal.value)] == []


def test_a_template_must_come_from_somewhere():
    with pytest.raises(ParameterError, match=r"defaults\.template"):
        parse_parameters({}, replace(CONFIG, defaults=Defaults()))


def test_without_a_config_only_the_form_is_checked():
    assert parse_parameters({"shards": "z", "vars.ANY": "1"}, None) == Parameters(
        shards=("z",), vars={"ANY": "1"}
    )
    with pytest.raises(ParameterError):
        parse_parameters({"vars.ANY": "`"}, None)


KEYS = st.sampled_from(["template", "instanceType", "subnetPool", "shards", "rebuildReplicas", "vars.DISK"])


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.dictionaries(KEYS | st.text(), st.text() | st.text("ab1.,$ \n"), max_size=2),
    st.sampled_from([CONFIG, None]),
)
def test_any_input_is_refused_in_one_short_line_or_is_safe_for_a_shell(raw, config):
    try:
        parsed = parse_parameters(raw, config)
    except ParameterError as error:
        message = str(error)
    else:
        message = ""
        reaching_the_vm = [parsed.template, parsed.instance_type, parsed.subnet_pool, *parsed.vars.values()]
        assert re.fullmatch(r"[A-Za-z0-9._:/=,@+-]*", "".join([*reaching_the_vm, *parsed.vars]))
    assert message.isprintable()
    assert len(message) < 2500
