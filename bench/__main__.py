"""`make bench`: measures everything in docs/performance.md, and prints its table."""

import asyncio
import tempfile
from pathlib import Path

import click

from bench import boots, hooks, scale
from bench.figures import Figure
from bench.rig import rig_in

PARTS = ("hooks", "boots", "scale")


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
        with tempfile.TemporaryDirectory(prefix="bench-") as folder:
            if part == "boots":
                figures, times = boots.measure(Path(folder))
                if chart_file:
                    chart_file.write_text(boots.draw(times))
            else:
                figures = asyncio.run(on_rig(part, Path(folder)))
        for each in figures:
            click.echo(each)


if __name__ == "__main__":
    main()
