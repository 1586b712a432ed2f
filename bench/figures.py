"""One row of results, and the small statistics behind them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    measure: str
    result: str
    target: str = ""
    met: bool = True

    def __str__(self) -> str:
        """As a row of a table."""
        verdict = "" if not self.target else "met" if self.met else "**missed**"
        return f"| {self.measure} | {self.result} | {self.target} | {verdict} |"


def percentile(samples: Sequence[float], share: float) -> float:
    ordered = sorted(samples)
    return ordered[min(int(len(ordered) * share), len(ordered) - 1)]


def resident_mb(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def softirq_seconds() -> float:
    """Of the whole machine. The kernel's keepalives are counted there, and not for any process."""
    return int(Path("/proc/stat").read_text().split()[7]) / os.sysconf("SC_CLK_TCK")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
