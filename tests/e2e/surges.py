"""Events of Clusters that move through a temporary extra replica."""

from tests.e2e.events import Event

_SURGE = {"parameters": {"moveStrategy": "surge"}}
_SYNCHRONOUS = {"postgresql": {"synchronous": {"method": "any", "number": 1}}}


def resize(db):
    """Returns once the old instances are gone: until then, enough new ones are no sign of the end."""
    old = [db.vm_of(instance) for instance in db.pods]
    db.resize()
    db.stack.wait(lambda: all(vm.ended_by for vm in old), "the old VMs to go")


SURGES = {
    "resize-single-surge": Event("Resize of 1, surge", resize, {"instances": 1, **_SURGE}),
    "resize-local-surge": Event(
        "Resize of 1 on a local volume, surge", resize, {"instances": 1, "storage": "local", **_SURGE}
    ),
    "resize-sync-surge": Event(
        "Resize of 2, synchronous, surge", resize, {"instances": 2, **_SYNCHRONOUS, **_SURGE}
    ),
}
