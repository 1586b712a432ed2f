"""`make bench` still runs. Its figures are not judged here."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.seconds(40)
def test_the_benchmark_of_scale_prints_every_row():
    command = [sys.executable, "-m", "bench", "scale", "--clusters=10", "--settled-seconds=1"]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "| A patch of 10 Clusters: share of a core" in result.stdout.splitlines()[-1]
