"""The one place that reads people's YAML and JSON files. The libraries parse, and this adds the limits."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from cnpg_nstance.errors import UserError
from cnpg_nstance.text.wording import quoted
from cnpg_nstance.text.yaml_loader import Loader, Unquoted, spelt, unique

MAX_BYTES = 64 << 20
MAX_DEPTH = 64
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_NOT_SPACE = re.compile(r"\S")


def read_documents(path: str | Path) -> list[Any]:
    """The non-empty documents of a file ("-" is standard input), with Lists unpacked.

    They hold only dict, list, None and str. Numbers and booleans are `Unquoted`.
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


def digest(documents: list[Any]) -> str:
    """The same for two files that differ only in comments and layout."""
    return hashlib.sha256(json.dumps(documents).encode()).hexdigest()[:16]


def parse_documents(content: bytes, source: str) -> list[Any]:
    """As `read_documents`. `source` is the name that messages give to the content."""
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"is larger than {MAX_BYTES >> 20} MiB")
        documents = _parse(content.decode(json.detect_encoding(content)))
        return list(_unpack_lists([_checked(document, 1) for document in documents]))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"line {line} is not {error.encoding.upper()} text: save the file as UTF-8"
    except UnicodeEncodeError as error:
        problem = f"the text {quoted(error.object)} holds half of a surrogate pair"
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        problem = f"line {line} does not parse: {error.reason}"
    except yaml.MarkedYAMLError as error:
        problem = _described(error)
    except RecursionError:
        problem = _TOO_DEEP
    except ValueError as error:
        problem = str(error)
    raise UserError(f"{source}: {problem}.")


def _parse(text: str) -> list[Any]:
    """As kubectl does. YAML would refuse some JSON: one object after another, and escaped emoji."""
    if text.lstrip().startswith(("{", "[")):
        try:
            return list(_json_values(text))
        except json.JSONDecodeError as error:
            if text.startswith(("//", "/*"), error.pos):  # YAML would take it for part of the next key
                raise ValueError(f"line {error.lineno} has a comment, which JSON does not allow") from None
    return list(
        yaml.load_all(text.replace("\n\ufeff", "\n"), Loader)
    )  # joining files leaves their byte order marks


def _json_values(text: str) -> Iterator[Any]:
    def number(spelling: str) -> str:
        return spelt(spelling, lambda: json.loads(spelling))

    decoder = json.JSONDecoder(
        object_pairs_hook=unique, parse_int=number, parse_float=number, parse_constant=str
    )
    position = 0
    while start := _NOT_SPACE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield value


def _described(error: Any) -> str:
    if "nesting depth" in error.problem:  # libyaml looks ahead, and may reach its own limit first
        return _TOO_DEEP
    mark, context = error.problem_mark, error.context_mark
    since = f", {error.context} from line {context.line + 1}" if context else ""
    hint = ". Indent with spaces, never tabs" if "cannot start any token" in error.problem else ""
    return f"line {mark.line + 1} does not parse: {error.problem} at column {mark.column + 1}{since}{hint}"


def _checked(value: Any, depth: int) -> Any:
    """A copy in which no two places share an alias."""
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, dict):
        return {_checked(key, depth): _checked(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_checked(item, depth + 1) for item in value]
    if isinstance(value, bool):  # JSON's, for which its parser has no hook
        return Unquoted(str(value).lower(), value)
    if isinstance(value, str):
        value.encode()  # raises for half of a surrogate pair, which JSON can spell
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
