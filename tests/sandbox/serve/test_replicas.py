"""Two replicas: both serve hooks, and one acts."""

import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from cnpg_nstance import names
from cnpg_nstance.kube.resources import LEASES
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.processes import Children
from tests.harness.database import watched_database
from tests.harness.replica import Replica, operators_replica
from tests.harness.sandbox import COMMAND


@pytest.fixture
def leader(sandbox, access, tmp_path):
    """The first to start. The operator calls the other, as a Service does when this one is not ready."""
    with tempfile.TemporaryDirectory() as sockets, closing(Children(tmp_path)) as children:
        replica = Replica(Path(sockets), tmp_path / "leader.log")
        flags = [
            f"--config={sandbox.folder.config}",
            f"--plugin-path={sockets}",
            "--leader-elect",
            access.flag,
        ]
        replica.process = children.start(
            "leader", [*COMMAND, "serve", *flags, *replica.flags], env={}
        ).process
        replica.ready().wait(replica.leads, "the first replica to lead")
        yield replica


def test_a_paused_leader_is_replaced_and_does_no_harm_when_it_wakes(sandbox, access, leader):
    def writes():
        return [each for each in access.writes() if each["objectRef"]["resource"] != "leases"]

    with (
        operators_replica(sandbox, "--leader-elect") as other,
        other.always_answering(),
        watched_database(sandbox) as db,
    ):
        with sandbox.fault("hold_boot"):
            with leader.always_answering():
                db.create(2).wait(lambda: db.phases() == ["Joining"] * 2, "two VMs to boot")
                db.wait(lambda: any(record["spec"]["instance"] for record in db.records()), "an assignment")
            assert writes()
            assert not other.leads()
            leader.process.send_signal(signal.SIGSTOP)
        # The Nodes that join now are work that the old leader finds waiting when it wakes.
        db.settled()
        assert other.leads()
        before, calls, pods = writes(), len(sandbox.shard_calls()), db.uids()

        leader.process.send_signal(signal.SIGCONT)
        with leader.always_answering():
            leader.wait_for_log("lost Lease")
            leader.wait(lambda: leader.metric("machines", phase="Ready") == 2, "its caches to catch up")
        assert (leader.leads(), other.leads()) == (False, True)
        assert (leader.metric("machine_info"), other.metric("machine_info")) == (None, 2)
        assert writes() == before
        changes = {"CreateInstance", "DeleteInstance", "AcknowledgeDrained", "UpsertGroup", "DeleteGroup"}
        assert changes.isdisjoint(call["rpc"] for call in sandbox.shard_calls()[calls:])
        assert (db.uids(), len(db.watcher.ledger())) == (pods, 2)
        leader.process.kill()


def test_sigterm_hands_the_lease_over(sandbox, leader):
    kube = sandbox.kube
    with operators_replica(sandbox, "--leader-elect") as other:
        lease = kube.get(LEASES, NAMESPACE, names.LEASE)
        with other.always_answering():
            leader.process.terminate()
            assert leader.process.wait(60) == 0
            other.wait(other.leads, "the hand-over")
    changes = kube.watch(
        LEASES, NAMESPACE, version=lease["metadata"]["resourceVersion"], fields=f"metadata.name={names.LEASE}"
    )
    holders = (each["spec"].get("holderIdentity") for _, each in changes)
    # Given up, and not left to run out.
    assert not next(holder for holder in holders if holder != lease["spec"]["holderIdentity"])
    assert not list(leader.sockets.iterdir())


def test_killing_the_leader_costs_the_other_no_call(sandbox, leader):
    with operators_replica(sandbox, "--leader-elect") as other, other.always_answering():
        leader.process.kill()
        leader.process.wait()
