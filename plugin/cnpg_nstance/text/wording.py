"""Pieces of messages, above all those that show someone else's text."""

import difflib
import json
from collections.abc import Iterable

_SHOWN = 80


def quoted(text: str) -> str:
    """A user's text, made short and free of control characters."""
    shown = json.dumps(text[:_SHOWN])
    return shown if len(text) <= _SHOWN else f"{shown}..."


def printable(text: str) -> str:
    """One line that cannot act on a terminal: line breaks, ESC and direction marks are shown as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid word that was most likely meant, whatever its case."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(word[:_SHOWN].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def listed(words: Iterable[str]) -> str:
    return ", ".join(words) or "none"
