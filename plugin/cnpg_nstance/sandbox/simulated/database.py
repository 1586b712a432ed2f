"""One Cluster's PostgreSQL servers: which run, and which stream. Nobody connects to them.

It does no I/O and sets no timer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cnpg_nstance.sandbox.simulated.synchronous import Standbys
from cnpg_nstance.sandbox.simulated.wal import COMMIT_BYTES, Copy, Timeline
from cnpg_nstance.sandbox.timings import Timings


@dataclass(frozen=True)
class Member:
    """An instance whose pod runs on a VM that answers."""

    uid: str
    copy: Copy
    halted: bool = False
    """Fenced, or told to step down: a fast shutdown, which closes open connections."""
    grace: float | None = None
    """Its pod's grace period, once that is deleted: a smart shutdown, which waits for them."""
    can_stream: bool = True


@dataclass(frozen=True)
class Facts:
    members: Mapping[str, Member] = field(default_factory=dict)
    leader: str = ""
    """The instance that the Cluster's status calls primary."""
    target: str = ""
    standbys: Standbys = field(default_factory=Standbys)
    smart_shutdown: float = 0
    ready_within: float | None = None
    """How many commits a replica may lack when it first becomes Ready. With None, it need not stream."""


@dataclass
class _Server:
    uid: str
    copy: Copy
    streaming: bool = False
    started: bool = False
    # A replica takes a while to miss a primary that has died, or whose packets are dropped.
    receiving_until: float = 0
    deleted_at: float | None = None
    stops_at: float | None = None


class Database:
    is_watched = False  # so it is kept after its Cluster has gone

    def __init__(self, timings: Timings, now: float) -> None:
        self.standbys = Standbys()
        """As a primary last set them."""
        self.lease_holder = ""
        """The pod that the Cluster's Lease names. One that dies stays in it."""
        self._timings = timings
        self._now = now
        self._servers: dict[str, _Server] = {}
        self._timelines: list[Timeline] = []
        self._primary = ""

    def running(self) -> dict[str, bool]:
        """By pod UID, whether each server that runs takes new connections."""
        return {server.uid: server.deleted_at is None for server in self._servers.values()}

    def started(self) -> set[str]:
        """The pod UIDs of the servers that have passed their probes once."""
        return {server.uid for server in self._servers.values() if server.started}

    def runs(self, name: str) -> bool:
        return name in self._servers

    def receives(self, name: str) -> bool:
        server = self._servers.get(name)
        return server is not None and (server.streaming or self._now < server.receiving_until)

    def open_primary(self) -> Copy | None:
        """The primary's data, if it takes new connections."""
        server = self._servers.get(self._primary)
        return server.copy if server and server.deleted_at is None else None

    def next_stop(self) -> float | None:
        """When a smart shutdown next runs out of time."""
        return min((each.stops_at for each in self._servers.values() if each.stops_at), default=None)

    def advance(self, now: float) -> None:
        self._now = now

    def update(self, now: float, facts: Facts) -> None:
        self.advance(now)
        for name in list(self._servers):
            self._stop_if_due(name, facts)
        # The primary first, since the others may need it.
        for name in sorted(facts.members, key=lambda name: name != facts.leader):
            member = facts.members[name]
            if not member.halted and member.grace is None:
                self._run(name, member, facts)
        for name, server in self._servers.items():
            server.started = server.started or self._is_near(name, facts.ready_within)

    def _is_near(self, name: str, commits: float | None) -> bool:
        return commits is None or name == self._primary or self._servers[name].streaming

    def _has_connections(self, name: str) -> bool:
        return False

    def _stop_if_due(self, name: str, facts: Facts) -> None:
        server, member = self._servers[name], facts.members.get(name)
        if member is None or member.uid != server.uid:
            self._stop(name, cleanly=False)
        elif server.deleted_at is None and (member.halted or name == self._primary != facts.leader):
            self._stop(name, cleanly=True)
        elif member.grace is not None:
            # From here on its instance manager heeds neither a fence nor a new target primary.
            if server.deleted_at is None:
                server.deleted_at = self._now
            wait = facts.smart_shutdown if self._has_connections(name) else 0
            server.stops_at = server.deleted_at + min(wait, member.grace)
            if server.stops_at - self._now <= 0.001:
                self._stop(name, cleanly=wait < member.grace)  # or the kubelet kills it

    def _stop(self, name: str, *, cleanly: bool) -> None:
        """A primary that stops cleanly first sends all that it has to the replicas that are connected."""
        stopped = self._servers.pop(name)
        if name != self._primary:
            return
        self._primary, self.lease_holder = "", "" if cleanly else self.lease_holder
        if cleanly:
            stopped.copy.shut_down()
        for server in self._servers.values():
            if server.streaming and cleanly:
                server.copy.position, server.copy.padding = stopped.copy.position, stopped.copy.padding
            elif server.streaming:
                server.receiving_until = self._now + self._timings.wal_receiver_timeout
            server.streaming = False

    def _run(self, name: str, member: Member, facts: Facts) -> None:
        server = self._servers.get(name) or _Server(member.uid, member.copy)
        copy, primary = server.copy, self.open_primary()
        if server.streaming and not member.can_stream:
            server.streaming, server.receiving_until = False, self._now + self._timings.wal_receiver_timeout
        if name == facts.leader and self._primary in ("", name):
            self._lead(name, copy)
            self.standbys = facts.standbys
        elif primary and not server.streaming and (copy.of_a_primary or not copy.diverges_from(primary)):
            copy.follow(primary)
            server.streaming = member.can_stream
            if server.streaming:
                copy.padding = primary.padding
        elif copy.of_a_primary and name != facts.target:
            return  # a former primary starts only once it has been rewound from the new one
        self._servers[name] = server

    def _lead(self, name: str, copy: Copy) -> None:
        head = self._timelines[-1] if self._timelines else None
        if not (copy.of_a_primary and copy.timeline is head):
            self._timelines.append(copy.promote((head or copy.timeline).number + 1))
        if self._primary != name:
            copy.padding += COMMIT_BYTES // 2  # a primary that starts writes some WAL of its own
        self._primary = self.lease_holder = name
