"""A move through an extra replica costs one switchover and no commit, and leaves the Cluster its own size."""

import pytest

from cnpg_nstance import names
from tests.e2e import events
from tests.e2e.expectations import assert_unharmed, promotions
from tests.e2e.surges import SURGES


@pytest.mark.parametrize("name", SURGES)
def test_a_surge(new_stack, name):
    event = SURGES[name]
    db = event.create(new_stack())
    assert_unharmed(db, events.play(db, event.act, event.clients))
    assert promotions(db) == 1
    assert db.cluster["spec"]["instances"] == db.instances
    assert names.SURGE_ANNOTATION not in db.cluster["metadata"].get("annotations", {})
    bought = [vm.instance_type for vm in db.stack.cloud.vms.values() if vm.instance_id]
    assert bought == ["small"] * db.instances + ["large"] * db.instances
