"""Kubernetes' text forms of times and quantities."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)([numkMGTPE]|[KMGTPE]i)?")
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("num kMGTPE", start=-3)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", start=1)},
}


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
