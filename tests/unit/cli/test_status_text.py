"""`status` fits a terminal, and says each message once."""

import pytest

from cnpg_nstance.cli.status_text import COLUMNS, as_text
from cnpg_nstance.postgres.standing.rows import Row


def row(cluster, serial=1, **fields):
    fields = {"role": "replica", "pod": "serving", "type": "r7g.2xlarge", "phase": "Ready"} | fields
    place = {"zone": "us-west-2a", "node": "ip-10-0-1-23.us-west-2.compute.internal", "vm": "pgm" + "0" * 26}
    names = {"instance": f"{cluster}-{serial}", "machine": f"{cluster}-vm{serial}"}
    return Row(f"team-{cluster}", cluster, **names, **place, **fields)


@pytest.mark.parametrize("width", [60, 80, 120])
def test_the_table_fits_and_keeps_the_instance_and_its_state(width):
    header, line = as_text([row("orders", reason="OutsideWindow")], namespaces=True, width=width).splitlines()
    assert len(line) <= width
    assert {"NAMESPACE", "INSTANCE", "PHASE", "REASON"} <= set(header.split())
    assert ("MACHINE" in header) == (width == 120)


def test_wide_has_every_column_however_narrow_the_terminal():
    header = as_text([row("orders")], namespaces=True, wide=True, width=40).splitlines()[0]
    assert header.split() == list(COLUMNS)


def test_a_row_without_an_instance_or_a_vm_still_names_its_cluster():
    assert "orders" in as_text([Row("shop", "orders", phase="Hibernated")], width=40)


def test_messages_that_differ_only_in_their_own_names_are_said_once():
    def held(cluster, serial, day="Sun"):
        name = f"{cluster}-{serial}"
        message = (
            f"{name} moves on {day}. `cnpg-nstance replace {name} -n team-{cluster} --now` does not wait"
        )
        return row(cluster, serial, message=message)

    rows = [held(cluster, serial) for cluster in ("orders", "users", "mail") for serial in (1, 2)]
    rows.append(held("late", 1, day="Mon"))
    assert as_text(rows).partition("\n\n")[2].splitlines() == [
        f"team-orders/orders-1: {rows[0].message}",
        "  The same for team-orders/orders-2, team-users/users-1, team-users/users-2 and 2 more",
        f"team-late/late-1: {rows[-1].message}",
    ]
    assert all(each.message in as_text(rows, wide=True) for each in rows)
