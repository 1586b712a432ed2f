"""A record's notes, when a person or a later release has written them."""

import json

import pytest
from msgspec.structs import replace

from cnpg_nstance import names
from cnpg_nstance.postgres.record import notes_annotation, read_record
from tests.unit.postgres.test_stored import V1


def read(text):
    metadata = V1["metadata"] | {"annotations": {names.NOTES_ANNOTATION: text}}
    return read_record(V1 | {"metadata": metadata}, "installation").notes


def written(notes):
    return notes_annotation(notes)[names.NOTES_ANNOTATION]


def test_one_unreadable_field_costs_no_other_and_all_survive_a_write():
    stored = {"untried": True, "storage": 7, "later": [1], "damaged": "not ours"}
    notes = read(json.dumps(stored))
    assert (notes.untried, notes.damaged) == (True, ("storage",))
    assert json.loads(written(replace(notes, planned=True))) == stored | {"planned": True}


def test_an_unreadable_field_whose_place_is_needed_is_set_aside_and_still_counts():
    notes = read(written(replace(read('{"timers": "soon"}'), timers={"join": 1})))
    assert (notes.timers, notes.unread) == ({"join": 1}, {"unreadable": {"timers": "soon"}})
    assert notes.damaged


@pytest.mark.parametrize("text", ["{not json", "[]", "null", "[" * 5000])
def test_notes_that_are_no_object_are_kept_as_text(text):
    notes = read(written(replace(read(text), planned=True)))
    assert (notes.planned, notes.unread, notes.damaged) == (True, {"unreadable": text}, ("unreadable",))
