"""What happens to a database while its clients work. The tests and the benchmark play the same events."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cnpg_nstance.kube.resources import CLUSTERS, PODS
from cnpg_nstance.sandbox.objects import deleting, node_of, ready
from cnpg_nstance.text.values import format_time
from tests.e2e import referee
from tests.e2e.application import EVERY_CLIENT
from tests.e2e.database import NAMESPACE, Database
from tests.e2e.stack import install

NOTICES_APART_SECONDS = 15
# After the last instance has started. A replica that has diverged never becomes Ready.
_SETTLING_SECONDS = 90


@dataclass(frozen=True)
class Event:
    title: str
    act: Callable
    # Arguments of Database.
    cluster: dict = field(default_factory=dict)
    plugin: Callable = install.service
    clients: tuple = EVERY_CLIENT
    # It leaves the stack as it found it, if the database comes through whole.
    repeatable: bool = True
    kind: type = Database

    @property
    def has_plugin(self):
        return self.plugin is not install.without_plugin

    def create(self, stack, **arguments):
        return self.kind(stack, with_plugin=self.has_plugin, **self.cluster, **arguments)


@dataclass(frozen=True)
class Outcome:
    verdict: referee.Verdict
    # By client, its longest: (from, to).
    gaps: dict
    settled: bool
    began: float


def play(db, act, clients=EVERY_CLIENT):
    """Runs the clients from before the event until it is over."""
    stack = db.stack
    with db.clients(clients):
        start = time.monotonic()
        act(db)
        stack.wait(db.has_moved, "every instance to run where it may stay")
        settled = stack.happens_within(_SETTLING_SECONDS, db.is_settled)
        db.application.await_service(clients)
        end = time.monotonic()
    gaps = {client: referee.longest_gap(db.application.tries, client, start, end) for client in clients}
    db.step("longest gaps: " + ", ".join(f"{name} {to - since:.1f} s" for name, (since, to) in gaps.items()))
    lines = (f"{e.instance} {e.cause} {e.outcome} {e.seconds_without_primary} s" for e in db.history())
    db.step(f"history: {', '.join(lines)}")
    return Outcome(db.verdict(), gaps, settled, start)


def resize(db):
    db.resize()


def notice_for_the_primary(db):
    db.give_notice(db.vm_of(db.primary))


def notice_for_a_replica_with_a_reader(db):
    address = next(each.server for each in reversed(db.application.tries) if each.client == "held_reader")
    db.give_notice(db.vm_of(next(name for name, pod in db.pods.items() if pod["status"]["podIP"] == address)))


def notice_during_a_resize(db):
    """While the replica's new pod has its Node, and is not Ready yet."""
    (replica,) = db.replicas
    old = db.vm_of(replica).name
    db.resize()
    db.stack.wait(lambda: replica in db.pods and node_of(db.pods[replica]) not in ("", old), "the new pod")
    notice_for_the_primary(db)


def notices_for_all(db, primary_at=2, apart=NOTICES_APART_SECONDS, vms=None):
    """`vms` has the primary's first, and `primary_at` is its place in the order."""
    primary, *ordered = vms or _vms(db)
    ordered.insert(primary_at, primary)
    for place, vm in enumerate(ordered):
        time.sleep(apart if place else 0)  # a part of the event, and no wait for anything
        db.give_notice(vm)


def notices_for_all_during_a_resize(db):
    vms = _vms(db)
    _resize_until_a_replica_stops(db)
    notices_for_all(db, primary_at=0, apart=0, vms=vms)


def power_off_the_primary(db):
    db.stack.call(db.stack.cloud.power_off(db.vm_of(db.primary)))


def kill_the_primarys_host(db, says="running"):
    """Its cloud does not notice."""
    db.stack.call(db.stack.cloud.power_off(db.vm_of(db.primary), says=says))


def stop_the_primary(db):
    db.stack.call(db.stack.cloud.stop(db.vm_of(db.primary)))


def lose_the_plugins_leader(db):
    """Its whole Node, so that the Lease is not handed over and the Service still lists the pod."""
    stack = db.stack
    _resize_until_a_replica_stops(db)
    stack.call(stack.cloud.power_off(stack.cloud.vms[node_of(install.leader(stack))]))


def promote(db):
    """The write that `kubectl cnpg promote` makes."""
    target, now = db.replicas[0], format_time(time.time())
    db.step(f"promote {target}")
    status = {"targetPrimary": target, "targetPrimaryTimestamp": now, "phase": "Switchover in progress"}
    db.stack.kube.patch(CLUSTERS, NAMESPACE, db.name, {"status": status}, subresource="status")
    db.stack.wait(lambda: db.primary == target, "the promotion")


def delete_the_pod(db):
    name = db.primary
    db.step(f"delete pod {name}")
    uid = db.stack.kube.delete(PODS, NAMESPACE, name)["metadata"]["uid"]
    db.stack.wait(lambda: any(pod["metadata"]["uid"] != uid for pod in db.pods.values()), "a new pod")


def with_an_admin(blow):
    """An admin brings a new Node, but only after the failover, so as to have no part in it."""

    def act(db):
        stack, old, vm = db.stack, db.primary, db.vm_of(db.primary)
        blow(db)
        stack.wait(lambda: db.primary != old, "the failover")
        db.application.await_service(["held", "fresh"])
        db.add_node(vm.zone)
        stack.kubectl("taint", "node", vm.name, "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute")

    return act


def _vms(db):
    return [db.vm_of(instance) for instance in (db.primary, *db.replicas)]


def _resize_until_a_replica_stops(db):
    db.resize()
    db.stack.wait(
        lambda: any(deleting(pod) or not ready(pod) for pod in db.pods.values()), "a replica to stop"
    )


_ONE, _TWO = {"instances": 1}, {"instances": 2}
SYNCHRONOUS = {"postgresql": {"synchronous": {"method": "any", "number": 1}}}
# It ends before Kubernetes misses the Node, and after many renewals of the primary's Lease.
_SHORT_SHUTDOWN = {"smartShutdownTimeout": 20}
_ALONE = install.without_plugin

EVENTS = {
    "resize": Event("Resize", resize),
    "resize-2": Event("Resize of 2", resize, _TWO),
    "resize-sync": Event("Resize, synchronous", resize, SYNCHRONOUS),
    "leader-loss": Event(
        "Resize of 2, while the plugin's leader dies", lose_the_plugins_leader, _TWO, repeatable=False
    ),
    "notice": Event("Notice for the primary", notice_for_the_primary),
    "notice-local": Event(
        "Notice for the primary, local volumes", notice_for_the_primary, {"storage": "local"}
    ),
    "notice-sidecar": Event(
        "Notice for the primary, sidecar", notice_for_the_primary, plugin=install.sidecar
    ),
    "notice-helm": Event("Notice for the primary, Helm", notice_for_the_primary, plugin=install.helm),
    "notice-in-resize": Event("Notice for the primary in a resize of 2", notice_during_a_resize, _TWO),
    "notices": Event("Notices for all 3", notices_for_all),
    "notices-sync": Event("Notices for all 3, synchronous", notices_for_all, SYNCHRONOUS),
    "dead-host": Event("The primary's host dies", kill_the_primarys_host),
    "dead-host-sync": Event("The primary's host dies, synchronous", kill_the_primarys_host, SYNCHRONOUS),
    "stop": Event("The primary's VM is stopped in good order", stop_the_primary, _SHORT_SHUTDOWN),
    "power-off": Event("The primary's VM is powered off", power_off_the_primary),
    "power-off-single": Event("The VM of 1 is powered off", power_off_the_primary, _ONE),
    "resize-single": Event("Resize of 1", resize, _ONE),
    "resize-single-unused": Event("Resize of 1, no connection open", resize, _ONE, clients=("fresh",)),
    "notice-single": Event("Notice for 1", notice_for_the_primary, _ONE),
    # Under CloudNativePG alone.
    "promote": Event("Promote a replica", promote, plugin=_ALONE),
    "promote-sync": Event("Promote a replica, synchronous", promote, SYNCHRONOUS, _ALONE),
    "dead-node": Event("The primary's Node dies", with_an_admin(power_off_the_primary), plugin=_ALONE),
    "dead-node-sync": Event(
        "The primary's Node dies, synchronous", with_an_admin(power_off_the_primary), SYNCHRONOUS, _ALONE
    ),
    "stopped-node": Event(
        "The primary's Node is stopped in good order",
        with_an_admin(stop_the_primary),
        _SHORT_SHUTDOWN,
        _ALONE,
    ),
    "restart": Event("Restart the pod of 1, no connection open", delete_the_pod, _ONE, _ALONE, ("fresh",)),
}
