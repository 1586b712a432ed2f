"""The few fields that the hooks read of the JSON that CloudNativePG sends. The rest is skipped unparsed."""

from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field

from cnpg_nstance import names
from cnpg_nstance.cnpg.parameters import ParameterError
from cnpg_nstance.errors import UserError
from cnpg_nstance.kube.resources import Json

_T = TypeVar("_T")


class PayloadError(UserError):
    """Not the JSON of the object that was expected."""


class _Fields(Struct, rename="camel", frozen=True, gc=False):
    """Go writes null for what it has not set, so every collection is optional."""


class Stanza(_Fields, frozen=True):
    name: str = ""
    enabled: bool | None = None
    # Left as JSON, so that no parameter can fail a hook that does not read them.
    parameters: Raw = Raw(b"null")

    def raw_parameters(self) -> dict[str, str]:
        try:
            return _decode(_PARAMETERS, self.parameters, "The parameters") or {}
        except PayloadError as error:
            raise ParameterError(str(error)) from None


class _ClusterMetadata(_Fields, frozen=True):
    name: str
    namespace: str = "default"
    uid: str = ""


class _MaintenanceWindow(_Fields, frozen=True):
    reuse_pvc: bool | None = field(default=None, name="reusePVC")


class _Tablespace(_Fields, frozen=True):
    name: str = ""
    temporary: bool | None = None


class _ClusterSpec(_Fields, frozen=True):
    tablespaces: list[_Tablespace] | None = None
    plugins: list[Stanza] | None = None
    node_maintenance_window: _MaintenanceWindow | None = None


class _Condition(_Fields, frozen=True):
    type: str = ""
    status: str = ""


class _ClusterStatus(_Fields, frozen=True):
    conditions: list[_Condition] | None = None
    latest_generated_node: int | None = None
    target_primary: str | None = None
    current_primary: str | None = None


class Cluster(_Fields, frozen=True):
    metadata: _ClusterMetadata
    spec: _ClusterSpec = _ClusterSpec()
    status: _ClusterStatus | None = None

    @property
    def stanza(self) -> Stanza | None:
        """Ours, if it is there and enabled."""
        for stanza in self.spec.plugins or ():
            if stanza.name == names.PLUGIN and stanza.enabled is not False:
                return stanza
        return None

    @property
    def has_started(self) -> bool:
        status = self.status
        return status is not None and bool(
            status.latest_generated_node
            or status.target_primary
            or status.current_primary
            or _Condition("Initialized", "True") in (status.conditions or ())
        )

    @property
    def temporary_tablespaces(self) -> list[str]:
        return [each.name for each in self.spec.tablespaces or () if each.temporary]

    @property
    def discards_volumes_of_unschedulable_pods(self) -> bool:
        window = self.spec.node_maintenance_window
        return window is not None and window.reuse_pvc is False


class Named(_Fields, frozen=True):
    name: str = ""


class Toleration(_Fields, frozen=True):
    key: str | None = None
    operator: str | None = None
    effect: str | None = None


class _Mount(_Fields, frozen=True):
    mount_path: str = ""
    name: str = ""


class Container(_Fields, frozen=True):
    name: str = ""
    volume_mounts: list[_Mount] | None = None
    # Left as JSON: they are only ever copied.
    image: Raw = Raw(b"null")
    image_pull_policy: Raw = Raw(b"null")
    resources: Raw = Raw(b"null")
    security_context: Raw = Raw(b"null")


class PodSpec(_Fields, frozen=True):
    containers: list[Container]
    init_containers: list[Named] | None = None
    volumes: list[Named] | None = None
    node_name: str | None = None
    node_selector: dict[str, str] | None = None
    tolerations: list[Toleration] | None = None
    scheduling_gates: list[Named] | None = None


class _Labels(_Fields, frozen=True):
    instance: str | None = field(default=None, name="cnpg.io/instanceName")
    job_role: str | None = field(default=None, name="cnpg.io/jobRole")


class _Metadata(_Fields, frozen=True):
    labels: _Labels | None = None


class _Labelled(_Fields, frozen=True, kw_only=True):
    metadata: _Metadata | None = None

    @property
    def labels(self) -> _Labels:
        return (self.metadata and self.metadata.labels) or _Labels()


class _Template(_Labelled, frozen=True):
    spec: PodSpec


class _JobSpec(_Fields, frozen=True):
    template: _Template


class _Pod(_Labelled, frozen=True, tag_field="kind", tag="Pod"):
    spec: PodSpec
    api_version: str = "v1"


class _Job(_Labelled, frozen=True, tag_field="kind", tag="Job"):
    spec: _JobSpec
    api_version: str = "batch/v1"


class _Header(_Fields, frozen=True):
    kind: str = ""
    api_version: str = ""


class Workload(_Fields, frozen=True):
    """A Pod or a Job, as the patch sees either."""

    spec: PodSpec
    spec_pointer: str
    main_container: str | None
    instance: str | None


_CLUSTER = msgspec.json.Decoder(Cluster)
_POD_OR_JOB: msgspec.json.Decoder[_Pod | _Job] = msgspec.json.Decoder(_Pod | _Job)
_WHOLE: msgspec.json.Decoder[Json] = msgspec.json.Decoder(Json)
_HEADER = msgspec.json.Decoder(_Header)
_PARAMETERS: msgspec.json.Decoder[dict[str, str] | None] = msgspec.json.Decoder(dict[str, str] | None)
_API_VERSIONS = {"Pod": "v1", "Job": "batch/v1"}


def decode_cluster(payload: bytes) -> Cluster:
    return _decode(_CLUSTER, payload, "The Cluster")


def decode_whole(payload: bytes) -> Json:
    """For the few answers that depend on more than these fields."""
    return _decode(_WHOLE, payload, "The object")


def decode_kind(payload: bytes) -> str:
    return _decode(_HEADER, payload, "The object").kind


def decode_workload(payload: bytes) -> Workload | None:
    """None for an object of any other kind."""
    try:
        decoded = _decode(_POD_OR_JOB, payload, "The object")
    except PayloadError:
        header = _decode(_HEADER, payload, "The object")
        ours = header.kind in _API_VERSIONS and header.api_version in ("", _API_VERSIONS[header.kind])
        if ours or not header.kind:
            raise
        return None
    if isinstance(decoded, _Pod):
        kind, workload = "Pod", Workload(decoded.spec, "/spec", "postgres", decoded.labels.instance)
    else:
        template = decoded.spec.template
        role = template.labels.job_role or decoded.labels.job_role
        instance = template.labels.instance or decoded.labels.instance
        kind, workload = "Job", Workload(template.spec, "/spec/template/spec", role, instance)
    if decoded.api_version != _API_VERSIONS[kind]:
        return None
    if not workload.spec.containers:
        raise PayloadError(f"The {kind} has no containers.")
    return workload


def _decode(decoder: "msgspec.json.Decoder[_T]", payload: bytes | Raw, what: str) -> _T:
    try:
        return decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = str(error)[:300] if len(payload) else "it is empty"
        raise PayloadError(f"{what} cannot be read: {cause}.") from None
