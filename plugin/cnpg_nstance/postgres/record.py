"""The PostgresMachine record: one VM, from before it exists until after it is gone."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from enum import StrEnum
from sys import intern
from typing import Any

import msgspec
from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.cnpg.cluster import CLUSTER_LABEL
from cnpg_nstance.cnpg.sizing import Share
from cnpg_nstance.config.model import ShardMode
from cnpg_nstance.kube.meta import Meta, annotations_of, condition, holds, labels_of, read_meta
from cnpg_nstance.kube.resources import CLUSTERS, POSTGRES_MACHINES, Json
from cnpg_nstance.nstance.clouds import Cloud, cloud_of
from cnpg_nstance.text.values import parse_time


class Phase(StrEnum):
    PROVISIONING = "Provisioning"
    JOINING = "Joining"
    READY = "Ready"
    NOT_READY = "NotReady"
    MOVING = "Moving"
    DRAINING = "Draining"
    BLOCKED = "Blocked"
    RETAINED = "Retained"
    RELEASING = "Releasing"
    LOST = "Lost"
    FAILED = "Failed"
    FOREIGN = "Foreign"


class _Stored(Struct, frozen=True, gc=False, omit_defaults=True, rename="camel"):
    pass


class Settings(_Stored, frozen=True):
    """What a VM is made from. Empty values are left to the shard."""

    template: str = ""
    instance_type: str = ""
    subnet_pool: str = ""
    vars: Mapping[str, str] = {}
    # The Cluster's, then "@" and the template's if that has one. An older CRD would drop a field of its own.
    revision: str = ""


class StoredNotice(_Stored, frozen=True):
    """A shard replays notices, but not after a failover of its own, so we keep them."""

    received: str
    deadline: str
    reason: str = ""
    # The shard's id to acknowledge. Empty if the notice is only someone else's cordon.
    instance_id: str = msgspec.field(default="", name="instanceID")


class Failed(StrEnum):
    """How a VM failed. Each is also the reason that its record then shows."""

    CREATE_FAILED = "CreateFailed"
    SHARD_UNAVAILABLE = "ShardUnavailable"
    NEVER_JOINED = "NeverJoined"
    DOES_NOT_FIT = "DoesNotFit"
    NEVER_READY = "NeverReady"


class Failure(_Stored, frozen=True):
    at: str
    reason: str  # a `Failed`, or one that a later release stored
    message: str = ""


class Spec(_Stored, frozen=True):
    shard: str
    instance_id: str = msgspec.field(name="instanceID")
    instance: str = ""  # empty for a spare
    group: str = ""
    mode: ShardMode = "instances"
    settings: Settings = Settings()
    requested: Settings = Settings()  # the part of `settings` that the Cluster itself asked for
    attempt: int = 0
    provider_id: str = msgspec.field(default="", name="providerID")
    node_name: str = ""  # set once the Node has been Ready
    node_aliases: tuple[str, ...] = ()  # kept, since volumes go on using them after the Node has gone
    seal: str = ""
    notice: StoredNotice | None = None
    replace: bool = False
    assume_lost: bool = False
    failure: Failure | None = None
    gone: bool = False  # the shard has confirmed that there is no VM

    @property
    def ids(self) -> set[str]:
        """Those by which a Node may name its VM."""
        return {self.provider_id, self.instance_id} - {""}

    @property
    def failed(self) -> str:
        """How the VM failed. Empty if it has not."""
        return self.failure.reason if self.failure else ""

    @property
    def template_revision(self) -> str:
        return template_revision(self.settings, self.requested)

    @property
    def cloud(self) -> Cloud:
        return cloud_of(self.provider_id)

    @property
    def hosts(self) -> set[str]:
        return {self.node_name, *self.node_aliases} - {""}


class Notes(_Stored, frozen=True):
    """What the planner remembers of a VM. It is an annotation, so that an older CRD drops none of it."""

    untried: bool = False  # no instance has been Ready on it yet
    planned: bool = False  # it is the target of a planned move that has not ended
    stopgap: bool = False  # it was created on the Cluster's earlier settings on purpose
    # Where the instance returns if it does not start here: a VM's instance id, or a Node that is not ours.
    fallback_vm: str = ""
    fallback_node: str = ""
    # The `settings` and `requested` of that VM, once it has gone back there. Hibernation ends the VM itself.
    earlier: tuple[Settings, Settings] | None = None
    blameless: bool = False  # its instance did not start here, and no better where it came from
    disowned: float = 0  # since when its shard has not found it, though its Node was Ready
    halted: float = 0  # when we found it off, and hastened the failover, while its Node read Ready
    role: str = ""  # of its instance when it was ordered, for the template
    unaccounted: bool = False  # its create failed in a way that may have left a VM in the cloud
    ending: float = 0  # on Proxmox, the latest sign that it was off or being deleted
    storage: tuple[str, ...] = ()  # the storage systems that have ever run on it
    no_storage: bool = False  # the annotation of that name, kept since a cloud may delete the Node
    instead_of: str | None = None  # it is of a fallback type, since this one could not be had
    renewal: bool = False  # it was created for the template's revision or max_age
    discarding: tuple[str, ...] = ()  # the UIDs of its instance's claims, noted before the first is deleted
    drains: int = 0  # how many of its instance's VMs in a row were replaced because someone had cordoned them
    volumes: tuple[str, ...] = ()  # the PersistentVolumes that are, or may be, on it without naming its Node
    confined: tuple[str, ...] = ()  # of those, the ones that are known not to follow to a new VM
    # The Cluster's generation when a waiting pod or Job last did not fit, and the UID of that pod or Job.
    misfit: tuple[int, str] | None = None
    started_with: str = ""  # the Cluster's `start_settings`, when its instance last had no restart pending
    share: Share | None = None  # under `sizing: auto`
    dropped: float = 0  # when that was set to zero, since a pod with it did not start
    remade: float = 0  # when a waiting pod was last deleted, so that the next would request that share
    timers: Mapping[str, float] = {}  # by name, when each began
    # These two are not stored under their own names: see `_read_notes`.
    unread: Mapping[str, Any] = {}  # the fields that are unknown or unreadable, as they were stored
    damaged: tuple[str, ...] = ()  # the names of the unreadable ones

    def has_timer(self, name: str) -> bool:
        """For whatever subject."""
        return any(each.partition("/")[0] == name for each in self.timers)


_NO_NOTES = Notes()
_NOTE_NAMES = frozenset(Notes.__struct_encode_fields__) - {"unread", "damaged"}
# Where unreadable text is kept when its own place is needed.
_SET_ASIDE = "unreadable"


class Status(Struct, frozen=True, gc=False):
    phase: str = ""
    node_name: str = ""
    reason: str = ""
    message: str = ""
    outdated: str = ""  # why its instance is to leave it, with what differs


class Record(Struct, frozen=True, gc=False):
    meta: Meta
    cluster: str
    spec: Spec
    status: Status = Status()
    notes: Notes = Notes()
    waiting_since: float = 0
    outdated_since: float = 0
    ready: bool = False
    ready_since: float = 0
    finalized: bool = True  # it carries our finalizer
    other_finalizers: tuple[str, ...] = ()
    genuine: bool = True  # its seal is ours
    labelled: bool = True  # it carries its Cluster's label
    urged: bool = False  # its `replace` goes past a pause and a window


def joint_revision(of_cluster: str, of_template: str) -> str:
    return f"{of_cluster}@{of_template}" if of_template else of_cluster


def template_revision(settings: Settings, requested: Settings) -> str:
    return settings.revision[len(requested.revision) + 1 :]


def _seal(installation: str, namespace: str, cluster: str, name: str, spec: Spec) -> str:
    """Ties a VM to one record in one namespace of one Kubernetes cluster.

    A copy elsewhere, or an edit of any id, no longer matches, and so can never touch the VM.
    """
    identity = (namespace, cluster, name, spec.shard, spec.instance_id, spec.group, spec.mode)
    found = (spec.provider_id, spec.node_name, *spec.node_aliases)
    digest = hmac.new(installation.encode(), msgspec.json.encode(identity + found), hashlib.sha256)
    return f"v1:{digest.hexdigest()[:32]}"


def sealed(installation: str, namespace: str, cluster: str, name: str, spec: Spec) -> Spec:
    return msgspec.structs.replace(spec, seal=_seal(installation, namespace, cluster, name, spec))


def group_key(*identity: str) -> str:
    """At most 32 characters, as shards require."""
    return names.GROUP_PREFIX + hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]


def read_record(obj: Json, installation: str | None) -> Record:
    """Without `installation` the seal is not checked."""
    meta, spec = read_meta(obj), msgspec.convert(obj["spec"], Spec)
    label = labels_of(obj).get(CLUSTER_LABEL, "")
    # The name tells the Cluster too. That Cluster has to see the record, or it would try to use the name.
    named = found[1] if (found := re.fullmatch(r"(.+)-vm\d+", meta.name)) else ""
    genuine = installation is None or spec.seal == _seal(
        installation, meta.namespace, label or named, meta.name, spec
    )
    cluster = intern((label or named) if genuine else (named or label))
    status, waiting = obj.get("status", {}), condition(obj, "Waiting")
    if waiting.get("status") != "True":
        waiting = {}
    outdated = condition(obj, "Outdated")
    finalizers = obj["metadata"].get("finalizers") or ()
    return Record(
        meta=meta,
        cluster=cluster,
        spec=spec,
        status=Status(
            intern(status.get("phase", "")),
            status.get("nodeName", ""),
            waiting.get("reason", ""),
            waiting.get("message", ""),
            outdated.get("message", ""),
        ),
        notes=_read_notes(annotations_of(obj).get(names.NOTES_ANNOTATION)),
        waiting_since=parse_time(waiting.get("lastTransitionTime")) or 0,
        outdated_since=parse_time(outdated.get("lastTransitionTime")) or 0,
        ready=holds(obj, "Ready"),
        ready_since=parse_time(condition(obj, "Ready").get("lastTransitionTime")) or 0,
        finalized=names.FINALIZER in finalizers,
        other_finalizers=tuple(each for each in finalizers if each != names.FINALIZER),
        urged=spec.replace and annotations_of(obj).get(names.REPLACE_ANNOTATION) == names.REPLACE_NOW,
        genuine=genuine,
        labelled=bool(label),
    )


def _read_notes(text: str | None) -> Notes:
    """Field by field, so that one which is unreadable, or is a later release's, costs no other."""
    if not text:
        return _NO_NOTES
    try:
        stored = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        stored = {_SET_ASIDE: text}
    read = {key: value for key, value in stored.items() if _is_readable(key, value)}
    unread = {key: value for key, value in stored.items() if key not in read}
    damaged = tuple(sorted(key for key in unread if key in _NOTE_NAMES or key == _SET_ASIDE))
    notes = msgspec.convert(read, Notes)
    return msgspec.structs.replace(notes, unread=unread, damaged=damaged) if unread else notes


def _is_readable(key: str, value: object) -> bool:
    try:
        return key in _NOTE_NAMES and msgspec.convert({key: value}, Notes) is not None
    except msgspec.ValidationError:
        return False


def notes_annotation(notes: Notes) -> dict[str, str | None]:
    """As a merge patch takes it."""
    own = {key: value for key, value in msgspec.to_builtins(notes).items() if key in _NOTE_NAMES}
    stored = {**notes.unread, **own}
    if displaced := sorted(own.keys() & notes.unread.keys()):
        stored[_SET_ASIDE] = {
            key: notes.unread[key] for key in (*displaced, _SET_ASIDE) if key in notes.unread
        }
    text = msgspec.json.encode(stored, order="sorted").decode() if stored else None
    return {names.NOTES_ANNOTATION: text}


def manifest(namespace: str, cluster: str, name: str, spec: Spec) -> Json:
    return {
        "apiVersion": POSTGRES_MACHINES.api_version,
        "kind": POSTGRES_MACHINES.kind,
        "metadata": {
            "name": name,
            "namespace": namespace,
            "labels": {CLUSTER_LABEL: cluster},
            "finalizers": [names.FINALIZER],
        },
        "spec": {"instance": "", **msgspec.to_builtins(spec)},
    }


def owned_by(cluster: Meta) -> list[Json]:
    # Not blocking: a VM that is retained for its volume must not hold up the Cluster's deletion.
    owner = {"apiVersion": CLUSTERS.api_version, "kind": CLUSTERS.kind, "controller": True}
    return [{**owner, "name": cluster.name, "uid": cluster.uid}]


def stamp(record: Record, spec: Spec) -> str:
    """The record as we keep it on its Node, from where `doctor` can give it back."""
    lasting = msgspec.structs.replace(spec, notice=None, replace=False, assume_lost=False)
    body = manifest(record.meta.namespace, record.cluster, record.meta.name, lasting)
    return msgspec.json.encode(body, order="sorted").decode()
