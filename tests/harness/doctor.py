"""Running `doctor` and reading what it prints."""

import os
import subprocess
from dataclasses import dataclass

from tests.harness.sandbox import COMMAND


@dataclass
class Report:
    text: str
    passed: bool

    def lines(self, level, *words):
        found = (line for line in self.text.splitlines() if line.startswith(level))
        return [line for line in found if all(word in line for word in words)]

    def __repr__(self):
        return self.text


def doctor(plane, *flags):
    env = {"KUBECONFIG": str(plane.kubeconfig), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    result = subprocess.run([*COMMAND, "doctor", *flags], env=env, capture_output=True, text=True)
    assert "Nothing was changed" in result.stdout, result.stderr
    report = Report(result.stdout, result.returncode == 0)
    assert report.passed == (not report.lines("FAIL"))
    assert len(report.lines("FAIL")) + len(report.lines("warn")) == report.text.count(" Fix: ")
    return report
