"""`cnpg-nstance certs`."""

from pathlib import Path

import click

from cnpg_nstance.certificates import generate_certificates


@click.group("certs")
def command() -> None:
    """Make the certificates that CloudNativePG and the plugin show each other."""


@command.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace the keys and certificates that are there.")
def generate(directory: Path, force: bool) -> None:
    """Write self-signed DIR/{server,client}/tls.{crt,key}, valid for ten years."""
    files = generate_certificates(directory, overwrite=force)
    for path in (files.server_cert, files.server_key, files.client_cert, files.client_key):
        click.echo(path)
