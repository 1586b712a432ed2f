"""What only the user can provide. It runs before the venv exists, so it imports nothing of ours."""

import os
import shutil


def problem():
    """One line that names all that is missing, or nothing."""
    manager, manifest = os.environ.get("CNPG_MANAGER", ""), os.environ.get("CNPG_MANIFEST", "")
    needs = {
        "root": os.geteuid() == 0,
        "Debian's apt-get": shutil.which("apt-get"),
        "CNPG_MANAGER set to CloudNativePG's `manager` program": os.path.isfile(manager),
        "CNPG_MANIFEST set to CloudNativePG's release manifest": os.path.isfile(manifest),
    }
    missing = [need for need, met in needs.items() if not met]
    return f"The real stack needs {' and '.join(missing)}: see docs/dev/e2e.md" if missing else ""


if __name__ == "__main__":
    print(problem())
