"""Every timer, by the name under which a record's notes store its start. Released names never change.

A timer runs for as long as every plan consults it: see `Clock`. Each comment says since when it counts.
"""

from enum import StrEnum


class Timer(StrEnum):
    # The time limits of a move's stages, in `moves/stages.py`
    NEW_VM = "new-vm"
    EXTRA_REPLICA = "extra-replica"
    HAND_OVER = "hand-over"
    NEW_POD = "new-pod"
    FINISHING = "finishing"  # only a clone, or the old VM's deletion, is left of the move

    # Within a move
    UNSAFE = "unsafe"  # a replica is behind, or the next pod would be refused
    HEIR = "heir"  # the primary is due to hand over, and its Node is not cordoned yet
    SWITCHOVER = "switchover"  # a surge's old primary is under notice, and still the primary
    PROMOTION = "promotion"  # CloudNativePG has chosen the next primary
    DISCARD = "discard"  # the replica whose volumes are to be deleted has stopped
    SILENT = "silent"  # the Node is not Ready
    SILENT_PRIMARY = "silent-primary"  # the VM went out of reach while its instance was the primary
    HUNG = "hung"  # the VM is to be deleted because it hangs
    FAILOVER = "failover"  # a hung primary's new VM is ready
    SOLD_OUT = "sold-out"  # for each instance: no VM can be created in its zone
    CORDONED = "cordoned"  # someone has cordoned a VM that itself replaced a cordoned one

    # CloudNativePG's own restarts
    NEW_SETTINGS = "new-settings"  # for each digest: the instance may not run with these settings yet
    RESTART = "restart"  # it has said that it does not
    NO_PROGRESS = "no-progress"  # a restart is held for moves that do not advance
    GIVES_WAY = "gives-way"  # for each generation of the Cluster: the hooks are to hold it for them no longer
    PRIMARY_HANGS = "primary-hangs"  # the replicas answer and the primary does not, so no pass is to be held
    DEMOTED = "demoted"  # a former primary has not started as a replica on the VM that it leaves

    # Poolers
    PAUSE = "pause"  # a step waits for the Poolers to be paused
    UNANSWERED = "unanswered"  # a pause ran out before CloudNativePG began the switchover
    ROUTING = "routing"  # they are paused, and a primary serves again

    # A surge
    EXTRA_VM = "extra-vm"  # the extra replica has no Ready VM
    EXTRA_START = "extra-start"  # it has one, and has not started
    EXTRA_STREAM = "extra-stream"  # for each WAL position: it is there, and gets no WAL
    RAISE_AGAIN = "raise-again"  # someone has undone a rescue's change of `instances`

    # An instance's first start on a VM
    START = "start"
    UNSCHEDULABLE = "unschedulable"  # the scheduler refuses its pod
    NO_POD = "no-pod"  # nothing keeps CloudNativePG from creating its pod
    LATE = "late"  # it runs but is not Ready after its time to start, and cannot be rolled back
    UNSTARTABLE = "unstartable"  # it is to leave the VM because it does not start there
    OLD_VM_DOWN = "way-back"  # the Node that it would be rolled back to is not Ready
    ROLLED_BACK = "return"  # it runs on its old VM again, but is not Ready
    PROBE = "probe"  # a streaming probe may keep it from becoming Ready

    # A new Node
    JOIN = "join"  # the cloud has started the VM
    TAINT = "taint"  # the Node has a taint that may be lifted by itself
    SETTLING = "settling"  # that taint has gone
    DRIVER = "driver"  # a storage driver does not run there
    MISFIT = "misfit"  # a pod that is to go there does not fit
    EMPTY = "empty"  # the Node is not Ready, and has no instance
    IDLE = "idle"  # CloudNativePG adds no instance for this spare

    # A waiting pod
    UNSIZED = "unsized"  # CloudNativePG could create the pod, if Kubernetes admitted our requests
    SCHEDULER = "scheduler"  # the Node is open to it
    REFUSED = "refused"  # the Node is open to it, and the scheduler refuses it
    DRAIN_RETRY = "drain-retry"  # `kubectl drain` has evicted a single instance
    ELECTION = "election"  # the primary has no pod, and a replica is Ready
    SHUT_OUT = "shut-out"  # an instance without a VM keeps this VM's instance from getting a pod
    YIELD = "yield"  # a parked instance has its VM

    # Releasing a VM
    DRAIN = "drain"  # other people's pods are being evicted
    ABANDONED = "abandoned"  # a silent Node has the pod of a deleted instance
    DETACH = "detach"  # a volume is attached
    FORCED_DETACH = "forced-detach"  # a volume is attached to a lost VM


# One of these runs while a move holds a slot.
STAGE_TIMERS = frozenset({Timer.NEW_VM, Timer.EXTRA_REPLICA, Timer.HAND_OVER, Timer.NEW_POD})
