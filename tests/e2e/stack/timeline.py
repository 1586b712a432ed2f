"""What happened in a stack, one line each, for a person to read."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from cnpg_nstance.sandbox.objects import (
    ROLE_LABEL,
    condition,
    deleting,
    label,
    name_of,
    node_of,
    phase,
    primaries,
    ready,
    taint_keys,
)


@dataclass(frozen=True, order=True)
class Entry:
    # Of the monotonic clock, which the clients' process shares.
    time: float
    source: str
    text: str


class Timeline:
    def __init__(self, logs):
        self.entries = []
        self._logs = logs
        self._started = time.monotonic()
        self._wall_offset = time.time() - self._started

    def note(self, source, text, at=None):
        self.entries.append(entry := Entry(at or time.monotonic(), source, text))
        # Written at once, so that a run that is killed leaves it too.
        with (self._logs / "timeline.txt").open("a") as file:
            print(self._line(entry), file=file)

    def sort(self):
        (self._logs / "timeline.txt").write_text("".join(f"{self._line(e)}\n" for e in sorted(self.entries)))

    def follow(self, watches):
        for source, cache, describe in (
            ("node", watches.nodes, _node),
            ("pod", watches.pods, _pod),
            ("cluster", watches.clusters, _cluster),
            ("record", watches.records, _record),
        ):
            cache.on_change(self._noting(source, describe))
        watches.events.on_change(self._note_event)
        watches.pods.on_change(self._keep_logs)

    def _line(self, entry):
        clock = time.strftime("%H:%M:%S", time.gmtime(entry.time + self._wall_offset))
        return f"{clock} {entry.time - self._started:7.1f}  {entry.source:<8}{entry.text}"

    def _noting(self, source, describe):
        def changed(old, new):
            before, after = (", ".join(filter(None, describe(o))) if o else "gone" for o in (old, new))
            if before != after:
                self.note(source, f"{name_of(new or old)}: {after}")

        return changed

    def _note_event(self, old, new):
        about = new["involvedObject"] if new and not old else {}
        if about.get("kind") == "Cluster" or (about.get("kind") == "Pod" and new["type"] == "Warning"):
            self.note("event", f"{about['name']}: {new['reason']}: {' '.join(new['message'].split())[:200]}")

    def _keep_logs(self, old, new):
        """A kubelet deletes a pod's logs with the pod, so link them elsewhere first."""
        pod = new or old
        uid = pod["metadata"]["uid"]
        for log in self._logs.glob(f"{node_of(pod) or '-'}/pods/*_{uid}/*/*.log"):
            with suppress(FileExistsError, FileNotFoundError):
                os.link(
                    log, self._logs / f"{name_of(pod)}.{node_of(pod)}.{log.parent.name}.{uid[:4]}.{log.name}"
                )


def _node(node):
    cordoned = node["spec"].get("unschedulable") and "cordoned"
    fenced = "node.kubernetes.io/out-of-service" in taint_keys(node) and "out of service"
    return "Ready" if ready(node) else "not Ready", cordoned, fenced


def _pod(pod):
    state = "Terminating" if deleting(pod) else "Ready" if ready(pod) else phase(pod)
    gated = pod["spec"].get("schedulingGates") and "gated"
    return state, gated, label(pod, ROLE_LABEL), node_of(pod), pod["status"].get("podIP")


def _cluster(cluster):
    current, target = primaries(cluster)
    primary = f"primary {current or '-'}" + (f" -> {target}" if target != current else "")
    return cluster.get("status", {}).get("phase"), primary


def _record(record):
    return record["spec"].get("instance"), phase(record), condition(record, "Waiting").get("reason")
