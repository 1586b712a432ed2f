"""Identity, OperatorLifecycle and ReconcilerHooks: from a request's bytes to its answer's, in memory."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec

from cnpg_nstance import __version__, names
from cnpg_nstance.cnpg.parameters import ParameterError, parse_parameters, sizes_itself
from cnpg_nstance.cnpg.patch import AutoSizing, build_patch
from cnpg_nstance.cnpg.payloads import Cluster, decode_cluster, decode_kind, decode_whole, decode_workload
from cnpg_nstance.cnpg.placement import Placement, Placements
from cnpg_nstance.config.model import Config
from cnpg_nstance.errors import UserError
from cnpg_nstance.wire import cnpgi_identity_pb2 as identity
from cnpg_nstance.wire import cnpgi_lifecycle_pb2 as lifecycle
from cnpg_nstance.wire import cnpgi_reconciler_pb2 as reconciler

log = logging.getLogger(__name__)

Answer = Callable[[bytes], bytes]
T = TypeVar("T")

_Service = identity.PluginCapability.Service
_Verb = lifecycle.OperatorOperationType
_Hooked = reconciler.ReconcilerHooksCapability

_METADATA = identity.GetPluginMetadataResponse(
    name=names.PLUGIN,
    version=__version__,
    display_name="cnpg-nstance",
    description="Gives every PostgreSQL instance its own Nstance VM",
    license="Apache-2.0",
    license_url="https://www.apache.org/licenses/LICENSE-2.0",
    maturity="alpha",
).SerializeToString()
_SERVICES = identity.GetPluginCapabilitiesResponse(
    capabilities=[
        identity.PluginCapability(service=_Service(type=service))
        for service in (_Service.TYPE_LIFECYCLE_SERVICE, _Service.TYPE_RECONCILER_HOOKS)
    ]
).SerializeToString()
_READY = identity.ProbeResponse(ready=True).SerializeToString()
_VERBS = lifecycle.OperatorLifecycleCapabilitiesResponse(
    lifecycle_capabilities=[
        lifecycle.OperatorLifecycleCapabilities(
            group=group, kind=kind, operation_types=[_Verb(type=verb) for verb in verbs]
        )
        for group, kind, verbs in (
            ("", "Pod", (_Verb.TYPE_CREATE, _Verb.TYPE_EVALUATE)),
            ("batch", "Job", (_Verb.TYPE_CREATE,)),
        )
    ]
).SerializeToString()
_NO_PATCH = lifecycle.OperatorLifecycleResponse().SerializeToString()
_KINDS = reconciler.ReconcilerHooksCapabilitiesResult(
    reconciler_capabilities=[_Hooked(kind=_Hooked.KIND_CLUSTER), _Hooked(kind=_Hooked.KIND_BACKUP)]
).SerializeToString()
_CONTINUE = reconciler.ReconcilerHooksResult(
    behavior=reconciler.ReconcilerHooksResult.BEHAVIOR_CONTINUE
).SerializeToString()


class RestartHeld(UserError):
    """CloudNativePG only logs a failed EVALUATE of a running pod, and leaves that pod alone."""


class Hooks:
    """An answer raises only for an unreadable request, a new Cluster's bad parameters, or a held restart."""

    def __init__(self, config: Config | None, placements: Placements) -> None:
        self.config = config  # without one, parameters get only the checks that need none
        self._placements = placements
        # By Cluster: a restart was held in the pass that is under way, and this is when to ask again.
        self._ask_again: dict[str, int] = {}

    def services(self) -> Mapping[str, Mapping[str, Answer]]:
        return {
            "cnpgi.identity.v1.Identity": {
                "GetPluginMetadata": lambda _: _METADATA,
                "GetPluginCapabilities": lambda _: _SERVICES,
                "Probe": lambda _: _READY,
            },
            "cnpgi.operator_lifecycle.v1.OperatorLifecycle": {
                "GetCapabilities": lambda _: _VERBS,
                "LifecycleHook": self._lifecycle,
            },
            "cnpgi.reconciler.v1.ReconcilerHooks": {
                "GetCapabilities": lambda _: _KINDS,
                "Pre": self._pre,
                "Post": self._post,
            },
        }

    def _lifecycle(self, message: bytes) -> bytes:
        request = lifecycle.OperatorLifecycleRequest.FromString(message)
        cluster = decode_cluster(request.cluster_definition)
        verb = request.operation_type.type
        if verb != _Verb.TYPE_CREATE:
            kind = decode_kind(request.object_definition)  # at DELETE it may have nothing but a name
            if (verb, kind) == (_Verb.TYPE_EVALUATE, "Pod"):
                self._evaluate(cluster, request)
            # Never a patch: CloudNativePG restarts every pod whose answer to EVALUATE changes.
            return _NO_PATCH
        workload = decode_workload(request.object_definition)
        if workload is None or cluster.stanza is None:
            return _NO_PATCH
        placement = self._placement(cluster, workload.instance)
        auto = self._auto_sizing(cluster, workload.instance, request) if workload.instance else None
        patch = build_patch(cluster, workload, placement, auto)
        self._wake(cluster)
        if not patch:
            return _NO_PATCH
        return lifecycle.OperatorLifecycleResponse(json_patch=msgspec.json.encode(patch)).SerializeToString()

    def _evaluate(self, cluster: Cluster, request: lifecycle.OperatorLifecycleRequest) -> None:
        config, payloads = self.config, (request.cluster_definition, request.object_definition)
        if config is None or cluster.stanza is None:
            return
        if held := _or_none(lambda: self._placements.hold_restart(config, *map(decode_whole, payloads))):
            self._ask_again[cluster.metadata.uid] = held.seconds
            raise RestartHeld(f"{names.PLUGIN} holds this restart: {held.why}")

    def _auto_sizing(
        self, cluster: Cluster, instance: str, request: lifecycle.OperatorLifecycleRequest
    ) -> AutoSizing | None:
        namespace, parameters = cluster.metadata.namespace, {}
        with suppress(ParameterError):
            parameters = cluster.stanza.raw_parameters() if cluster.stanza else {}
        if not sizes_itself(parameters, self.config, namespace):
            return None
        share = _or_none(lambda: self._placements.share(namespace, cluster.metadata.name, instance))
        return AutoSizing(
            decode_whole(request.cluster_definition), decode_whole(request.object_definition), share
        )

    def _pre(self, message: bytes) -> bytes:
        request = reconciler.ReconcilerHooksRequest.FromString(message)
        (cluster, kind), config = self._reconciling(request), self.config
        if kind == "Backup" or not (stanza := cluster.stanza):
            return _CONTINUE
        # An error shows in the Cluster's phase, but it also skips failover: only before the first instance.
        if not cluster.has_started:
            parse_parameters(stanza.raw_parameters(), config, cluster.metadata.namespace)
        if config is None:
            return _CONTINUE
        return _go_on(
            _or_none(lambda: self._placements.hold_pass(config, decode_whole(request.cluster_definition)))
        )

    def _post(self, message: bytes) -> bytes:
        cluster, kind = self._reconciling(reconciler.ReconcilerHooksRequest.FromString(message))
        # Nothing else would bring CloudNativePG back to a restart that we have held.
        return _go_on(None if kind == "Backup" else self._ask_again.pop(cluster.metadata.uid, None))

    def _reconciling(self, request: reconciler.ReconcilerHooksRequest) -> tuple[Cluster, str]:
        """Wakes our own reconcile. Returns the Cluster and the kind that CloudNativePG is reconciling."""
        cluster = decode_cluster(request.cluster_definition)
        resource = request.resource_definition
        kind = decode_kind(resource) if resource else "Cluster"
        self._wake(cluster)
        return cluster, kind

    def _placement(self, cluster: Cluster, instance: str | None) -> Placement:
        metadata = cluster.metadata
        try:
            if instance:
                return self._placements.placement(metadata.namespace, metadata.name, metadata.uid, instance)
        except Exception:
            log.exception("Gating %s/%s, since its VM could not be looked up", metadata.namespace, instance)
        return Placement.WAITING

    def _wake(self, cluster: Cluster) -> None:
        metadata = cluster.metadata
        try:
            self._placements.wake(metadata.namespace, metadata.name)
        except Exception:
            log.exception(
                "Could not wake the controller for Cluster %s/%s", metadata.namespace, metadata.name
            )


def _go_on(unless_for: int | None) -> bytes:
    if not unless_for:
        return _CONTINUE
    requeue = reconciler.ReconcilerHooksResult.BEHAVIOR_REQUEUE
    return reconciler.ReconcilerHooksResult(behavior=requeue, requeue_after=unless_for).SerializeToString()


def _or_none(look_up: Callable[[], T]) -> T | None:
    """A fault of ours must not stop CloudNativePG."""
    try:
        return look_up()
    except Exception:
        log.exception("A look-up has failed, so CloudNativePG goes on as it would without it")
        return None
