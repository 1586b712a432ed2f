"""JSON merge patches (RFC 7386)."""

from typing import Any

from cnpg_nstance.kube.resources import Json


def merge_patch(old: Json, new: Json) -> Json:
    """What turns `old` into `new`, where None stands for an absent field.

    A field that is in neither stays as it is stored, such as one that a later release added.
    """
    patch: Json = {}
    for name in {**old, **new}:
        was, wanted = old.get(name), new.get(name)
        if isinstance(was, dict) and isinstance(wanted, dict):
            if inner := merge_patch(was, wanted):
                patch[name] = inner
        elif was != wanted:
            patch[name] = wanted
    return patch


def merged(base: Any, patch: Any) -> Any:
    """The result of applying the patch. None removes a field, and a list is taken whole."""
    if not isinstance(patch, dict):
        return patch
    result = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result
