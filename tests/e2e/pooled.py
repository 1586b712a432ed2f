"""Events whose clients, pgbench among them, come through a real PgBouncer Pooler."""

import secrets
from contextlib import contextmanager

from cnpg_nstance.kube.resources import POOLERS, SECRETS, SERVICES
from cnpg_nstance.sandbox.objects import label, ready
from tests.e2e import events, pgbench
from tests.e2e.application import EVERY_CLIENT
from tests.e2e.database import NAME, NAMESPACE, Database
from tests.e2e.stack import install

POOLER = f"{NAME}-pooler"
# Each new primary sets the owner's password again, with a new salt, and PgBouncer's keys for it stop working.
# A managed role's password stays as it is.
OWNER, MANAGED_ROLE = "app", "client"
NEEDS_PGBOUNCER = "needs PGBOUNCER set to the `pgbouncer` program, 1.19 or later: see docs/e2e.md"


class PooledDatabase(Database):
    """Its writers go through a transaction-mode Pooler."""

    def __init__(self, stack, **arguments):
        assert stack.assets.pgbouncer_image, f"a Pooler {NEEDS_PGBOUNCER}"
        self._password = secrets.token_hex()
        secret = {
            "metadata": {"namespace": NAMESPACE, "name": MANAGED_ROLE},
            "type": "kubernetes.io/basic-auth",
            "stringData": {"username": MANAGED_ROLE, "password": self._password},
        }
        stack.kube.create(SECRETS, secret)
        role = {"name": MANAGED_ROLE, "login": True, "inRoles": [OWNER]}
        role["passwordSecret"] = {"name": MANAGED_ROLE}
        super().__init__(stack, managed={"roles": [role]}, **arguments)
        # As whom the next clients log in.
        self.role = MANAGED_ROLE
        # One for each block of `clients` that has ended.
        self.pgbench_reports = []
        with self._connect(self.primary) as connection:
            connection.execute(pgbench.TABLE)
        self.add_pooler(POOLER, poolMode="transaction")

    def add_pooler(self, name, **pgbouncer):
        """On the first ordinary Node, which no event takes away. Returns once its pod is Ready."""
        stack = self.stack
        container = {"name": "pgbouncer", "image": stack.assets.pgbouncer_image}
        template = {"spec": {"nodeName": stack.workers[0].name, "containers": [container]}}
        spec = {"cluster": {"name": NAME}, "type": "rw", "pgbouncer": pgbouncer, "template": template}
        self.step(f"create Pooler {name}")
        stack.kube.create(POOLERS, {"metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec})
        stack.wait(
            lambda: any(
                label(pod, "cnpg.io/poolerName") == name and ready(pod) for pod in stack.watches.pods.values()
            ),
            f"the pod of Pooler {name}",
        )

    def pooler(self, name=POOLER):
        return self.stack.kube.get(POOLERS, NAMESPACE, name)

    @contextmanager
    def clients(self, names=EVERY_CLIENT):
        writes = self._address(self.stack.kube.get(SERVICES, NAMESPACE, POOLER)["spec"]["clusterIP"])
        if self.role == MANAGED_ROLE:
            writes += f" user={MANAGED_ROLE} password={self._password}"  # the last of a keyword counts
        reads = self._service("ro" if self.instances > 1 else "r")
        with self.application.running(names, writes=writes, reads=reads):
            before = self.pgbench_rows()
            with pgbench.running(self.stack, writes, self.pgbench_reports):
                self.stack.wait(
                    lambda: len(self.pgbench_rows() - before) == pgbench.CLIENTS, "each client of pgbench"
                )
                yield

    def pgbench_rows(self):
        """(client, its number of rows) for each."""
        with self._connect(self.primary) as connection:
            return set(connection.execute("SELECT client, count(*) FROM pgbench GROUP BY client"))


class PooledEvent(events.Event):
    def create(self, stack):
        return PooledDatabase(stack, with_plugin=self.plugin is not install.without_plugin, **self.cluster)


PAUSING = {"parameters": {"pausePoolers": "true"}}

POOLED_EVENTS = {
    "resize-pooled": PooledEvent("Resize, with `pausePoolers`", events.resize, PAUSING),
    "resize-single-pooled": PooledEvent(
        "Resize of 1, with `pausePoolers`", events.resize, PAUSING | {"instances": 1}
    ),
    # Under CloudNativePG alone.
    "promote-pooled": PooledEvent(
        "Promote a replica, through a Pooler", events.promote, plugin=install.without_plugin
    ),
}
