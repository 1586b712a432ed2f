"""Why something waits. docs/waiting.md gives the remedy for each."""

from enum import StrEnum

from msgspec import Struct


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
# These do not pass by themselves.
WARNINGS = frozenset(
    {
        Reason.BAD_PARAMETERS,
        Reason.LIMIT_REACHED,
        Reason.NO_SHARD,
        Reason.SHARD_UNAVAILABLE,
        Reason.CREATE_FAILED,
        Reason.NEVER_JOINED,
        Reason.GAVE_UP,
        Reason.IGNORED,
        Reason.STORAGE_ON_VM,
        Reason.DOES_NOT_FIT,
        Reason.NODE_CORDONED,
        Reason.NODE_NOT_READY,
        Reason.NEEDS_APPROVAL,
        Reason.NEEDS_PROMOTION,
        Reason.SURGE_RESET,
        Reason.CANNOT_EVACUATE,
        Reason.LOCAL_VOLUME,
        Reason.ONLY_COPY,
        Reason.DATA_LOST,
        Reason.FOREIGN_RECORD,
        Reason.TOO_MANY_INSTANCES,
        Reason.UNSCHEDULABLE,
        Reason.SHARD_DOUBTED,
        Reason.NEVER_READY,
        Reason.ROLLOUT_STOPPED,
        Reason.TOO_MANY_VMS,
        Reason.NOT_RECONCILED,
        Reason.POD_REFUSED,
        Reason.NO_POD,
        Reason.REPLICA_BEHIND,
        Reason.WAL_UNKNOWN,
        Reason.COMMITS_AT_RISK,
        Reason.UNREADABLE_NOTES,
    }
)


class Wait(Struct, frozen=True):
    """The message holds no countdown: it is stored, and only written when it changes."""

    reason: str  # a Reason, or one that a later release stored in a record
    message: str
