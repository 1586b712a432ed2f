"""For each reason that the plugin can show: whether it is true, and the remedy of docs/waiting.md.

Both take the Cluster (a `Subject`) and the row of `status` that shows the reason. A remedy is applied only
if its reason is true, and returns whether it changed anything. Only a choice that is a person's to make has
one: to give up commits, to approve a stop of writes, or to correct their own input. Any other reason must
pass by itself, at the latest when the trouble in PASSING has ended.
"""

from cnpg_nstance.sandbox.objects import fences
from tests.harness.chaos.explorer import remedies as fix
from tests.harness.chaos.explorer.lookout import MANY


def _down(db, row):
    return not db.is_healthy()


def _ending(action):
    """For a reason that is true while steps of this kind are in effect, and whose remedy is to end them."""
    return lambda db, row: db.stage.is_in_effect(action, db), lambda db, row: db.stage.end(action, db)


def _under(*actions):
    return lambda db, row: any(db.stage.is_in_effect(action, db) for action in actions)


def _end(*actions):
    return lambda db, row: any([db.stage.end(action, db) for action in actions])  # noqa: C419 - all of them


def _is_behind(db, row):
    return not all(map(db.streams, db.members())) or _under("lag", "no_streaming")(db, row)


def _has_unshared_commits(db, row):
    """Or no replica that is up, and so could be known to have them."""
    copies, primary = db.copies(), db.primary()
    heirs = [copies[name] for name in copies if name != primary and db.is_up(name)]
    return (
        primary in copies
        and not db.is_up(primary)
        and all(each.position < copies[primary].position for each in heirs)
    )


def _end_hang(db, row):
    """Only one that the plugin may not end, since the VM has data or its shard or many Nodes are silent."""
    stage = db.stage
    silent = [vm for vm in stage.cloud.live() if vm.node and not stage.world.alive(vm.node)]
    holds_data = row.node in map(db.volume_host, db.copies()) and not db.is_up(db.primary())
    return stage.end("shard_down", db) or ((holds_data or len(silent) >= MANY) and stage.end("hang", db))


def _never_joined(db, row):
    return any(not vm.node and (vm.ended_by or not vm.joins) for vm in db.launched)


def _left_a_clone(db, row):
    ids = {record["spec"]["instanceID"] for record in db.records()}
    return any(vm.instance_id in ids and vm not in db.launched for vm in db.stage.cloud.undeleted())


def _wasted_a_vm(db, row):
    return _never_joined(db, row) or _left_a_clone(db, row)


def _had_a_bad_image(db, row):
    """Or a VM that hung, or died while its shard had forgotten it: these look the same from outside."""
    referee = db.stage.referee
    died_unseen = {vm.number for vm in db.launched if vm.ended_by} & referee.forgotten
    return any(vm.bad_image or vm.number in referee.hung | died_unseen for vm in db.launched)


def _never_got_going(db, row):
    cut_off = any(step.do == "no_streaming" for step in db.stage.troubles(db, since=0))
    return cut_off or _had_a_bad_image(db, row)


def _has_no_pod(db, row):
    return not db.pod(row.instance) and not db.is_up(row.instance)


def _anyone_failed(db, row):
    return any(_never_got_going(each, row) or _wasted_a_vm(each, row) for each in db.stage.subjects)


def _cannot_be_sure(db, row):
    """Its shard has forgotten VMs, or may have, or more than one of them is down."""
    lost = [vm for vm in db.stage.cloud.ledger() if vm.node and not db.stage.world.alive(vm.node)]
    return bool(db.stage.referee.forgotten) or len(lost) > 1 or "on Proxmox" in row.message


def _booting(db, row):
    return any(not vm.node for vm in db.vms())


def _others_move(db, row):
    return any(len(each.vms()) > len(each.members()) for each in db.stage.subjects if each is not db)


def _stays_for_data(db, row):
    return row.node in map(db.volume_host, db.members())


REASONS = {
    # Getting a VM
    "Starting": (lambda db, row: not row.node, None),
    "Joining": (_booting, None),
    "BadParameters": _ending("typo"),
    "LimitReached": _ending("limit"),
    "ShardUnavailable": (_under("shard_down"), None),
    "CreateFailed": (lambda db, row: _under("sold_out")(db, row) or _left_a_clone(db, row), None),
    "TooManyVMs": (lambda db, row: len(db.vms()) > db.size, None),
    "NeverJoined": (_never_joined, None),
    "GaveUp": (_wasted_a_vm, None),
    # Placing a pod
    "DoesNotFit": _ending("oversize"),
    "Unschedulable": _ending("oversize"),
    "PodRefused": _ending("refuse_pods"),
    "NodeCordoned": (lambda db, row: row.node in db.stage.referee.persons_cordons, None),
    "NodeNotReady": (lambda db, row: row.node and not db.stage.world.reads_ready(row.node), None),
    "ShardDoubted": (_cannot_be_sure, fix.look_in_the_cloud),
    "InstanceNotReady": (lambda db, row: not db.is_up(row.instance), fix.heal_instance),
    "NoPod": (_has_no_pod, lambda db, row: db.stage.end("refuse_pods", db)),
    "NeverReady": (_never_got_going, fix.leave_bad_image),
    # A planned move is held
    "RolloutStopped": (_anyone_failed, fix.mend_every_template),
    "ClusterUnhealthy": (_down, None),
    "JobRunning": (lambda db, row: bool(db.jobs()), None),
    "BackupRunning": _ending("backup"),
    "Fenced": (lambda db, row: bool(fences(db.cluster)), None),
    "Paused": _ending("pause"),
    "OutsideWindow": (lambda db, row: db.is_outside_its_window(), lambda db, row: db.stage.end("window", db)),
    "CannotEvacuate": (
        lambda db, row: db.evacuating and (db.instances < 3 or db.shape.synchronous),
        fix.allow_evacuation,
    ),
    "NoSpareCopy": (lambda db, row: db.evacuating and not db.is_whole(), None),
    "Hibernating": (lambda db, row: db.hibernating, fix.wake),
    "TooManyMoves": (_others_move, fix.allow_more_moves),
    "NotItsTurn": (lambda db, row: len(db.records()) > 1, None),
    "NeedsApproval": (lambda db, row: db.shape.synchronous or row.node.startswith("worker"), fix.approve),
    "NeedsPromotion": (lambda db, row: db.node(db.primary()).startswith("worker"), fix.promote),
    "PluginDisabled": (lambda db, row: db.stanza == "disabled", None),
    "SurgeReset": (lambda db, row: db.name in db.stage.referee.resets, fix.ignore_instances),
    "ReplicaBehind": (_is_behind, fix.clone_diverged_replicas),
    "WALUnknown": (_down, None),
    # During a move
    "Surging": (lambda db, row: bool(db.surge), None),
    "NewVM": (lambda db, row: any(each["spec"].get("nodeName") is None for each in db.records()), None),
    "Switchover": (lambda db, row: row.role == "primary", fix.clone_diverged_replicas),
    "Stopping": (lambda db, row: db.pod(row.instance) is not None, None),
    "NoHealthyPrimary": (lambda db, row: not db.is_up(db.primary()), fix.overrule_quorum),
    "LocalVolume": (lambda db, row: db.local, fix.allow_rebuilds),
    "OnlyCopy": (lambda db, row: db.local and set(db.copies()) <= {row.instance}, fix.add_instance),
    "CommitsAtRisk": (_has_unshared_commits, fix.stop_the_crashes),
    "DataLost": (lambda db, row: not db.copies(), fix.give_up_cluster),
    # Releasing a VM
    "PodsRunning": (lambda db, row: row.node in map(db.node, db.pods()), None),
    "VolumeAttached": (lambda db, row: bool(row.node), None),
    "VolumeRetained": (_stays_for_data, None),
    "Unconfirmed": (lambda db, row: True, None),
}
# For a reason that is true, how the trouble behind it ends. Each returns whether any was in effect.
PASSING = {
    "ShardUnavailable": _end("shard_down"),
    "CreateFailed": _end("sold_out"),
    **dict.fromkeys(("NeverJoined", "GaveUp"), _end("never_join", "sold_out")),
    **dict.fromkeys(("NodeNotReady", "ShardDoubted"), _end_hang),
    "ReplicaBehind": _end("lag", "no_streaming"),
    "CommitsAtRisk": _end("sold_out", "never_join", "shard_down"),
}
# Any other reason is false once the Cluster is deleted.
OUTLAST_A_CLUSTER = (
    *("ShardUnavailable", "ShardDoubted", "NodeNotReady"),
    *("PodsRunning", "VolumeAttached", "Unconfirmed"),
)
