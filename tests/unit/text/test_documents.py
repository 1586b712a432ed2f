import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from cnpg_nstance.errors import UserError
from cnpg_nstance.text.documents import MAX_BYTES, MAX_DEPTH, parse_documents
from cnpg_nstance.text.typed import with_types

FUZZ = settings(derandomize=True, max_examples=300, deadline=None, database=None)
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(50))


def parse(content, text=False):
    content = content.encode() if isinstance(content, str) else content
    return with_types(parse_documents(content, "in.yaml"), lambda keys: text)


def test_spelling_is_kept_where_text_is_meant():
    content = "[1.10, 0644, yes, 1_000, 2026-03-01, 12:30, .inf, '7', !!str 8]"
    assert parse(content, text=True) == [
        "1.10",
        "0644",
        "yes",
        "1_000",
        "2026-03-01",
        "12:30",
        ".inf",
        "7",
        "8",
    ]
    assert parse(content) == [1.1, 0o644, True, 1000, "2026-03-01", "12:30", ".inf", "7", "8"]
    assert parse("[! 1, ! ~]") == ["1", "~"]
    assert parse('{"a": [1.10, true, 1e3]}', text=True) == [{"a": ["1.10", "true", "1e3"]}]


def test_anchors_and_merges():
    assert parse("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}")[0]["b"] == {"x": 1, "y": 3}
    anchors = "a: &a {x: 1}\nb: &b {<<: *a, x: 2, y: 2}\n"
    for merges in ("<<: [*a, *b]", "<<: *a, <<: *b"):
        assert parse(f"{anchors}c: {{{merges}}}")[0]["c"] == {"x": 1, "y": 2}
    assert parse("a: [&n 1, *n, &n 2, *n]") == [{"a": [1, 1, 2, 2]}]


@pytest.mark.parametrize(
    "content",
    [
        "kind: Pod\napiVersion: v1\n---\n---\nkind: Pod\napiVersion: v1\n...\n",
        '{"kind": "Pod", "apiVersion": "v1"}\n{"kind": "Pod", "apiVersion": "v1"}',
        '{"kind": "Pod", "apiVersion": "v1",}\n---\n{"kind": "Pod", "apiVersion": "v1"}',
        '[{"kind": "Pod", "apiVersion": "v1", # last\n}, {"kind": "Pod", "apiVersion": "v1"},]',
        "kind:\tPod\t# tabs\napiVersion: v1\t\n---\n\ufeff{kind: Pod, apiVersion: v1}",
        '{"kind": "PodList", "apiVersion": "v1", "items": [{}, {}]}',
    ],
)
def test_several_documents(content):
    assert parse(content) == [{"kind": "Pod", "apiVersion": "v1"}] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[" * 1_000_000, "levels deep"),
        ("a: " + "[" * 1_000_000, "levels deep"),
        ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "levels deep"),
        (BOMB, "aliases"),
        ("a: &a " + "x" * 100_000 + "\nb: [" + "*a," * 1000 + "]", "aliases"),
        ("a: &a [*a]", "line 1.*recursive"),
        ('{"a": 1, "a": 2}', '"a" is given twice'),
        ("a: !!python/name:os.getcwd", "tag"),
        ("? [a]\n: b", "key"),
        ("é😀:\n\tb: 1", r"line 2.*cannot start any token at column 1.*tabs"),
        ("a:\u00a01\nb: 2", "line 2.*mapping values are not allowed"),
        ("```yaml\na: 1\n```", "line 1.*cannot start any token"),
        ('{"a": 1\n"b": 2}', "line 2.*expected ',' or '}'"),
        ('{"a": 1, /* b */ "c": 2}', "line 1 has a comment"),
        ('{"a": "\\ud800"}', "surrogate"),
        ("a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}", 'line 2.*"y" is given twice'),
        (MERGE_BOMB, "aliases"),
        (b"a: 1\nb: caf\xe9", "line 2.*UTF-8"),
        ("a: é\nb: c\x01", "line 2.*control characters"),
        ("a: 'open\nb: 1\n", "line 3.*quoted scalar from line 1"),
        ("{a: 1,\nb: [}", "line 2 does not parse"),
        ("a: 1\nb: {c: 1,\n  'c': 2}", 'line 3.*"c" is given twice'),
        ("a: {<<: 1}", "line 1.*merge"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_refusals(content, cause):
    with pytest.raises(UserError, match=rf"in\.yaml: .*{cause}"):
        parse(content)


def test_the_size_limit_admits_a_fleet_as_kubectl_prints_it():
    # As large as a Cluster with its defaults, status and managed fields.
    cluster = {"kind": "Cluster", "status": {f"field{n}": f"a value of some length, {n}" for n in range(600)}}
    printed = json.dumps({"kind": "List", "items": [cluster] * 1000}, indent=4).encode()
    assert len(printed) > 30 << 20
    assert parse_documents(printed, "in.json") == [cluster] * 1000
    with pytest.raises(UserError, match="larger than 64 MiB"):
        parse(b" " * (MAX_BYTES + 1))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(["// a", "/* b */", "# c", "<<"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@FUZZ
@given(VALUES, st.sampled_from([json.dumps, yaml.safe_dump]), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_what_was_written_is_read(value, dump, encoding):
    assert parse(dump({"value": value}).replace("\n", "\r\n").encode(encoding)) == [{"value": value}]


TOKENS = [
    *"[]{}:,\"'\\#|>?\n\t a1",
    "- ",
    ": ",
    "&a ",
    "*a",
    "<<",
    "---\n",
    "!!int ",
    "!!bool ",
    "0x_",
    "\\ud800",
]


@FUZZ
@given(st.binary() | st.lists(st.sampled_from(TOKENS)).map("".join))
def test_anything_is_refused_or_is_json_data(content):
    try:
        documents = parse(content)
    except UserError:
        return
    assert json.loads(json.dumps(documents, ensure_ascii=False, allow_nan=False).encode()) == documents
