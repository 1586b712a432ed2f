"""PyYAML's safe loader, set up to read what kubectl reads and to keep the spelling of numbers.

It is on libyaml, of which kubectl's parser is a port. ruamel.yaml would refuse duplicate keys by itself, but
its Python parser also refuses a tab after a value, and its C parser `{address: host:8993}`.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import yaml
from yaml.composer import Composer

from cnpg_nstance.text.wording import quoted

# The keys and values that a file's aliases may add. Long text counts once for each 32 characters.
MAX_ALIASED = 200_000
_TAG = "tag:yaml.org,2002:"


class Unquoted(str):
    """A number or boolean as it was spelt: where text is meant, `1.10` must not become `1.1`."""

    value: bool | int | float

    def __new__(cls, spelling: str, value: bool | int | float) -> "Unquoted":
        self = super().__new__(cls, spelling)
        self.value = value
        return self


def spelt(spelling: str, convert: Callable[[], bool | int | float]) -> str:
    """What JSON cannot hold as a number stays text."""
    try:
        value = convert()
        return Unquoted(spelling, value) if math.isfinite(value) else spelling
    except (ValueError, OverflowError, LookupError):
        return spelling


def unique(pairs: Iterable[tuple[str, Any]], lines: Sequence[int] = ()) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            where = f"line {lines[len(mapping)] + 1}: " if lines else ""
            raise ValueError(f"{where}the key {quoted(key)} is given twice: keep one")
        mapping[key] = value
    return mapping


class Loader(Composer, yaml.CSafeLoader):
    """It composes in Python, where deep nesting raises RecursionError. In C it would crash the process."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._aliased = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again, and PyYAML does not
        if isinstance(event, yaml.ScalarEvent) and event.tag == "!":
            event.tag = _TAG + "str"  # as YAML says, where PyYAML would guess a type
        return super().compose_node(parent, index)

    def construct_document(self, node: Any) -> Any:
        self._size(node, {})
        return super().construct_document(node)

    def _size(self, node: Any, sizes: dict[int, int]) -> int:
        """With its aliases expanded. A node that was measured before is reached through one."""
        if id(node) in sizes:
            self._aliased += sizes[id(node)]
            if self._aliased > MAX_ALIASED:
                raise ValueError(f"has aliases that add more than {MAX_ALIASED:,} values")
        elif node.id == "scalar":
            sizes[id(node)] = 1 + len(node.value) // 32
        else:
            sizes[id(node)] = 0  # for an alias to it from within, which the library then refuses
            children = [each for pair in node.value for each in pair] if node.id == "mapping" else node.value
            sizes[id(node)] = 1 + sum(self._size(child, sizes) for child in children)
        return sizes[id(node)]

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
                return spelt(node.value, lambda: yaml.SafeLoader.yaml_constructors[node.tag](self, node))
            case "scalar", "int" | "float" | "bool" | "str" | "timestamp" | "merge" | "value":
                return node.value
        return self.construct_undefined(node)

    def _mapping(self, node: Any) -> dict[str, Any]:
        own = [(key, value) for key, value in node.value if key.tag != _TAG + "merge"]
        merges = [self.construct_object(value) for key, value in node.value if key.tag == _TAG + "merge"]
        bases = [base for each in merges for base in (each if isinstance(each, list) else [each])]
        if any(key.id != "scalar" for key, _ in own) or not all(isinstance(each, dict) for each in bases):
            raise ValueError(
                f"line {node.start_mark.line + 1}: a key must be text, and << can merge only mappings"
            )
        pairs = ((key.value, self.construct_object(value)) for key, value in own)
        return dict(ChainMap(unique(pairs, [key.start_mark.line for key, _ in own]), *bases))

    yaml_constructors = {None: _value}  # for every tag  # noqa: RUF012
