"""A seeded slice of the explorer, the sequences that it has found, and its own machinery."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from cnpg_nstance.errors import UserError
from tests.harness.chaos.explorer import generate, runner
from tests.harness.chaos.explorer.sequence import LOCAL_STORAGE, Action, Fleet, Sequence, Shape, Step, load
from tests.harness.chaos.explorer.shrink import shrink
from tests.harness.hasty import Hasty
from tests.harness.paths import ROOT

REPLAYS = sorted(Path(__file__).with_name("replays").glob("*.json"))
SLICE = 40


def chaos(*arguments):
    """In a process of its own, which fixes the order of sets."""
    command = [sys.executable, "-m", "tests.chaos", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_no_replay_breaks_any_rule():
    """Each once broke the rule that its file names."""
    result = chaos("replay", "--json", *REPLAYS)
    assert result.stderr == ""
    assert json.loads(result.stdout) == {str(path): {} for path in REPLAYS}


@pytest.mark.thorough
def test_a_slice_breaks_no_rule():
    result = chaos("explore", "--count", SLICE, "--jobs=1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{SLICE} sequences, of which 0 broke" in result.stdout


def test_the_generator_reaches_every_action_and_shape():
    sequences = [generate.sequence(1, number) for number in range(1000)]
    assert {step.do for each in sequences for step in each.steps} == set(Action.__args__)
    shapes = {
        (shape.instances, shape.storage, bool(shape.synchronous), each.fleet.mode)
        for each in sequences
        for shape in each.fleet.clusters
    }
    found = [set(values) for values in zip(*shapes, strict=True)]
    assert found == [
        {1, 2, 3, 5},
        {"zonal", "mayastor", *LOCAL_STORAGE},
        {True, False},
        {"instances", "groups"},
    ]


@pytest.mark.thorough
def test_a_sequence_takes_the_same_course_from_its_file(tmp_path):
    generate.sequence(1, 2).save(file := tmp_path / "saved.json")
    by_number, from_file = (chaos("replay", "--trace", name).stdout.splitlines() for name in ("1:2", file))
    assert len(by_number) > 50
    assert by_number[1:] == from_file[1:]


@pytest.mark.parametrize(
    ("shape", "steps", "remedies"),
    [
        (Shape("a"), [Step("pause", "a"), Step("backup", "a"), Step("resize", "a")], "Paused BackupRunning"),
        (Shape("a"), [Step("never_join", "a"), Step("resize", "a")], ""),
        (Shape("a"), [Step("refuse_pods", "a"), Step("resize", "a")], "PodRefused"),
        (Shape("a", storage="local"), [Step("resize", "a")], "OnlyCopy LocalVolume"),
        (Shape("a", storage="local"), [Step("loss", "a")], "DataLost"),
        (Shape("a", 2, synchronous="any"), [Step("resize", "a")], "NeedsApproval NeedsApproval"),
    ],
)
def test_true_reasons_get_their_remedies_until_the_cluster_converges(shape, steps, remedies):
    outcome = runner.play(Sequence(Fleet((shape,)), tuple(steps)))
    assert (outcome.remedies, outcome.broken) == (remedies.split(), {})


def test_a_hasty_plugin_is_caught_and_the_sequence_shrinks_to_its_cause():
    fleet = Fleet((Shape("a"), Shape("b", 2, synchronous="any")), cloud="aws")
    notice = Step("notice", "b", who="replica", after=15, value=120)
    sequence = Sequence(fleet, (Step("pause", "a", seconds=25), notice, Step("backup", "b", seconds=25)))
    rule = "deleted-under-database"
    assert rule not in runner.play(sequence).broken
    small = shrink(sequence, rule, process=Hasty)
    assert small == Sequence(Fleet((Shape("b"),)), (Step("notice", "b", value=120),), broke=rule)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Cannot read"),
        ("{", "is not a sequence"),
        ('{"fleet": {"clusters": [{"name": "a"}]}, "steps": [{"do": "melt", "cluster": "a"}]}', "melt"),
        ('{"fleet": {"clusters": [{"name": "a"}]}, "steps": [{"do": "loss", "cluster": "z"}]}', "Use a or"),
        ('{"fleet": {"clusters": [{"name": "a"}]}, "steps": [{"do": "scale", "cluster": "a"}]}', "number"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    if text:
        (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        load(tmp_path / "bad.json")
