"""Root file systems from Debian's packages, which are unpacked and never installed on the host."""

import shlex
import tempfile
from functools import cache
from pathlib import Path

from tests.e2e.host.cache import once, run

# Debian leaves these out of every dependency list.
_ESSENTIAL = ("dash", "coreutils", "libc-bin")
_LEFT_OUT = ("./usr/share/doc", "./usr/share/man", "./usr/share/locale", "*llvm*", "*libLLVM*", "*libz3*")
_MERGED = ("bin", "sbin", "lib", "lib64")
_USERS = {"root": 0, "postgres": 26}


def root_with(name, *packages):
    """A folder with these packages and all that they depend on."""
    packages = (*_ESSENTIAL, *packages)
    return once(name, [*packages, Path(__file__).read_text()], lambda root: _unpack(root, packages))


def run_in(root, script, *, binds=None, env=None, cwd="/"):
    """Runs a shell script with `root` as its root, and no network. `binds` maps paths there to ours."""
    lines = [f"mount -t proc proc {shlex.quote(str(root))}/proc"]
    for inside, outside in {"/dev": "/dev", **(binds or {})}.items():
        lines.append(shlex.join(["mount", "--mkdir", "--rbind", str(outside), f"{root}{inside}"]))
    variables = [f"{name}={value}" for name, value in {"PATH": "/usr/sbin:/usr/bin", **(env or {})}.items()]
    command = ["chroot", str(root), "env", "-i", "-C", cwd, *variables, "/bin/sh", "-ec", script]
    lines.append(f"exec {shlex.join(command)}")
    return run("unshare", "--mount", "--net", "--pid", "--kill-child", "sh", "-ec", "\n".join(lines))


def _unpack(root, packages):
    for name in _MERGED:
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    state = Path(_apt_state().name)
    _apt(state, "clean")
    _apt(state, "install", "--download-only", "--no-install-recommends", "--yes", *packages)
    excluded = shlex.join(f"--exclude={pattern}" for pattern in _LEFT_OUT)
    unpack = f'dpkg-deb --fsys-tarfile "$1" | tar -x -C "$2" --keep-directory-symlink {excluded}'
    for package in sorted(state.glob("archives/*.deb")):
        run("bash", "-o", "pipefail", "-c", unpack, "-", package, root)
    # What the packages' install scripts would have made.
    for name in ("dev", "proc", "sys", "run", "tmp", "var", "opt"):
        (root / name).mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("".join(f"{u}:x:{n}:{n}::/tmp:/bin/sh\n" for u, n in _USERS.items()))
    (root / "etc/group").write_text("".join(f"{u}:x:{n}:\n" for u, n in _USERS.items()))


@cache
def _apt_state():
    """The host's sources, with lists of our own in which nothing counts as installed."""
    folder = tempfile.TemporaryDirectory(prefix="apt-")
    state = Path(folder.name)
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True)
    (state / "status").touch()
    # The host's hooks would act on the host's own folders.
    hooks = ("APT::Update::Pre-Invoke", "APT::Update::Post-Invoke", "APT::Update::Post-Invoke-Success")
    (state / "apt.conf").write_text("".join(f"#clear {hook};\n" for hook in hooks))
    _apt(state, "update", "--error-on=any")
    return folder


def _apt(state, *arguments):
    settings = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "APT::Sandbox::User": "root",
    }
    options = [f"--option={name}={value}" for name, value in settings.items()]
    run("apt-get", f"--config-file={state / 'apt.conf'}", *options, *arguments)
