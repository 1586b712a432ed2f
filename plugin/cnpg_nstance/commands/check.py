"""What `check` finds in Cluster manifests and configs, without contacting anything."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from cnpg_nstance.cnpg.cluster import Cluster
from cnpg_nstance.commands import manifests
from cnpg_nstance.config.loader import BadConfig, config_among, read_config
from cnpg_nstance.config.model import Config
from cnpg_nstance.config.templates import misspelling, misspelt_templates
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.text.documents import read_documents, source_name
from cnpg_nstance.text.wording import quoted


class Check:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self.warnings: list[str] = []
        self.clusters: list[tuple[str, Json]] = []  # each with the name of its file
        self.valid: dict[tuple[str, str], Cluster] = {}  # those that could be read
        self.configs: dict[str, Config | None] = {}  # by file; None if it has a fault

    def read(self, file: str, *, is_config: bool) -> None:
        source = source_name(file)
        try:
            documents = read_documents(file)
        except UserError as error:
            self.faults.append(str(error))
            return
        self.clusters += ((source, each) for each in manifests.clusters_among(documents))
        if (found := config_among(documents)) or is_config:
            self.configs[file] = self._config(found or documents, source)
        elif not documents:
            self.warnings.append(f"{source} is empty.")
        elif not all(isinstance(each, dict) and "kind" in each for each in documents):
            self.warnings.append(f"{source}: skipped a document that has no kind, and is not the config.")

    def config_for_clusters(self, named: str | None) -> Config | None:
        if not named and len(self.configs) > 1 and self.clusters:
            self.faults.append("The files hold several configs. Name the Clusters' own with --config.")
            return None
        return self.configs.get(named) if named else next(iter(self.configs.values()), None)

    def cluster(self, source: str, document: Json, config: Config | None, namespace: str) -> None:
        where = f"{source}: {manifests.title_of(document, namespace)}"
        try:
            manifest = manifests.read_manifest(document, namespace)
        except UserError as error:
            self.faults.append(f"{where}: {error}")
            return
        cluster = manifests.as_cluster(manifest)
        self.valid[cluster.meta.namespace, cluster.meta.name] = cluster
        faults = (
            *manifests.slips(document),
            *manifests.unquoted(document),
            *manifests.parameter_faults(cluster, config),
        )
        self.faults += (f"{where}: {fault}" for fault in faults)
        self.warnings += (f"{where}: {doubt}" for doubt in manifests.doubts(document))

    def together(self, config: Config) -> None:
        self.faults += manifests.limit_faults(self.valid.values(), config)
        in_use = {cluster.parameters.get("template", "") for cluster in self.valid.values()}
        self.warnings += (f"{misspelling(*pair)}." for pair in misspelt_templates(config, in_use).items())

    def _config(self, documents: list[Any], source: str) -> Config | None:
        try:
            config = read_config(documents, source, {})
        except UserError as error:
            self.faults += error.faults if isinstance(error, BadConfig) else [str(error)]
            return None
        self.warnings += (f"{source}: {each}" for each in _hidden_teams(config))
        return config


def _hidden_teams(config: Config) -> Iterator[str]:
    globs = [team.glob for team in config.teams]
    for index, glob in enumerate(globs):
        # In place of each wildcard, a character that only another wildcard matches.
        single = re.sub(r"\?|\[[^]]+\]", "#", glob)
        samples = [single.replace("*", "#" * length) for length in (0, 64)]
        for earlier in globs[:index]:
            if all(fnmatchcase(sample, earlier) for sample in samples):
                yield f"namespaces: {quoted(glob)} never applies after {quoted(earlier)}. Put it first."
                break
