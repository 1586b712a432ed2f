import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cnpg_nstance.clusterapi.bootstrap import endpoint_of
from cnpg_nstance.clusterapi.objects import as_reason
from cnpg_nstance.clusterapi.plan.groups import cover_for, needed_upsert, spread
from cnpg_nstance.clusterapi.plan.machines import choose_shard
from cnpg_nstance.clusterapi.plan.pods import machine_name
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.nodes import Node
from cnpg_nstance.nstance.nodes import nodes_of
from cnpg_nstance.nstance.types import Group, GroupSettings
from tests.harness.shards import new_id

SEEDED = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("total", "sizes"), [(10, [4, 3, 3]), (5, [2, 2, 1]), (1, [1, 0, 0]), (0, [0, 0, 0])]
)
def test_the_remainder_goes_to_the_first_names(total, sizes):
    assert spread(total, "cabc", {}) == dict(zip("abc", sizes, strict=True))


@SEEDED
@given(st.integers(0, 50), st.integers(0, 50))
def test_an_even_pool_stays_even(before, after):
    assert spread(after, "abc", spread(before, "abc", {})) == spread(after, "abc", {})


@SEEDED
@given(st.fixed_dictionaries(dict.fromkeys("abcd", st.integers(0, 9))), st.integers(0, 50))
def test_scaling_moves_no_vm_between_shards(current, total):
    sizes = spread(total, "abcd", current)
    assert sum(sizes.values()) == total
    assert sum(abs(sizes[name] - current[name]) for name in sizes) == abs(total - sum(current.values()))


def test_no_vm_is_given_up_for_a_shard_that_has_yet_to_accept_the_group():
    current = {"a": 3, "b": 2, "c": 1}
    assert cover_for("c", spread(5, "abc", current), current) == current
    assert cover_for("c", spread(2, "abc", current), current) == {"a": 1, "b": 1, "c": 0}
    assert cover_for("", spread(5, "abc", current), current) == {"a": 2, "b": 2, "c": 1}


def test_an_upsert_carries_only_what_differs():
    group = Group("web", "base", 2, "small", "private", {"A": "1", "B": "2"}, actual_size=3)
    spec = {"size": 2, "template": "base", "subnetPool": "private", "vars": {"A": "1"}}
    assert needed_upsert(spec, group) is None
    assert needed_upsert(spec | {"instanceType": "large"}, group) == GroupSettings(
        size=2, instance_type="large"
    )
    assert needed_upsert({"size": 0}, None) == GroupSettings()


@pytest.mark.parametrize("provider_id", ["101", "aws:///zone/101", "gce://project/zone/101", "dev:///101"])
def test_every_form_of_provider_id_finds_its_node(provider_id):
    node = Node(Meta("host"), provider_id)
    assert nodes_of([Node(Meta("other"), "aws:///zone/1101"), node], new_id(), "101") == [node]


def test_a_reused_provider_id_does_not_find_another_instances_node():
    assert nodes_of([Node(Meta(new_id()), "101")], new_id(), "101") == []


def test_the_choice_of_shard_depends_only_on_the_name():
    chosen = [choose_shard("abc", f"default/vm-{n}") for n in range(30)]
    assert chosen == [choose_shard("cba", f"default/vm-{n}") for n in range(30)]
    assert set(chosen) == set("abc")


@pytest.mark.parametrize(
    ("text", "reason"), [("spot-terminating", "SpotTerminating"), ("", "X"), ("503 é!", "X")]
)
def test_a_shards_reason_fits_a_condition(text, reason):
    assert as_reason(text, "X") == reason


def test_long_pod_names_give_distinct_machine_names_that_fit_a_label():
    names = {machine_name("p" * 200 + end) for end in "ab"}
    assert [len(name) for name in names] == [63, 63]


def test_an_endpoint_needs_a_host():
    assert endpoint_of("https://localhost") == {"host": "localhost", "port": 443}
    assert endpoint_of("[::1]:6443") == {"host": "::1", "port": 6443}
    with pytest.raises(UserError, match="NSTANCE_CAPI_ENDPOINT"):
        endpoint_of("https://localhost:port")
