"""A folder in place of files, as `kubectl apply -f` takes one."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click

from cnpg_nstance.cli.output import warn
from cnpg_nstance.errors import UserError

_SUFFIXES = (".yaml", ".yml", ".json")

# For a shell's completion only: the readers say themselves what is wrong with a path.
PATH = click.Path(readable=False)

filename_option = partial(click.option, "-f", "--filename", metavar="FILE", multiple=True, type=PATH)
recursive_option = click.option("-R", "--recursive", is_flag=True, help="Also read a folder's subfolders.")


def files_in(paths: Sequence[str], *, recursive: bool) -> list[str]:
    """Each file once, however it was named."""
    found = [file for path in paths for file in _expanded(path, recursive=recursive)]
    first: dict[Path, str] = {}
    for file in found:
        first.setdefault(Path(file).absolute(), file)
    return list(first.values())


def _expanded(path: str, *, recursive: bool) -> list[str]:
    if path in ("", "-") or not (folder := Path(path)).is_dir():
        return [path]
    every = list(_manifests(folder))
    chosen = [str(file) for file in every if recursive or file.parent == folder]
    if not chosen:
        advice = "Add -R to read its subfolders." if every else "Name another folder, or the files."
        raise UserError(f"The folder {path} has no .yaml, .yml or .json file. {advice}")
    if len(chosen) < len(every):
        warn(f"The subfolders of {path} were not read. Add -R to read them")
    return chosen


def _manifests(folder: Path) -> Iterator[Path]:
    """Hidden ones are editors' and tools' own, such as those of .git."""
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.suffix.lower() in _SUFFIXES and not (is_hidden or file.is_dir()):
            yield file
