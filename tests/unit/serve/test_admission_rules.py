"""A team's glob means the same to the admission policy as to the plugin."""

import random
import re
from dataclasses import replace

from cnpg_nstance.config.model import Team
from cnpg_nstance.serve.admission_rules import rules_of
from tests.harness.stanzas import CONFIG


def test_a_teams_expression_matches_the_namespaces_that_its_glob_does():
    dice = random.Random(1)
    globs = ["[!a]*", "[a-c]-?", "[]a]", "[!]]", "[]", "[!]", "[c-a]", "[a-]", "[!-]", "a[", "*-*"]
    globs += ("".join(dice.choices("ac1-*?![]", k=dice.randint(1, 6))) for _ in range(300))
    namespaces = {"".join(dice.choices("abc1-", k=dice.randint(1, 3))) for _ in range(200)}
    for glob in globs:
        config = replace(CONFIG, teams=(Team(glob),))
        own, rest = (team["namespaces"] for team in rules_of(config)["teams"])
        assert all(re.search(rest, each) for each in namespaces)
        matched = {each for each in namespaces if re.search(own, each)}
        assert matched == {each for each in namespaces if config.team_of(each).glob}, glob
