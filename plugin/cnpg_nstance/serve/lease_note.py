"""What the plugin notes on its Lease, for the commands to read."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from cnpg_nstance.kube.lease import note_on
from cnpg_nstance.kube.resources import Json


class Report(Struct, frozen=True, omit_defaults=True):
    problem: str = ""  # why it cannot create or delete VMs
    config: str = ""  # the digest of the config in use, if a ConfigMap may be its source
    unread: bool = False  # its config file has changed, and not every Cluster is planned by that yet
    refused: str = ""  # what is wrong with that file
    misspelt: Mapping[str, str] = {}  # see `misspelt_templates`

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def report_on(lease: Json) -> Report:
    try:
        return msgspec.json.decode(note_on(lease) or "{}", type=Report)
    except msgspec.DecodeError:
        return Report()
