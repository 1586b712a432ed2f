"""Tables, as every command prints them."""

from collections.abc import Iterable, Sequence

from cnpg_nstance.text.wording import printable


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Plain columns that are never cut short, so that ids can be copied and lines searched."""
    cells = [["-" if each in ("", None) else printable(str(each)) for each in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
