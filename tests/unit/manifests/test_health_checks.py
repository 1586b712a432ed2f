"""The health checks for Flux and Argo CD name the same reasons as the source."""

import re

import yaml

from cnpg_nstance.postgres.plan.model.reasons import Reason
from cnpg_nstance.postgres.standing.settled import HOPELESS
from tests.harness.paths import ROOT

FOLDER = ROOT / "manifests" / "gitops"
[FLUX] = yaml.safe_load((FOLDER / "flux-health.yaml").read_text())["spec"]["healthCheckExprs"]
[ARGO_CD] = yaml.safe_load((FOLDER / "argocd-health.yaml").read_text())["data"].values()
DELIBERATE = {Reason.PAUSED, Reason.OUTSIDE_WINDOW}


def words_in(pattern, text):
    [found] = re.findall(pattern, text, re.DOTALL)
    return set(re.findall(r"\w+", found))


def test_flux_knows_the_reasons():
    assert words_in(r"c\.reason in \[(.*?)\]", FLUX["failed"]) == HOPELESS
    assert words_in(r"c\.reason in \[(.*?)\]", FLUX["current"]) == DELIBERATE


def test_argo_cd_knows_the_reasons():
    assert words_in(r"needsAPerson = set\((.*?)\)", ARGO_CD) == HOPELESS
    assert words_in(r"deliberate = set\((.*?)\)", ARGO_CD) == DELIBERATE
