"""What `sandbox fault` takes for a scope."""

import pytest
from click.testing import CliRunner

from cnpg_nstance.cli.sandbox import command
from cnpg_nstance.errors import UserError
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.scopes import Existing, check_scope

EXISTING = Existing(namespaces=["default"], nodes=["ip-10-0-0-4"], vms=["", "workers", "pgm01"])


@pytest.mark.parametrize(
    ("fault", "scopes"),
    [
        (Fault.SOLD_OUT, ["zone-a", "large", "zone-c/small", "workers", "pgm01"]),
        (Fault.POSTGRES_DOWN, ["default", "default/not-made-yet"]),
        (Fault.HOLD_DETACH, ["default", "default/db-1", "ip-10-0-0-4"]),
        (Fault.HANG, ["ip-10-0-0-4"]),
        (Fault.SHARD_AMNESIA, ["zone-b"]),
    ],
)
def test_each_form_of_a_scope_is_taken(fault, scopes):
    for scope in ("*", *scopes):
        check_scope(fault, scope, EXISTING)


@pytest.mark.parametrize(
    ("fault", "scope", "fix"),
    [
        (Fault.SOLD_OUT, "zone-a/lage", "Did you mean zone-a/large?"),
        (Fault.HOLD_BOOT, "", "SHARD/TYPE"),
        (Fault.POSTGRES_DOWN, "db-1", "NAMESPACE/NAME"),
        (Fault.HOLD_JOB, "defualt/db", "Did you mean default/db?"),
        (Fault.HOLD_JOB, "default/db/1", "NAMESPACE/NAME"),
        (Fault.HOLD_SHUTDOWN, "ip-10-0-0-4", "NAMESPACE"),
        (Fault.HANG, "zone-a", "sandbox vms"),
        (Fault.SHARD_AMNESIA, "large\n\x1b[2J", "zone-a, zone-b, zone-c"),
    ],
)
def test_a_scope_that_would_hit_nothing_is_refused_with_the_fix(fault, scope, fix):
    with pytest.raises(UserError) as refusal:
        check_scope(fault, scope, EXISTING)
    assert fix in str(refusal.value)
    assert str(refusal.value).isprintable()


def test_the_help_lists_every_fault():
    assert set(Fault) <= set(CliRunner().invoke(command, ["fault", "--help"]).output.split())
