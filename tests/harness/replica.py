"""A `serve` process as Kubernetes and Prometheus see it, and a client that never stops calling it."""

import http.client
import json
import secrets
import threading
from contextlib import closing, contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from cnpg_nstance.sandbox.processes import free_ports
from tests.harness import hooks
from tests.harness.wait import wait_for


class Replica:
    """Start a process with `flags`. It is to serve its socket in `sockets`, and write its log to `log`."""

    def __init__(self, sockets, log):
        self.sockets, self._log = sockets, log
        self._earlier = log.stat().st_size if log.exists() else 0
        # An address of its own, so that no other test can take the port first.
        self._host, [self._port] = (
            f"127.254.{secrets.randbelow(256)}.{1 + secrets.randbelow(254)}",
            free_ports(1),
        )
        self.address = f"{self._host}:{self._port}"
        self.flags = [f"--health-probe-bind-address={self.address}", f"--metrics-bind-address={self.address}"]

    def get(self, path):
        with closing(http.client.HTTPConnection(self._host, self._port, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ready(self):
        def answers():
            with suppress(OSError):
                return self.get("/readyz")[0] == 200

        wait_for(answers, lambda: f"readiness\n{self.output()}")
        return self

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there is none."""
        values = [
            each.value
            for each in self.samples()
            if each.name == f"cnpg_nstance_{name}" and labels.items() <= each.labels.items()
        ]
        return sum(values) if values else None

    def leads(self):
        return self.metric("leader") == 1

    def output(self):
        return self._log.read_bytes()[self._earlier :].decode()

    def log_lines(self):
        return [json.loads(line) for line in self.output().split("\n")[:-1]]

    def wait(self, condition, what):
        return wait_for(condition, lambda: f"{what}\n{self.output()[-4000:]}")

    def wait_for_log(self, text):
        self.wait(lambda: text in self.output(), repr(text))

    @contextmanager
    def always_answering(self):
        """Every hook call and probe in the block must succeed."""
        stop, failures, rounds = threading.Event(), [], []

        def call():
            try:
                with hooks.Operator.over_socket(self.sockets) as operator:
                    while len(rounds) < 3 or not stop.is_set():
                        assert (
                            operator.reconcile("Pre", hooks.cluster({"template": "postgres"})) == "CONTINUE"
                        )
                        assert operator.patch(hooks.cluster(), hooks.pod())
                        assert self.get("/readyz")[0] == self.get("/healthz")[0] == 200
                        rounds.append(stop.wait(0.2))
            except Exception as error:
                failures.append(error)

        caller = threading.Thread(target=call)
        caller.start()
        try:
            yield
        finally:
            stop.set()
            caller.join()
        if failures:
            raise failures[0]


@contextmanager
def operators_replica(sandbox, *flags, **options):
    """Runs the plugin that the sandbox's operator calls."""
    sandbox.stop_plugin()
    replica = Replica(sandbox.folder.plugin_sockets, sandbox.plugin_log)
    sandbox.start_plugin(*replica.flags, *flags, **options)
    try:
        yield replica.ready()
        assert not [line for line in replica.log_lines() if "traceback" in line]
    finally:
        sandbox.stop_plugin()
