"""The manual's links lead somewhere, and its recommended Cluster is valid."""

import re

import pytest
from click.testing import CliRunner

from cnpg_nstance.cli import main
from tests.harness.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    links = [each for each in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in each]
    assert list(filter(is_broken, links)) == []


def test_the_recommended_cluster_passes_check():
    [manifest] = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs" / "production.md").read_text())
    result = CliRunner().invoke(main, ["check", "-"], input=manifest)
    assert (result.exit_code, result.stderr, "Checked 1 Cluster" in result.stdout) == (0, "", True)
