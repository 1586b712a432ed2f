"""What the explorer plays: a fleet of Clusters, and the steps that befall it. Also their file format."""

from pathlib import Path
from typing import Literal

import msgspec

from cnpg_nstance.errors import UserError

Cue = Literal["", "launch", "cordon", "stopping", "stopped", "starting", "election", "not_ready", "job"]
Who = Literal["primary", "replica", "last_replica", "newest", "cluster", "zone", "everything"]
Action = Literal[
    # Wishes
    "resize", "revision", "scale", "replace", "hibernate", "delete",
    "patch", "age", "evacuate", "drain", "urge", "preview",
    # Holds, and other people's doings
    "pause", "backup", "typo", "disable", "remove_stanza", "fence", "cordon", "bystander", "limit",
    "reset_instances", "reset_fences", "reset_pause", "window", "refuse_pods", "refuse_writes", "oversize",
    # Faults
    "notice", "loss", "hang", "sold_out", "never_join", "bad_image", "shard_down", "amnesia", "crash",
    "block_probe", "slow_api", "power_off", "lag", "no_streaming", "slow_start", "slow_clone", "slow_boot",
    "lose_api", "block_status", "prefer",
]  # fmt: skip
EVERY_CLUSTER = "*"
# The edits that a "preview" step tries, once the other steps are over and the fleet has converged.
PREVIEWS = ("resize", "revision", "evacuate")
# What else a "resize" step changes in the same edit. Each makes CloudNativePG want to restart the pods.
RESTARTS = ("requests", "settings", "image", "all")
# What a "refuse_writes" step refuses the plugin.
REFUSALS = ("cordons", "clusters", "evictions")
LOCAL_STORAGE = ("local", "topolvm", "host-path")
_NEED_A_NUMBER = ("scale", "notice", "lag", "slow_start", "slow_clone", "slow_boot", "oversize")
_VARIANTS = {"preview": (*PREVIEWS, "one_edit"), "resize": ("", *RESTARTS), "refuse_writes": REFUSALS}


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Shape(_Part, frozen=True):
    name: str
    instances: int = 1
    storage: Literal["zonal", "mayastor", "local", "topolvm", "host-path"] = "zonal"
    # A temporary tablespace on a local volume.
    scratch: bool = False
    synchronous: Literal["", "any", "quorum"] = ""
    rebuild_replicas: bool = False
    surge: bool = False
    lag_probe: bool = False
    pooled: bool = False
    replace_on_drain: bool = False
    fallback_types: bool = False
    auto_sizing: bool = False
    # Connections that stay open, and so prolong a smart shutdown. A client on new connections always writes.
    open_to: Literal["nobody", "primary", "all"] = "nobody"


class Fleet(_Part, frozen=True):
    clusters: tuple[Shape, ...]
    mode: Literal["instances", "groups"] = "instances"
    cloud: Literal["aws", "gcp", "proxmox"] | None = None
    boot_seconds: int = 20
    concurrent_moves: int = 3
    # Whether the plugin reaches the kubelets, and so can hasten a failover.
    probes: bool = False
    agent_timeout: int = 1


class Step(_Part, frozen=True):
    """It waits for its `cue` in its Cluster, if it has one, and then for `after` seconds."""

    do: Action
    cluster: str
    cue: Cue = ""
    after: float = 0.0
    who: Who = "primary"
    # A count, a notice's seconds, or a variant of the action.
    value: int | str = ""
    # How long its effect lasts. With 0, until a remedy ends it.
    seconds: int = 0

    def __str__(self):
        fields = {key: value for key, value in msgspec.to_builtins(self).items() if value}
        return " ".join([fields.pop("do"), *(f"{key}={value}" for key, value in fields.items())])


class Sequence(_Part, frozen=True):
    fleet: Fleet
    steps: tuple[Step, ...]
    # The rule that it broke when it was saved, and where it came from.
    broke: str = ""
    note: str = ""

    def save(self, path):
        Path(path).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def load(path):
    try:
        sequence = msgspec.json.decode(Path(path).read_bytes(), type=Sequence)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is not a sequence: {error}. `explore --save` writes such files.") from None
    names = [shape.name for shape in sequence.fleet.clusters]
    for step in sequence.steps:
        if step.cluster not in (*names, EVERY_CLUSTER):
            raise UserError(f"{path}: the step `{step}` names no Cluster. Use {', '.join(names)} or '*'.")
        if step.do in _NEED_A_NUMBER and not (isinstance(step.value, int) and step.value > 0):
            raise UserError(f"{path}: the step `{step}` needs a whole number above 0 as its value.")
        if step.value not in (allowed := _VARIANTS.get(step.do, [step.value])):
            raise UserError(f"{path}: the step `{step}` needs one of {', '.join(allowed)} as its value.")
    return sequence
