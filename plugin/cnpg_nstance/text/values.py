"""The text forms of times, durations and quantities."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)([numkMGTPE]|[KMGTPE]i)?")
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("num kMGTPE", start=-3)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", start=1)},
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?"
_UNIT = "ms|s|m|h|d"


def parse_duration(text: str) -> float:
    """In seconds, from a bare number of them or a form such as 1h30m. Raises ValueError."""
    if not re.fullmatch(f"{_NUMBER}|(?:{_NUMBER}(?:{_UNIT}))+", text):
        raise ValueError("no duration")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(f"({_NUMBER})({_UNIT}|)", text))


def parse_time(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def format_time(seconds: float, *, micro: bool = False) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ" if micro else "%Y-%m-%dT%H:%M:%SZ")


@lru_cache(maxsize=1024)
def parse_quantity(quantity: str | int | float) -> int:
    """In thousandths, so that sums are exact. The API server has checked the form."""
    match = _QUANTITY.fullmatch(str(quantity))
    return int(Decimal(match[1]) * _FACTORS[match[2] or " "] * 1000) if match else 0


def format_bytes(count: int) -> str:
    """As a quantity, in the largest binary unit that is exact."""
    units = ((f"{suffix}i", 1024**power) for power, suffix in reversed(list(enumerate("KMGTP", start=1))))
    return next((f"{count // size}{unit}" for unit, size in units if count % size == 0), str(count))
