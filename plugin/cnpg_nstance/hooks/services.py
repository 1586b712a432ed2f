"""Identity, OperatorLifecycle and ReconcilerHooks: from a request's bytes to its answer's, in memory."""

import logging
from collections.abc import Callable, Mapping

import msgspec

from cnpg_nstance import __version__, names
from cnpg_nstance.cnpg.parameters import parse_parameters
from cnpg_nstance.cnpg.patch import build_patch
from cnpg_nstance.cnpg.payloads import Cluster, decode_cluster, decode_kind, decode_workload
from cnpg_nstance.cnpg.placement import Placement, Placements
from cnpg_nstance.config.model import Config
from cnpg_nstance.wire import cnpgi_identity_pb2 as identity
from cnpg_nstance.wire import cnpgi_lifecycle_pb2 as lifecycle
from cnpg_nstance.wire import cnpgi_reconciler_pb2 as reconciler

log = logging.getLogger(__name__)

Answer = Callable[[bytes], bytes]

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
# Not EVALUATE: CloudNativePG restarts every pod whose answer to it changes, before any VM exists.
_VERBS = lifecycle.OperatorLifecycleCapabilitiesResponse(
    lifecycle_capabilities=[
        lifecycle.OperatorLifecycleCapabilities(
            group=group, kind=kind, operation_types=[_Verb(type=_Verb.TYPE_CREATE)]
        )
        for group, kind in (("", "Pod"), ("batch", "Job"))
    ]
).SerializeToString()
_PATCHED_VERBS = (_Verb.TYPE_CREATE, _Verb.TYPE_EVALUATE)
_NO_PATCH = lifecycle.OperatorLifecycleResponse().SerializeToString()
_KINDS = reconciler.ReconcilerHooksCapabilitiesResult(
    reconciler_capabilities=[_Hooked(kind=_Hooked.KIND_CLUSTER), _Hooked(kind=_Hooked.KIND_BACKUP)]
).SerializeToString()
_CONTINUE = reconciler.ReconcilerHooksResult(
    behavior=reconciler.ReconcilerHooksResult.BEHAVIOR_CONTINUE
).SerializeToString()


class Hooks:
    """An answer raises only for a request that cannot be read, or for a new Cluster's bad parameters."""

    def __init__(self, config: Config | None, placements: Placements) -> None:
        self.config = config  # without one, parameters get only the checks that need none
        self._placements = placements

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
        if verb not in _PATCHED_VERBS:
            decode_kind(request.object_definition)  # at DELETE it may have nothing but a name
            return _NO_PATCH
        workload = decode_workload(request.object_definition)
        if workload is None or cluster.stanza is None:
            return _NO_PATCH
        patch = build_patch(cluster, workload, self._placement(cluster, workload.instance))
        if verb == _Verb.TYPE_CREATE:
            self._wake(cluster)
        if not patch:
            return _NO_PATCH
        return lifecycle.OperatorLifecycleResponse(json_patch=msgspec.json.encode(patch)).SerializeToString()

    def _pre(self, message: bytes) -> bytes:
        cluster, kind = self._reconciling(message)
        # An error shows in the Cluster's phase, but it also skips failover: only before the first instance.
        if kind != "Backup" and not cluster.has_started and (stanza := cluster.stanza):
            parse_parameters(stanza.raw_parameters(), self.config, cluster.metadata.namespace)
        return _CONTINUE

    def _post(self, message: bytes) -> bytes:
        self._reconciling(message)
        return _CONTINUE

    def _reconciling(self, message: bytes) -> tuple[Cluster, str]:
        """Wakes our own reconcile. Returns the Cluster and the kind that CloudNativePG is reconciling."""
        request = reconciler.ReconcilerHooksRequest.FromString(message)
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
