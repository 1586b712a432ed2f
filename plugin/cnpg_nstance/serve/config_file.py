"""The config file of a running process, which may be missing or wrong, and may change."""

from collections.abc import Callable, Mapping
from pathlib import Path

from cnpg_nstance.config.loader import read_config
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.text.documents import digest, read_documents, source_name


class ConfigFile:
    """The last valid content stays in force."""

    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self._path, self._environ = path, environ
        self.config: Config | None = None
        self.digest = ""  # of that config
        self.problem = ""  # what is wrong with the file
        # Elsewhere, as in the sandbox, the file has nothing to do with the ConfigMap.
        self.is_in_a_pod = "KUBERNETES_SERVICE_HOST" in environ
        self._read = self._seen = self._stamp()
        self._load(lambda config: "")

    @property
    def refusal(self) -> str:
        """The problem, if an earlier config is in force."""
        return self.problem if self.config else ""

    def is_unread(self) -> bool:
        return self._stamp() != self._read

    def poll(self, objection: Callable[[Config], str] = lambda config: "") -> None:
        """Reads a changed file once two polls have found it the same.

        The first half of a config can be valid by itself, so one that is being written is not read.
        """
        before, self._seen = self._seen, self._stamp()
        if self._seen == before and (self._seen != self._read or self.config is None):
            self._read = self._seen
            self._load(objection)

    def _load(self, objection: Callable[[Config], str]) -> None:
        try:
            documents = read_documents(self._path)
            config = read_config(documents, source_name(self._path), self._environ)
        except UserError as error:
            self.problem = str(error)
        except Exception as error:  # not even a bug in reading it may stop the hooks
            self.problem = f"Cannot read {self._path}: {error!r}."
        else:
            self.problem = objection(config)
            if not self.problem and (found := digest(documents)) != self.digest:
                self.config, self.digest = config, found

    def _stamp(self) -> tuple[int, ...]:
        try:
            found = self._path.stat()
        except OSError:
            return ()
        # A pipe can be read only once, so it never counts as changed.
        return (found.st_ino, found.st_size, found.st_ctime_ns) if self._path.is_file() else (0,)
