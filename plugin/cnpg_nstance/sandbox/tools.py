"""Programs from conda-forge, fetched once into the user's cache."""

import asyncio
import fcntl
import hashlib
import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cnpg_nstance.errors import UserError

KUBERNETES = ("etcd==3.4.16", "kubernetes-server==1.34.3", "kubernetes-client==1.34.3")
MISSING_EXTRA = "The sandbox needs its extra packages. In the repository, run: pip install '.[sandbox]'"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cnpg-nstance"


def fetch(*specs: str) -> Path:
    """Returns the folder that holds the programs of these conda packages. Offline once cached."""
    cache = cache_folder()
    digest = hashlib.sha256(" ".join([platform.machine(), *sorted(specs)]).encode()).hexdigest()[:12]
    prefix = cache / f"tools-{digest}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                # A thread of its own, since the caller may be running an event loop.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, _install(specs, prefix, cache)).result()
                complete.touch()
    except OSError as error:
        raise UserError(
            f"Cannot write to {cache}: {error}. Set XDG_CACHE_HOME to a folder of yours."
        ) from None
    return prefix / "bin"


async def _install(specs: tuple[str, ...], prefix: Path, cache: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise UserError(MISSING_EXTRA) from None
    try:
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=True)
    except Exception as error:  # rattler's errors share no base class
        raise UserError(
            f"Cannot fetch {', '.join(specs)} from conda-forge: {error}\n"
            "The first run needs access to conda.anaconda.org; later ones work offline."
        ) from None
