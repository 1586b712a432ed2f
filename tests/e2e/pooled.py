"""Events whose clients, pgbench among them, come through a real PgBouncer Pooler."""

import base64
import hashlib
import hmac
import secrets
from contextlib import contextmanager
from functools import partial

from cnpg_nstance.kube.resources import POOLERS, SECRETS, SERVICES
from cnpg_nstance.sandbox.objects import label, ready
from tests.e2e import events, pgbench
from tests.e2e.application import EVERY_CLIENT
from tests.e2e.database import NAME, NAMESPACE, Database
from tests.e2e.stack import install

OWNER, MANAGED_ROLE = "app", "client"
NEEDS_PGBOUNCER = "needs PGBOUNCER set to the `pgbouncer` program, 1.19 or later: see docs/dev/e2e.md"


class PooledDatabase(Database):
    """Its writers go through a transaction-mode Pooler."""

    def __init__(self, stack, name=NAME, verifier=False, **arguments):
        """With `verifier` the owner's Secret holds one. Otherwise each new primary salts the password."""
        assert stack.assets.pgbouncer_image, f"a Pooler {NEEDS_PGBOUNCER}"
        self._password, self._has_verifier = secrets.token_hex(), verifier
        self._pooler = f"{name}-pooler"
        role = {"name": MANAGED_ROLE, "login": True, "inRoles": [OWNER]}
        role["passwordSecret"] = _login(stack, f"{name}-{MANAGED_ROLE}", MANAGED_ROLE, self._password)
        if verifier:
            secret = _login(stack, f"{name}-owner", OWNER, _verifier(self._password))
            arguments["bootstrap"] = {"initdb": {"database": "app", "owner": OWNER, "secret": secret}}
        super().__init__(stack, name=name, managed={"roles": [role]}, **arguments)
        # As whom the next clients log in.
        self.role = OWNER if verifier else MANAGED_ROLE
        # One for each block of `clients` that has ended.
        self.pgbench_reports = []
        with self._connect(self.primary) as connection:
            connection.execute(pgbench.TABLE)
        self.add_pooler(self._pooler, poolMode="transaction")

    def add_pooler(self, name, **pgbouncer):
        """On the first ordinary Node, which no event takes away. Returns once its pod is Ready."""
        stack = self.stack
        container = {"name": "pgbouncer", "image": stack.assets.pgbouncer_image}
        template = {"spec": {"nodeName": stack.workers[0].name, "containers": [container]}}
        spec = {"cluster": {"name": self.name}, "type": "rw", "pgbouncer": pgbouncer, "template": template}
        self.step(f"create Pooler {name}")
        stack.kube.create(POOLERS, {"metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec})
        stack.wait(
            lambda: any(
                label(pod, "cnpg.io/poolerName") == name and ready(pod) for pod in stack.watches.pods.values()
            ),
            f"the pod of Pooler {name}",
        )

    def pooler(self, name=None):
        return self.stack.kube.get(POOLERS, NAMESPACE, name or self._pooler)

    @contextmanager
    def clients(self, names=EVERY_CLIENT):
        writes = self._address(self.stack.kube.get(SERVICES, NAMESPACE, self._pooler)["spec"]["clusterIP"])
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

    def _owners_password(self):
        return self._password if self._has_verifier else super()._owners_password()


def _login(stack, name, user, password):
    """Creates a Secret, and returns the reference to it."""
    secret = {"metadata": {"namespace": NAMESPACE, "name": name}, "type": "kubernetes.io/basic-auth"}
    stack.kube.create(SECRETS, secret | {"stringData": {"username": user, "password": password}})
    return {"name": name}


def _verifier(password):
    salt = secrets.token_bytes(16)
    key = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 4096)
    client, server = (hmac.digest(key, each, "sha256") for each in (b"Client Key", b"Server Key"))
    parts = (base64.b64encode(each).decode() for each in (salt, hashlib.sha256(client).digest(), server))
    return "SCRAM-SHA-256$4096:{}${}:{}".format(*parts)


PAUSING = {"parameters": {"pausePoolers": "true"}}
_AS_OWNER = PAUSING | {"verifier": True}
_pooled = partial(events.Event, kind=PooledDatabase)

POOLED_EVENTS = {
    "resize-pooled": _pooled("Resize, with `pausePoolers`", events.resize, PAUSING),
    "notice-pooled": _pooled(
        "Notice, with `pausePoolers`, as the owner", events.notice_for_the_primary, _AS_OWNER
    ),
    "resize-single-pooled": _pooled(
        "Resize of 1, with `pausePoolers`", events.resize, PAUSING | {"instances": 1}
    ),
    # Under CloudNativePG alone.
    "promote-pooled": _pooled(
        "Promote a replica, through a Pooler", events.promote, plugin=install.without_plugin
    ),
}
