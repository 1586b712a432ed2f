import pytest

from cnpg_nstance.kube.resources import CLUSTERS, PODS
from cnpg_nstance.sandbox.objects import active, name_of, ready
from tests.harness.wait import wait_for


class Database:
    """A Cluster named db that does not use our plugin, in a namespace of its own."""

    def __init__(self, kube):
        self.kube = kube
        self.namespace = kube.new_namespace()

    def create(self, instances=3, **spec):
        spec = {"instances": instances, "storage": {"size": "1Gi"}, **spec}
        self.kube.create(CLUSTERS, {"metadata": {"name": "db", "namespace": self.namespace}, "spec": spec})
        return self

    def change(self, **spec):
        self.kube.patch(CLUSTERS, self.namespace, "db", {"spec": spec})

    def annotate(self, name, value):
        self.kube.patch(CLUSTERS, self.namespace, "db", {"metadata": {"annotations": {name: value}}})

    def cluster(self):
        return self.kube.get(CLUSTERS, self.namespace, "db")

    def status(self):
        return self.cluster().get("status", {})

    def all(self, resource, labels=""):
        return {name_of(each): each for each in self.kube.list(resource, self.namespace, labels=labels)}

    def pods(self):
        return self.all(PODS, "cnpg.io/podRole=instance")

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.pods().items()}

    def wait(self, condition, what):
        return wait_for(condition, lambda: f"{what}; the status is {self.status()}")

    def healthy(self, also=lambda: True):
        def settled():
            cluster = self.cluster()
            status, pods = cluster.get("status", {}), self.pods().values()
            return (
                also()
                and status.get("phase") == "Cluster in healthy state"
                and status.get("readyInstances") == len(pods) == cluster["spec"]["instances"]
                and all(active(pod) and ready(pod) for pod in pods)
                and status
            )

        return self.wait(settled, "a healthy Cluster")


@pytest.fixture
def db(sandbox):
    database = Database(sandbox.kube)
    yield database
    sandbox.kube.delete(CLUSTERS, database.namespace, "db")
