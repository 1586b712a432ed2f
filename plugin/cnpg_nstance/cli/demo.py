"""`cnpg-nstance demo`."""

import click


@click.command("demo")
def command() -> None:
    """Take a Cluster through its whole life, in a sandbox that is removed afterwards."""
    from cnpg_nstance.sandbox import demo  # imported here, so that --help stays quick

    if not demo.run():
        click.echo("Interrupted. The sandbox is removed.", err=True)
        raise SystemExit(130)
