"""Events of Clusters that move through a temporary extra replica."""

from tests.e2e.events import SYNCHRONOUS, Event
from tests.e2e.resizes import resize

_SURGE = {"parameters": {"moveStrategy": "surge"}}


SURGES = {
    "resize-single-surge": Event("Resize of 1, surge", resize, {"instances": 1, **_SURGE}),
    "resize-local-surge": Event(
        "Resize of 1 on a local volume, surge", resize, {"instances": 1, "storage": "local", **_SURGE}
    ),
    "resize-sync-surge": Event(
        "Resize of 2, synchronous, surge", resize, {"instances": 2, **SYNCHRONOUS, **_SURGE}
    ),
}
