"""Resizes whose one edit also changes the requests and PostgreSQL's settings, and `sizing: auto`."""

from tests.e2e.events import Event, power_off_the_primary

# Those of a large VM do not fit a small one.
SPECS = {
    size: {
        "resources": {"requests": {"memory": memory}},
        "postgresql": {"parameters": {"shared_buffers": buffers}},
    }
    for size, memory, buffers in (("small", "1Gi", "256MB"), ("large", "3Gi", "768MB"))
}
_SURGE = {"instances": 1, "parameters": {"moveStrategy": "surge"}}


def resize(db, **spec):
    """Returns once the old instances are gone: until then, enough new ones are no sign of the end."""
    old = [db.vm_of(instance) for instance in db.pods]
    db.resize(**spec)
    db.stack.wait(lambda: all(vm.ended_by for vm in old), "the old VMs to go")


def one_edit(db):
    resize(db, **SPECS["large" if db.size == "small" else "small"])


def power_off_during_the_hold(db):
    """Once the first new VM is ordered, and while it boots."""
    known = len(db.stack.cloud.live())
    db.resize(**SPECS["large" if db.size == "small" else "small"])
    db.stack.wait(lambda: len(db.stack.cloud.live()) > known, "the first new VM")
    power_off_the_primary(db)


_PAIR = {"instances": 2, **SPECS["small"]}
HELD_FAILOVERS = {
    "power-off-held": Event("The primary of 2 is powered off in one edit", power_off_during_the_hold, _PAIR),
    "power-off-2": Event("The primary of 2 is powered off", power_off_the_primary, _PAIR),
}
ONE_EDITS = {
    "one-edit": Event("One edit", one_edit, SPECS["small"]),
    "one-edit-2": Event("One edit of 2", one_edit, _PAIR),
    "one-edit-surge": Event("One edit of 1, surge", one_edit, _SURGE | SPECS["small"]),
}
