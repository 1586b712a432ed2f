import os
import subprocess

import pytest

from tests.e2e.host.images import PROJECT


@pytest.mark.parametrize("target", ["e2e", "bench-outage"])
def test_one_line_names_the_missing_variables(target):
    env = {"PATH": os.environ["PATH"], "CNPG_MANIFEST": "/no/such/file"}
    result = subprocess.run(["make", target], cwd=PROJECT, env=env, capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode != 0
    assert "CNPG_MANAGER" in line
    assert "CNPG_MANIFEST" in line
    assert ("root" in line) == (os.geteuid() != 0)
