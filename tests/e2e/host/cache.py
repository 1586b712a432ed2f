"""Folders that are built once, and named after what they were built from."""

import hashlib
import shutil
import subprocess
import sys

from cnpg_nstance.errors import UserError
from cnpg_nstance.sandbox.tools import cache_folder

CACHE = cache_folder() / "e2e"
BUILT = CACHE / "built"
_used = set()


def once(name, inputs, build):
    """The folder that `build(folder)` fills. `inputs` are strings or bytes: a change builds it again."""
    digest = hashlib.sha256()
    for each in inputs:
        digest.update(hashlib.sha256(each if isinstance(each, bytes) else str(each).encode()).digest())
    folder = BUILT / f"{name}-{digest.hexdigest()[:12]}"
    _used.add(folder)
    if not folder.exists():
        print(f"Preparing {name} (once)", file=sys.stderr, flush=True)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        build(partial)
        partial.rename(folder)
    return folder


def drop_unused():
    """Each change to the plugin makes new images, which would fill the disk."""
    for folder in set(BUILT.iterdir()) - _used:
        shutil.rmtree(folder)


def run(*argv, **options):
    """Returns what the program printed."""
    argv = [str(each) for each in argv]
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    if result.returncode:
        tail = "\n".join((result.stdout + result.stderr).splitlines()[-15:])
        raise UserError(f"`{' '.join(argv)[:300]}` failed:\n{tail}")
    return result.stdout
