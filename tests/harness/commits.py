"""The sandbox's PostgreSQL with clients: what they commit, what is replicated, and what is lost.

Between two updates nothing changes but the positions, which grow at a steady rate. So any stretch of time
costs one step.
"""

from cnpg_nstance.sandbox.simulated.database import Database
from cnpg_nstance.sandbox.simulated.postgres import Postgres
from cnpg_nstance.sandbox.simulated.wal import Copy
from tests.harness.clients import Clients, Gap, Tally

CATCH_UP_COMMITS_PER_SECOND = 1000


def lacks(copy, timelines):
    """How many of the commits acknowledged on these timelines it does not hold."""
    return sum(
        int(each.acknowledged) - int(max(each.start, copy.shared_with(Copy(each, each.acknowledged))))
        for each in timelines
    )


def confirmed(standbys, streaming):
    """The position that enough of these replicas have reached. None while commits have to wait."""
    if not standbys.number:
        return float("inf")
    positions = [streaming[name] for name in standbys.names if name in streaming]
    if len(positions) < standbys.number:
        return None
    if standbys.method == "any":
        positions.sort(reverse=True)
    return min(positions[: standbys.number])


class UsedDatabase(Database):
    def __init__(self, timings, now):
        super().__init__(timings, now)
        # Seconds by which a streaming replica is behind, where that is not the usual.
        self.lags = {}
        self._clients = Clients()
        self._held_gap, self._fresh_gap = Gap(), Gap()

    def connect(self, clients):
        """In place of the earlier ones. The gaps are measured afresh."""
        self._clients, self.is_watched = clients, True
        self._held_gap, self._fresh_gap = Gap(), Gap()

    def tally(self, copies):
        """`copies` are the volumes that still exist, by instance."""
        head = self._timelines[-1] if self._timelines else None
        primary = next(
            (each for each in copies.values() if each.of_a_primary and each.timeline is head), None
        )
        judged = [primary] if primary else [*copies.values(), Copy()]
        replicas = {name: copy for name, copy in copies.items() if not copy.of_a_primary}
        return Tally(
            acknowledged=lacks(Copy(), self._timelines),
            lost=min(lacks(copy, self._timelines) for copy in judged),
            diverged=tuple(
                sorted(n for n, copy in replicas.items() if primary and copy.diverges_from(primary))
            ),
            held_gap=self._held_gap.longest,
            fresh_gap=self._fresh_gap.longest,
        )

    def advance(self, now):
        """Commits and replicates for the time that has passed."""
        seconds, self._now = now - self._now, now
        if seconds <= 0:
            return
        primary, clients = self._servers.get(self._primary), self._clients
        commits = primary is not None and self._confirmed() is not None
        held = clients.held if commits else 0
        fresh = clients.fresh if commits and self.open_primary() else 0
        self._held_gap.add(seconds, stalled=held < clients.held)
        self._fresh_gap.add(seconds, stalled=fresh < clients.fresh)
        if not primary:
            return
        written = primary.copy.position = primary.copy.position + (held + fresh) * seconds
        for name, copy in self._streaming().items():
            sent = written - (held + fresh) * self._lag(name)
            copy.position = max(
                copy.position, min(sent, copy.position + CATCH_UP_COMMITS_PER_SECOND * seconds)
            )
        timeline = primary.copy.timeline
        timeline.acknowledged = max(timeline.acknowledged, min(written, self._confirmed() or 0))

    def shut_down_primary(self):
        self._stop(self._primary, cleanly=True)

    def _lag(self, name):
        return self.lags.get(name, self._timings.replication_lag)

    def _is_near(self, name, commits):
        if commits is None or name == self._primary:
            return True
        rate = self._clients.held + self._clients.fresh
        return self._servers[name].streaming and rate * self._lag(name) <= commits

    def _streaming(self):
        return {name: server.copy for name, server in self._servers.items() if server.streaming}

    def _confirmed(self):
        return confirmed(self.standbys, {name: copy.position for name, copy in self._streaming().items()})

    def _has_connections(self, name):
        return self._clients.stay_on(primary=name == self._primary)


class UsedPostgres(Postgres):
    """Each method takes the key of a Cluster that exists, or did."""

    new_database = UsedDatabase

    def connect(self, key, clients):
        managed = self._update(key)
        managed.database.connect(clients)
        self._changed([key])

    def set_lag(self, key, instance, seconds):
        self._update(key).database.lags[instance] = seconds
        self._changed([key])

    def tally(self, key):
        managed = self._update(key)
        return managed.database.tally(managed.copies)

    def copies(self, key):
        """By instance, the data on each volume that still exists, as of now."""
        return self._update(key).copies

    def lease_holder(self, key):
        return self._update(key).database.lease_holder

    def no_replica_receives(self, key):
        managed = self._update(key)
        return not any(map(managed.database.receives, managed.copies))

    def shut_down_primary(self, key):
        """Cleanly, as in an orderly stop. Its VM has to go at once, or it starts again."""
        self._update(key).database.shut_down_primary()

    def empty_lease(self, key):
        self._update(key).database.lease_holder = ""
        self._changed([key])

    def tallies(self):
        """Of every Cluster that has had clients."""
        return {key: self.tally(key) for key, each in list(self._managed.items()) if each.database.is_watched}
