"""Why something waits. docs/waiting.md gives the remedy for each.

A reason is for people, and for the commands that report to them. No decision of a plan reads one.
"""

from enum import StrEnum

from msgspec import Struct

from cnpg_nstance.kube.errors import Permission


class Reason(StrEnum):
    # Getting a VM
    STARTING = "Starting"
    JOINING = "Joining"
    BAD_PARAMETERS = "BadParameters"
    LIMIT_REACHED = "LimitReached"
    TOO_MANY_INSTANCES = "TooManyInstances"
    TOO_MANY_VMS = "TooManyVMs"
    NOT_RECONCILED = "NotReconciled"
    NO_SHARD = "NoShard"
    SHARD_UNAVAILABLE = "ShardUnavailable"
    CREATE_FAILED = "CreateFailed"
    NEVER_JOINED = "NeverJoined"
    GAVE_UP = "GaveUp"
    IGNORED = "Ignored"
    EXCLUDED_ZONE = "ExcludedZone"
    # Placing a pod
    CLAIM_UNBOUND = "ClaimUnbound"
    DOES_NOT_FIT = "DoesNotFit"
    UNSCHEDULABLE = "Unschedulable"
    POD_REFUSED = "PodRefused"
    NO_POD = "NoPod"
    RESTORING = "Restoring"
    NODE_CORDONED = "NodeCordoned"
    NODE_NOT_READY = "NodeNotReady"
    SHARD_DOUBTED = "ShardDoubted"
    INSTANCE_NOT_READY = "InstanceNotReady"
    NEVER_READY = "NeverReady"
    # Holding a planned move
    CLUSTER_UNHEALTHY = "ClusterUnhealthy"
    JOB_RUNNING = "JobRunning"
    BACKUP_RUNNING = "BackupRunning"
    FENCED = "Fenced"
    MAJOR_UPGRADE = "MajorUpgrade"
    RECONCILIATION_DISABLED = "ReconciliationDisabled"
    PAUSED = "Paused"
    OUTSIDE_WINDOW = "OutsideWindow"
    CANNOT_EVACUATE = "CannotEvacuate"
    NO_SPARE_COPY = "NoSpareCopy"
    HIBERNATING = "Hibernating"
    BEING_DELETED = "BeingDeleted"
    TOO_MANY_MOVES = "TooManyMoves"
    ROLLOUT_STOPPED = "RolloutStopped"
    NOT_ITS_TURN = "NotItsTurn"
    NEEDS_APPROVAL = "NeedsApproval"
    NEEDS_PROMOTION = "NeedsPromotion"
    PLUGIN_DISABLED = "PluginDisabled"
    SURGE_RESET = "SurgeReset"
    REPLICA_BEHIND = "ReplicaBehind"
    WAL_UNKNOWN = "WALUnknown"
    MISSING_PERMISSION = "MissingPermission"
    # During a move
    NEW_VM = "NewVM"
    SURGING = "Surging"
    SWITCHOVER = "Switchover"
    STOPPING = "Stopping"
    NO_HEALTHY_PRIMARY = "NoHealthyPrimary"
    LOCAL_VOLUME = "LocalVolume"
    ONLY_COPY = "OnlyCopy"
    DATA_LOST = "DataLost"
    COMMITS_AT_RISK = "CommitsAtRisk"
    # Releasing a VM
    PODS_RUNNING = "PodsRunning"
    VOLUME_ATTACHED = "VolumeAttached"
    VOLUME_RETAINED = "VolumeRetained"
    STORAGE_ON_VM = "StorageOnVM"
    UNCONFIRMED = "Unconfirmed"
    FOREIGN_RECORD = "ForeignRecord"
    UNREADABLE_NOTES = "UnreadableNotes"


# Part of every VM's life or every move, so not worth an Event.
ROUTINE = frozenset(
    {Reason.STARTING, Reason.JOINING, Reason.STOPPING, Reason.INSTANCE_NOT_READY, Reason.UNCONFIRMED}
)
# A move that shows one of these is making progress.
UNDER_WAY = ROUTINE - {Reason.UNCONFIRMED} | {Reason.NEW_VM, Reason.SURGING, Reason.SWITCHOVER}
# These hold a move, and end by themselves.
PASSING = frozenset(
    {
        *(Reason.CLUSTER_UNHEALTHY, Reason.JOB_RUNNING, Reason.BACKUP_RUNNING, Reason.MAJOR_UPGRADE),
        *(Reason.TOO_MANY_MOVES, Reason.NO_SPARE_COPY, Reason.CREATE_FAILED, Reason.NEVER_JOINED),
    }
)
# The VM is as wanted all the same.
REMARKS = frozenset({Reason.EXCLUDED_ZONE, Reason.NODE_CORDONED})
# Only a person can end these. A critical alert selects each of them.
NEED_A_PERSON = frozenset(
    {
        *(Reason.BAD_PARAMETERS, Reason.LIMIT_REACHED, Reason.TOO_MANY_INSTANCES, Reason.NOT_RECONCILED),
        *(Reason.NO_SHARD, Reason.IGNORED, Reason.DOES_NOT_FIT, Reason.UNSCHEDULABLE, Reason.NO_POD),
        *(Reason.POD_REFUSED, Reason.NODE_CORDONED, Reason.NEVER_READY, Reason.ROLLOUT_STOPPED),
        *(Reason.NEEDS_APPROVAL, Reason.NEEDS_PROMOTION, Reason.CANNOT_EVACUATE, Reason.SURGE_RESET),
        *(Reason.LOCAL_VOLUME, Reason.DATA_LOST, Reason.STORAGE_ON_VM, Reason.UNREADABLE_NOTES),
        Reason.MISSING_PERMISSION,
    }
)
# The Event of each of these is a Warning.
WARNINGS = NEED_A_PERSON | {
    *(
        Reason.SHARD_UNAVAILABLE,
        Reason.CREATE_FAILED,
        Reason.NEVER_JOINED,
        Reason.GAVE_UP,
        Reason.TOO_MANY_VMS,
    ),
    *(Reason.NODE_NOT_READY, Reason.SHARD_DOUBTED, Reason.REPLICA_BEHIND, Reason.WAL_UNKNOWN),
    *(Reason.ONLY_COPY, Reason.COMMITS_AT_RISK, Reason.FOREIGN_RECORD),
}


class Wait(Struct, frozen=True):
    """The message holds no countdown: it is stored, and only written when it changes."""

    reason: str  # a Reason, or one that a later release stored in a record
    message: str


def missing_permission(permission: Permission) -> Wait:
    message = f"The plugin may not {permission.verb} {permission.resource}. Apply this version's role"
    return Wait(Reason.MISSING_PERMISSION, f"{message}: `cnpg-nstance doctor` lists what is missing")
