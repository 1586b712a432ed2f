"""`make bench`: measures everything in docs/performance.md, and prints its table."""

import asyncio
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from bench import boots, hooks, scale
from bench.figures import Figure
from bench.rig import rig_in
from cnpg_nstance.errors import UserError

PARTS = ("hooks", "boots", "scale")


@contextmanager
def kept_on_failure() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="bench-"))
    try:
        yield folder
    except Exception as error:
        (folder / "traceback.txt").write_text(traceback.format_exc())
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        cause = error if isinstance(error, UserError) else repr(error)
        raise click.ClickException(
            f"{cause}\nThe logs, and the objects as they were, are in {folder}."
        ) from None
    except KeyboardInterrupt:
        shutil.rmtree(folder)
        raise
    shutil.rmtree(folder)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--clusters", type=click.IntRange(10), default=1000, show_default=True)
@click.option("--settled-seconds", default=120.0, show_default=True)
@click.option(
    "--chart", "chart_file", type=click.Path(path_type=Path), help="Draw the boot times into this SVG file."
)
def main(parts: tuple[str, ...], clusters: int, settled_seconds: float, chart_file: Path | None) -> None:
    """Measure all PARTS, or the named ones. Use an idle machine."""

    async def on_rig(part: str, folder: Path) -> list[Figure]:
        async with rig_in(folder) as rig:
            if part == "scale":
                return await scale.measure(rig, clusters, settled_seconds)
            return await hooks.measure(rig) + await scale.measure_delays(rig)

    click.echo("| Measure | Result | Target | |\n|---|---|---|---|")
    for part in parts or PARTS:
        with kept_on_failure() as folder:
            if part == "boots":
                figures, times = boots.measure(folder)
                if chart_file:
                    chart_file.write_text(boots.draw(times))
            else:
                figures = asyncio.run(on_rig(part, folder))
        for each in figures:
            click.echo(each)


if __name__ == "__main__":
    main()
