"""Carries out our Dockerfile's own instructions, with no container engine and no registry."""

import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from cnpg_nstance.errors import UserError
from tests.e2e.host.cache import run
from tests.e2e.host.debian import run_in

_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"


@dataclass
class Stage:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": _PATH})
    workdir: str = "/"
    user: str = ""
    entrypoint: list = field(default_factory=list)

    def path(self, name):
        return self.root / os.path.join(self.workdir, name).lstrip("/")


def instructions(project):
    """(keyword, the rest) for each."""
    lines = (project / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.split(None, 1) for line in lines if line.strip() and not line.startswith("#")]


def context(project):
    """The files and links that .dockerignore lets through, relative to the project."""
    rules = []
    for line in (project / ".dockerignore").read_text().split():
        pattern = re.escape(line.lstrip("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        rules.append((re.compile(f"{pattern}(/.*)?"), line.startswith("!")))
    found = []
    for folder, folders, files in os.walk(project):
        links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
        for name in files + links:
            path = f"{folder}/{name}".removeprefix(f"{project}/")
            if next((wanted for rule, wanted in reversed(rules) if rule.fullmatch(path)), True):
                found.append(Path(path))
    return sorted(found)


def build(project, scratch, base, wheels):
    """The last stage. Every FROM is the root `base`, and pip finds its packages in the folder `wheels`."""
    stages, stage = {}, None
    for keyword, rest in instructions(project):
        match keyword, rest.split():
            case "FROM", [_, *alias]:
                stage = stages[alias[-1] if alias else ""] = Stage(scratch / f"stage-{len(stages)}")
                run("cp", "-a", base, stage.root)
            case "WORKDIR", [folder]:
                stage.workdir = folder
                stage.path(".").mkdir(parents=True, exist_ok=True)
            case "COPY", [".", target]:
                for name in context(project):
                    (stage.path(target) / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(project / name, stage.path(target) / name, follow_symlinks=False)
            case "COPY", [origin, source, target] if origin.startswith("--from="):
                run("cp", "-aT", stages[origin.removeprefix("--from=")].path(source), stage.path(target))
            case "RUN", _:
                offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/run/wheels"}
                run_in(
                    stage.root,
                    rest,
                    binds={"/run/wheels": wheels},
                    env=stage.env | offline,
                    cwd=stage.workdir,
                )
            case "ENV", pairs:
                stage.env |= dict(Template(pair).substitute(stage.env).split("=", 1) for pair in pairs)
            case "USER", [user]:
                stage.user = user
            case "ENTRYPOINT", _:
                stage.entrypoint = json.loads(rest)
            case _:
                raise UserError(f"Teach {__file__} this line of the Dockerfile: {keyword} {rest}")
    return stage
