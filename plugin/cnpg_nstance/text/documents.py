"""The one place that reads people's YAML and JSON files. The libraries parse; we add limits."""

import hashlib
import io
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer

from cnpg_nstance.errors import UserError
from cnpg_nstance.text.wording import quoted

MAX_BYTES = 4 << 20
MAX_DEPTH = 64
# Counted with aliases expanded, and long text as one value per `_TEXT_PER_VALUE` characters.
MAX_VALUES = 200_000
_TEXT_PER_VALUE = 32

_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_TAG = "tag:yaml.org,2002:"
_COMMENT = r"(?://|#)[^\n]*|/\*[\s\S]*?\*/"
# Comments and trailing commas, which editors allow. Strings and an unclosed comment are captured, to stay.
_JSON_EXTRAS = re.compile(rf'("(?:[^"\\\n]|\\.)*+"?)|{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[]}}])|(/\*[\s\S]*)')
_NOT_SPACE = re.compile(r"\S")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Where Kubernetes means text, whatever a value looks like.
_TEXT_MAPS = {"labels", "annotations", "nodeSelector", "matchLabels", "parameters", "volumeAttributes"}
_QUANTITY_MAPS = {"requests", "limits", "overhead"}
_TEXT_FIELDS = {"name", "namespace", "uid", "key", "value", "values", "command", "args", "image", "hostname"}
_TEXT_FIELDS |= {"resourceVersion", "claimName", "secretName", "serviceAccountName", "nodeName", "subPath"}


class Unquoted(str):
    """A number or boolean as it was spelt: where text is meant, `1.10` must not become `1.1`."""

    value: bool | int | float

    def __new__(cls, spelling: str, value: bool | int | float) -> "Unquoted":
        self = super().__new__(cls, spelling)
        self.value = value
        return self


class _Refused(Exception):
    """Why a file cannot be read, as the end of a sentence."""


class _Budget:
    """Counts values, so that reading stops as soon as there are too many."""

    def __init__(self) -> None:
        self._left = MAX_VALUES

    def spend(self, values: int = 1) -> None:
        self._left -= values
        if self._left < 0:
            raise _Refused(f"holds more than {MAX_VALUES:,} values, with its aliases expanded")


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


def digest(documents: list[Any]) -> str:
    """The same for two files that differ only in comments and layout."""
    return hashlib.sha256(json.dumps(documents).encode()).hexdigest()[:16]


def source_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def parse_documents(content: bytes, source: str) -> list[Any]:
    """As `read_documents`; `source` is the name that messages give to the content."""
    try:
        if len(content) > MAX_BYTES:
            raise _Refused(f"is larger than {MAX_BYTES >> 20} MiB")
        budget = _Budget()
        documents = [_expand(document, 1, budget) for document in _parse(_decode(content))]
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


def as_object(document: dict[str, Any]) -> dict[str, Any]:
    """With the types that Kubernetes would give its values."""
    typed: dict[str, Any] = with_types(document, _is_text)
    return typed


def _is_text(keys: tuple[str, ...]) -> bool:
    if len(keys) > 1 and keys[-2] in _TEXT_MAPS | _QUANTITY_MAPS:
        return True
    return keys[-1] in _TEXT_FIELDS


def _decode(content: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _Refused(f"line {line} is not {error.encoding.upper()} text: save the file as UTF-8") from None
    # Joining files leaves their byte order marks at the starts of lines, and DOS tools end with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def _parse(text: str) -> list[Any]:
    # JSON first, since YAML refuses some of it: // comments, surrogate pairs, one object after another.
    errors = []
    bare = _JSON_EXTRAS.sub(lambda m: m[1] or m[2] or "\n" * m[0].count("\n"), text)
    if bare.lstrip().startswith(("{", "[")):
        try:
            return list(_json_documents(bare))
        except json.JSONDecodeError as error:
            errors.append((error.lineno, f"JSON: {error.msg.removesuffix(' at')} at column {error.colno}"))
        except RecursionError:
            raise _Refused(_TOO_DEEP) from None
    try:
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # the parser looks ahead, and may reach its own limit first
            raise _Refused(_TOO_DEEP) from None
        mark: Any = error.problem_mark
        context = f", {error.context} from line {_line(error.context_mark)}" if error.context_mark else ""
        found = text[mark.index : mark.index + 1]  # quoted, since a tab is hard to see
        place = f"column {mark.column + 1} ({quoted(found) if found else 'the end'})"
        errors.append((_line(mark), f"YAML: {error.problem} at {place}{context}"))
    except yaml.reader.ReaderError as error:
        errors.append((text.encode().count(b"\n", 0, error.position) + 1, f"YAML: {error.reason}"))
    # The file is in the language whose parser got further.
    line, problem = max(errors, key=lambda each: each[0])
    raise _Refused(f"line {line} is not valid {problem}")


def _json_documents(text: str) -> Iterator[Any]:
    budget = _Budget()

    def number(spelling: str) -> str:
        budget.spend()
        return _spelt(spelling, lambda: json.loads(spelling))

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        budget.spend()
        found: dict[str, Any] = {}
        for key, value in pairs:
            _add_once(found, key, value)
        return found

    decoder = json.JSONDecoder(
        object_pairs_hook=mapping, parse_int=number, parse_float=number, parse_constant=str
    )
    position = 0
    while start := _NOT_SPACE.search(text, position):
        document, position = decoder.raw_decode(text, start.start())
        if not isinstance(document, dict):
            budget.spend()
        yield document


class _Loader(Composer, yaml.CSafeLoader):
    """PyYAML's safe loader, with limits, without duplicate keys, and keeping the spelling of scalars.

    It composes in Python, since the C composer cannot be stopped at a limit.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._budget = _Budget()
        self._depth = 0

    def compose_document(self) -> Any:
        anchors = self.anchors
        node = super().compose_document()
        self.anchors = anchors  # a later document may use them
        return node

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._budget.spend()
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _Refused(_TOO_DEEP)
        event: Any = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again; PyYAML does not
        if isinstance(event, yaml.ScalarEvent) and event.tag == "!":
            event.tag = _TAG + "str"  # as YAML says; PyYAML would guess a type
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: Any) -> Any:
        """Keeps the constructed nodes, so that an alias costs nothing until `_expand` counts it."""
        return self.construct_object(node)

    def _value(self, node: Any) -> Any:
        match node.id, node.tag.removeprefix(_TAG):
            case "mapping", "map":
                return self._mapping(node)
            case "sequence", "seq":
                return [self.construct_object(item) for item in node.value]
            case "scalar", "null":
                return None
            # Kubernetes reads 12:30 as text, where YAML 1.1 has a number in base 60.
            case "scalar", "int" | "float" | "bool" if ":" not in node.value:
                return _spelt(node.value, lambda: yaml.SafeLoader.yaml_constructors[node.tag](self, node))
            case "scalar", "int" | "float" | "bool" | "str" | "timestamp" | "merge" | "value":
                return node.value
        return self.construct_undefined(node)

    def _mapping(self, node: Any) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            where, value = f"line {_line(key.start_mark)}: ", self.construct_object(item)
            if isinstance(self.construct_object(key), dict | list):
                raise _Refused(f"{where}a key must be text")
            if key.tag != _TAG + "merge":
                _add_once(own, key.value, value, where)
                continue
            # Not PyYAML's merge, which drops all but the last << of a mapping without a word.
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise _Refused(f"{where}<< can merge only mappings")
                self._budget.spend(1 + len(base))
                for name, inherited in base.items():
                    merged.setdefault(name, inherited)
        return merged | own

    yaml_constructors: ClassVar[dict[Any, Any]] = {None: _value}  # for every tag


def _line(mark: Any) -> int:
    return int(mark.line) + 1


def _add_once(mapping: dict[str, Any], key: str, value: Any, where: str = "") -> None:
    if key in mapping:
        raise _Refused(f"{where}the key {quoted(key)} is given twice: keep one")
    mapping[key] = value


def _spelt(spelling: str, convert: Callable[[], bool | int | float]) -> str:
    """What JSON cannot hold as a number stays text."""
    try:
        value = convert()
        return Unquoted(spelling, value) if math.isfinite(value) else spelling
    except (ValueError, OverflowError, LookupError):
        return spelling


def _expand(value: Any, depth: int, budget: _Budget) -> Any:
    """A copy within the limits, in which no two places share an alias."""
    if depth > MAX_DEPTH:
        raise _Refused(_TOO_DEEP)
    budget.spend()
    if isinstance(value, dict):
        return {_expand(k, depth + 1, budget): _expand(v, depth + 1, budget) for k, v in value.items()}
    if isinstance(value, list):
        return [_expand(item, depth + 1, budget) for item in value]
    if isinstance(value, bool):  # JSON's, for which its parser has no hook
        return Unquoted(str(value).lower(), value)
    if isinstance(value, str):
        budget.spend(len(value) // _TEXT_PER_VALUE)
        if _SURROGATE.search(value):
            raise _Refused(f"the text {quoted(value)} holds half of a surrogate pair")
    return value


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
