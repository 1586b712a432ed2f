"""Giving the numbers and booleans of a document their types, except where text is meant."""

from collections.abc import Callable
from typing import Any

from cnpg_nstance.text.yaml_loader import Unquoted

# Where Kubernetes means text, whatever a value looks like.
_TEXT_MAPS = {"labels", "annotations", "nodeSelector", "matchLabels", "parameters", "volumeAttributes"}
_TEXT_MAPS |= {"requests", "limits", "overhead"}
_TEXT_FIELDS = {"name", "namespace", "uid", "key", "value", "values", "command", "args", "image", "hostname"}
_TEXT_FIELDS |= {"resourceVersion", "claimName", "secretName", "serviceAccountName", "nodeName", "subPath"}


def with_types(value: Any, is_text: Callable[[tuple[str, ...]], bool], keys: tuple[str, ...] = ()) -> Any:
    """Plain JSON data: each `Unquoted` becomes its value, unless the keys leading to it mean text."""
    if isinstance(value, dict):
        return {str(key): with_types(item, is_text, (*keys, key)) for key, item in value.items()}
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
    return keys[-1] in _TEXT_FIELDS or (len(keys) > 1 and keys[-2] in _TEXT_MAPS)
