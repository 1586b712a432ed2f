"""The one place that reads people's YAML and JSON files."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from cnpg_nstance.errors import UserError
from cnpg_nstance.wording import quoted

MAX_BYTES = 4 << 20
MAX_DEPTH = 64
# Counted with aliases expanded, and long text as one value per `_TEXT_PER_VALUE` characters.
MAX_VALUES = 200_000
_TEXT_PER_VALUE = 32

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"holds more than {MAX_VALUES:,} values, with its aliases expanded"
_TAG = "tag:yaml.org,2002:"
_JSON_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|(?://|#)[^\n]*|/\*[\s\S]*?\*/|(/\*[\s\S]*)')
_JSON_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PASTING_MISHAPS = {
    "```": "remove the Markdown fence",
    "\u00a0": "replace the no-break space on this line or the one before with a space",
    "\t": "indent with spaces, not tabs",
}
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Unquoted(str):
    """A number or boolean as it was spelt: where text is meant, `1.10` must not become `1.1`."""

    value: bool | int | float

    def __new__(cls, spelling: str, value: bool | int | float) -> "Unquoted":
        self = super().__new__(cls, spelling)
        self.value = value
        return self


class _Refused(Exception):
    """Why a file cannot be read, as the end of a sentence."""


def read_documents(path: str | Path) -> list[Any]:
    """The non-empty documents of a file ("-" is standard input), with Lists unpacked.

    They hold only dict, list, None and str; numbers and booleans are `Unquoted`.
    """
    try:
        if str(path) == "-":
            content = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with open(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return parse_documents(content, source_name(path))


def source_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def parse_documents(content: bytes, source: str) -> list[Any]:
    """As `read_documents`; `source` is the name that messages give to the content."""
    try:
        if len(content) > MAX_BYTES:
            raise _Refused(f"is larger than {MAX_BYTES >> 20} MiB")
        documents = _parse(_decode(content))
        _check_limits(documents)
    except _Refused as refusal:
        raise UserError(f"{source}: {refusal}.") from None
    return list(_unpack_lists(documents))


def with_types(value: Any, is_text: Callable[[tuple[str, ...]], bool], keys: tuple[str, ...] = ()) -> Any:
    """Plain JSON data: each `Unquoted` becomes its value, unless the keys leading to it mean text."""
    if isinstance(value, dict):
        return {key: with_types(item, is_text, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [with_types(item, is_text, keys) for item in value]
    if isinstance(value, Unquoted):
        return str(value) if is_text(keys) else value.value
    return value


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise _Refused(f"line {line} is not {encoding.upper()} text: save the file as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves their byte order marks at the starts of lines, and DOS tools end with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def _parse(text: str) -> list[Any]:
    # JSON first: YAML parsers refuse some of it, such as surrogate pairs and one object after another.
    json_error = None
    bare = _JSON_STRING_OR_COMMENT.sub(lambda m: m[1] or m[2] or "\n" * m[0].count("\n"), text)
    if bare.lstrip().startswith(("{", "[")):
        try:
            return list(_json_documents(bare))
        except json.JSONDecodeError as error:
            json_error = f"line {error.lineno} is not valid JSON: {error.msg}"
        except RecursionError:
            raise _Refused(_TOO_DEEP) from None
    try:
        return _YamlReader(text).documents()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # the parser looks ahead, and may reach its own limit first
            raise _Refused(_TOO_DEEP) from None
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        around = "".join(text.split("\n")[max(line - 2, 0) : line])
        advice = next((f" ({fix})" for unseen, fix in _PASTING_MISHAPS.items() if unseen in around), "")
        raise _Refused(json_error or f"line {line} is not valid YAML: {error.problem}{advice}") from None
    except (yaml.YAMLError, UnicodeError):
        raise _Refused("holds control characters: it is not a YAML or JSON file") from None


def _json_documents(text: str) -> Iterator[Any]:
    def number(spelling: str) -> str:
        return _spelt(spelling, lambda: json.loads(spelling))

    decoder = json.JSONDecoder(
        object_pairs_hook=_json_object, parse_int=number, parse_float=number, parse_constant=str
    )
    position = 0
    while (space := _JSON_SPACE.match(text, position)) and space.end() < len(text):
        document, position = decoder.raw_decode(text, space.end())
        yield _spell_booleans(document)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _Refused(f"the key {quoted(key)} is given twice: keep one")
        mapping[key] = _spell_booleans(value)
    return mapping


def _spell_booleans(value: Any) -> Any:
    if isinstance(value, list):
        return [_spell_booleans(item) for item in value]
    return Unquoted(str(value).lower(), value) if isinstance(value, bool) else value


def _spelt(spelling: str, convert: Callable[[], bool | int | float]) -> str:
    """What JSON cannot hold as a number stays text."""
    try:
        value = convert()
        return Unquoted(spelling, value) if math.isfinite(value) else spelling
    except (ValueError, OverflowError, LookupError):
        return spelling


class _YamlReader:
    """Builds from the parser's events, since PyYAML's loaders forget spelling and have no limits."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=_YAML_LOADER)
        self._types: Any = yaml.SafeLoader("")
        self._anchors: dict[str, Any] = {}
        self._values = 0

    def documents(self) -> list[Any]:
        return [
            self._value(next(self._events), 1)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise _Refused(_TOO_MANY)

    def _value(self, event: Any, depth: int) -> Any:
        self._count(1)
        if depth > MAX_DEPTH:
            raise _Refused(_TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _at(event, f"the alias {quoted(str(event.anchor))} has no finished anchor before it")
            return self._anchors[event.anchor]
        if event.tag not in (None, "!") and not re.fullmatch(
            _TAG + "(str|int|float|bool|null|map|seq)", event.tag
        ):
            raise _at(event, f"the tag {quoted(event.tag)} is not supported; quote the value if it is text")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _scalar(self, event: Any) -> str | None:
        spelling: str = event.value
        tag = event.tag or self._types.resolve(yaml.ScalarNode, spelling, event.implicit)
        if tag == _TAG + "null":
            return None
        # Kubernetes reads 12:30 as text, where YAML 1.1 has a number in base 60.
        if tag in (_TAG + "int", _TAG + "float", _TAG + "bool") and ":" not in spelling:
            construct = self._types.yaml_constructors[tag]
            return _spelt(spelling, lambda: construct(self._types, yaml.ScalarNode(tag, spelling)))
        return spelling

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until_end():
            key = self._value(event, depth + 1)
            if isinstance(event, yaml.ScalarEvent):
                key = event.value
            if not isinstance(key, str):
                raise _at(event, "a key must be text")
            if key in own:
                raise _at(event, f"the key {quoted(key)} is given twice: keep one")
            value = self._value(next(self._events), depth + 1)
            if key != "<<" or getattr(event, "style", None):
                own[str(key)] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise _at(event, "<< can merge only mappings")
                self._count(1 + len(base))
                for name, item in base.items():
                    merged.setdefault(name, item)
        return merged | own


def _at(event: Any, problem: str) -> _Refused:
    return _Refused(f"line {event.start_mark.line + 1}: {problem}")


def _check_limits(documents: list[Any]) -> None:
    """Aliases are shared references until now, so a bomb is measured before anything expands it."""
    pending = [(documents, 0)]
    values = 0
    while pending:
        collection: Any
        collection, depth = pending.pop()
        if collection and depth >= MAX_DEPTH:
            raise _Refused(_TOO_DEEP)
        for item in (*collection, *collection.values()) if isinstance(collection, dict) else collection:
            values += 1
            if isinstance(item, str):
                values += len(item) // _TEXT_PER_VALUE
                if not item.isascii() and _SURROGATE.search(item):
                    raise _Refused(f"the text {quoted(item)} holds half of a surrogate pair")
            elif item is not None:
                pending.append((item, depth + 1))
            if values > MAX_VALUES:
                raise _Refused(_TOO_MANY)


def _unpack_lists(documents: list[Any]) -> Iterator[Any]:
    for document in documents:
        kind = document.get("kind") if isinstance(document, dict) else None
        if isinstance(document, list):
            yield from _unpack_lists(document)
        elif isinstance(kind, str) and kind.endswith("List") and isinstance(document.get("items"), list):
            # The API server leaves the kind off the items of a typed list, such as a PodList.
            header = {"apiVersion": document.get("apiVersion"), "kind": kind.removesuffix("List")}
            for item in _unpack_lists(document["items"]):
                yield header | item if isinstance(item, dict) and kind != "List" else item
        elif document is not None:
            yield document
