"""The images, and the containerd store that every VM starts with."""

import hashlib
import json
import os
import platform
import re
import shutil
import sys
import tomllib
from pathlib import Path

from cnpg_nstance import __version__
from cnpg_nstance.errors import UserError
from cnpg_nstance.sandbox.tools import fetch
from tests.e2e.host import dockerfile
from tests.e2e.host.cache import once, run
from tests.e2e.host.debian import root_with, run_in

PROJECT = Path(__file__).parents[3]
PAUSE = "e2e.invalid/pause:1"
PGBOUNCER = "e2e.invalid/pgbouncer:1"
_ARCHITECTURE = "arm64" if platform.machine() == "aarch64" else "amd64"
_RECIPE = Path(__file__).read_text()


def pause():
    base = root_with("debian-pause", "catatonit")

    def build(folder):
        (folder / "root").mkdir()
        shutil.copy(base / "usr/bin/catatonit", folder / "root")
        _archive(folder, folder / "root", PAUSE, Entrypoint=["/catatonit", "-P"], User="65535:65535")

    return once("image-pause", [base, _RECIPE], build)


def postgres_root():
    return root_with("debian-postgres", "postgresql")


def postgres():
    """The image's folder and its name. CloudNativePG reads the version from the tag."""
    base = postgres_root()
    (programs,) = base.glob("usr/lib/postgresql/*/bin")
    path = f"/{programs.relative_to(base)}"
    version = re.search(r"\d+\.\d+", run("chroot", base, f"{path}/postgres", "--version"))[0]
    name = f"e2e.invalid/postgresql:{version}"

    def build(folder):
        _archive(folder, base, name, Env=[f"PATH={path}:/usr/bin"], User="26")

    return once("image-postgres", [base, _RECIPE], build), name


def operator(manager, manifest):
    """Laid out as the official image is, and under the name that the manifest asks for."""
    if not (name := re.search(rb"name: OPERATOR_IMAGE_NAME\s+value: (\S+)", manifest.read_bytes())):
        raise UserError(f"CNPG_MANIFEST names {manifest}, which is no release manifest: see docs/dev/e2e.md.")

    def build(folder):
        program = folder / f"root/operator/manager_{_ARCHITECTURE}"
        program.parent.mkdir(parents=True)
        shutil.copy(manager, program)
        program.chmod(0o755)
        (folder / "root/manager").symlink_to(f"operator/{program.name}")
        try:
            run("chroot", folder / "root", "/manager", "version")
        except UserError:
            raise UserError(
                f"CNPG_MANAGER names {manager}, which does not run alone in an image. "
                "Use the static program of the official release: see docs/dev/e2e.md."
            ) from None
        _archive(folder, folder / "root", name[1].decode(), Entrypoint=["/manager"], User="65532:65532")

    return once("image-operator", [manager.read_bytes(), name[1], _RECIPE], build)


def pgbouncer(program):
    """The program and the host's libraries that it needs, where and as whom CloudNativePG runs it."""
    try:
        version = re.match(r"PgBouncer (\d+)\.(\d+)", run(program, "--version"))
    except (OSError, UserError):
        version = None
    if not version or tuple(map(int, version.groups())) < (1, 19):
        raise UserError(
            f"PGBOUNCER names {program}, which is no PgBouncer 1.19 or later: see docs/dev/e2e.md."
        )
    # ldd fails for a static program, which needs none.
    linked = run("sh", "-c", 'ldd "$1" || true', "-", program)
    files = {path: Path(path).read_bytes() for path in re.findall(r"(/\S+) \(0x", linked)}
    files["/usr/bin/pgbouncer"] = program.read_bytes()
    # Its console admits this user by name.
    files["/etc/passwd"] = b"pgbouncer:x:998:996::/:/bin/false\n"

    def build(folder):
        for path, content in files.items():
            (copy := folder / f"root{path}").parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(0o755)
        libraries = ":".join(sorted({os.path.dirname(path) for path in files if ".so" in path}))
        _archive(folder, folder / "root", PGBOUNCER, Env=[f"LD_LIBRARY_PATH={libraries}"], User="998")

    return once("image-pgbouncer", [*files, *files.values(), _RECIPE], build)


def plugin():
    """The Dockerfile's base image cannot be pulled: Debian with the same Python stands in for it."""
    base_name = next(rest for keyword, rest in dockerfile.instructions(PROJECT) if keyword == "FROM")
    python = re.match(r"python:(\d+\.\d+)", base_name)[1]
    debian, prefix = root_with("debian-python", "libstdc++6"), fetch(f"python={python}").parent

    def build_base(folder):
        run("cp", "-aT", debian, folder)
        run("cp", "-aT", prefix, folder / "usr/local")
        # The official image has no compiled standard library either.
        for compiled in list(folder.glob("usr/local/lib/**/__pycache__")):
            shutil.rmtree(compiled)

    base, wheels = once("base-python", [debian, prefix, _RECIPE], build_base), wheels_for(python)

    def build(folder):
        stage = dockerfile.build(PROJECT, folder, base, wheels)
        env = [f"{name}={value}" for name, value in stage.env.items()]
        name = f"docker.io/library/cnpg-nstance:{__version__}"
        _archive(folder, stage.root, name, Env=env, User=stage.user, Entrypoint=stage.entrypoint)

    files = [Path("Dockerfile"), *dockerfile.context(PROJECT)]
    contents = [os.readlink(p) if p.is_symlink() else p.read_bytes() for p in map(PROJECT.joinpath, files)]
    return once("image-plugin", [base, wheels, *files, *contents], build)


def store(node_root, images):
    """containerd's root folder, with these images unpacked in it."""

    def build(folder):
        binds = {f"/run/images/{image.name}": image for image in images}
        script = """
            containerd >/dev/null 2>&1 &
            for image in /run/images/*/image.tar; do
              ctr --connect-timeout 60s --namespace k8s.io images import "$image"
            done
            kill $! && wait
        """
        (folder / "run").mkdir()
        run_in(node_root, script, binds={"/run": folder / "run", "/var/lib/containerd": folder, **binds})

    return once("image-store", [node_root, *images], build)


def wheels_for(python):
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    constraints = PROJECT / "constraints.txt"

    def build(folder):
        flags = [f"--python-version={python}", "--only-binary=:all:", f"--constraint={constraints}"]
        run(sys.executable, "-m", "pip", "download", *flags, f"--dest={folder}", *wanted)

    return once("wheels", [python, constraints.read_text(), *wanted], build)


def _archive(folder, root, name, **config):
    """Leaves only image.tar in the folder: one layer, in the format of `docker save`."""
    run("tar", "--create", "--numeric-owner", "--file", folder / "layer.tar", "--directory", root, ".")
    with (folder / "layer.tar").open("rb") as layer:
        layers = {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.file_digest(layer, 'sha256').hexdigest()}"],
        }
    documents = {
        "config.json": {"architecture": _ARCHITECTURE, "os": "linux", "config": config, "rootfs": layers},
        "manifest.json": [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}],
    }
    for file, content in documents.items():
        (folder / file).write_text(json.dumps(content))
    run("tar", "--create", "--remove-files", "--file", "image.tar", "layer.tar", *documents, cwd=folder)
    for scratch in filter(Path.is_dir, folder.iterdir()):
        shutil.rmtree(scratch)
