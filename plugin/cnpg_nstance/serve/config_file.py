"""The config file of a running process, which may be missing or wrong when the process starts."""

from collections.abc import Mapping
from pathlib import Path

from cnpg_nstance.config.loader import read_config
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.text.documents import digest, read_documents, source_name


class ConfigFile:
    """The first valid content stays in use until the process ends."""

    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self._path, self._environ = path, environ
        self.config: Config | None = None
        self.digest = ""
        self.problem = ""  # why there is no config
        self._stamp = self._modified()
        self._changed = False
        self.load()

    def load(self) -> None:
        try:
            documents = read_documents(self._path)
            self.config = read_config(documents, source_name(self._path), self._environ)
        except UserError as error:
            self.problem = str(error)
        except Exception as error:  # not even a bug in reading it may stop the hooks
            self.problem = f"Cannot read {self._path}: {error!r}."
        else:
            self.digest, self.problem = digest(documents), ""

    def has_changed(self) -> bool:
        """Whether the file now says something else than the config in use."""
        if (stamp := self._modified()) != self._stamp:
            self._stamp = stamp
            try:
                self._changed = digest(read_documents(self._path)) != self.digest
            except UserError:
                self._changed = True
        return self._changed

    def _modified(self) -> tuple[int, ...]:
        try:
            found = self._path.stat()
        except OSError:
            return ()
        # A pipe can be read only once.
        return (found.st_ino, found.st_size, found.st_mtime_ns) if self._path.is_file() else ()
