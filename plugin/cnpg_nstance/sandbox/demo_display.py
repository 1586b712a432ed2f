"""How the demo shows its VMs: a live table on a terminal, and a line for each change elsewhere."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from cnpg_nstance.postgres.standing.rows import Row
from cnpg_nstance.text.tables import table

_COLUMNS = ("INSTANCE", "ROLE", "VM", "TYPE", "ZONE", "PHASE", "REASON")
_WIDTHS = (8, 7, 8, 5, 6, 12, 0)
_COLOURS = {"Ready": "green", "Releasing": "dim", "Hibernated": "blue", "Draining": "red"}


class Display:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False)
        self._live: Live | None = None
        self._shown: list[tuple[str, ...]] = []
        self._started = time.monotonic()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style, soft_wrap=True)

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        self.say(f"\n{title}", "bold")
        self._started = time.monotonic()
        if not self._console.is_interactive:
            yield
            return
        with Live(console=self._console, auto_refresh=False) as self._live:
            yield

    def done(self, outcome: str) -> None:
        self.say(f"Done in {time.monotonic() - self._started:.1f} s: {outcome}", "green")

    def show(self, rows: Sequence[Row]) -> None:
        # Ids start alike, with their time.
        lines = [(r.instance, r.role, r.vm[-8:], r.type, r.zone, r.phase, r.reason) for r in rows]
        if self._live:
            styles = ("dim", *(_COLOURS.get(row.phase, "yellow") for row in rows))
            self._live.update(Text("\n").join(map(Text, table(_COLUMNS, lines), styles)), refresh=True)
        else:
            for line in lines:
                if line not in self._shown:
                    cells = "  ".join(map(str.ljust, (cell or "-" for cell in line), _WIDTHS))
                    self.say(f"  {time.monotonic() - self._started:5.1f} s  {cells}")
        self._shown = list(lines)
