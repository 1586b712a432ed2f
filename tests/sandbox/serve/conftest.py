import secrets
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from cnpg_nstance import names
from cnpg_nstance.kube.resources import LEASES, SECRETS, SERVICE_ACCOUNTS
from cnpg_nstance.sandbox.controlplane import NAMESPACE
from cnpg_nstance.sandbox.processes import Children
from tests.harness.proxy import Proxy
from tests.harness.replica import Replica
from tests.harness.sandbox import COMMAND
from tests.sandbox.serve.test_serve import CONFIG, environment


class Access:
    """A kubeconfig that goes through a proxy, with a token file as a kubelet keeps one."""

    def __init__(self, sandbox, folder):
        self._sandbox, self._token_file, self._anchor = sandbox, folder / "token", ""
        self._tokens = []
        config = yaml.safe_load(sandbox.plugin_kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self.proxy = Proxy(urlsplit(cluster["server"]).port)
        cluster["server"] = f"https://127.0.0.1:{self.proxy.port}"
        config["users"][0]["user"] = {"tokenFile": str(self._token_file)}
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        self.flag = f"--kubeconfig={folder / 'kubeconfig'}"
        self.rotate_token()

    def rotate_token(self):
        """The old one stops working, since the Secret that it is bound to goes."""
        kube, old, self._anchor = self._sandbox.kube, self._anchor, f"token-{secrets.token_hex(4)}"
        kube.create(SECRETS, {"metadata": {"namespace": NAMESPACE, "name": self._anchor}})
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": self._anchor}}
        answer = kube.request(
            "POST", SERVICE_ACCOUNTS.path(NAMESPACE, "cnpg-nstance", "token"), {"spec": spec}
        )
        self._tokens.append(answer["status"]["token"])
        self._token_file.write_text(self._tokens[-1])
        if old:
            kube.delete(SECRETS, NAMESPACE, old)

    def old_token_is_refused(self):
        review = {"spec": {"token": self._tokens[-2]}}
        answer = self._sandbox.kube.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)
        return not answer["status"].get("authenticated")

    def writes(self):
        """Those made with such a token: the sandbox's own has no extras."""
        return [each for each in self._sandbox.plugin_writes() if each["user"].get("extra")]


@pytest.fixture
def access(sandbox, tmp_path):
    sandbox.stop_plugin()
    sandbox.kube.delete(LEASES, NAMESPACE, names.LEASE)  # a killed holder would cost its 15 seconds
    made = Access(sandbox, tmp_path)
    with closing(made.proxy):
        yield made


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.yaml").write_text(yaml.safe_dump(CONFIG))
        yield Path(name)


@pytest.fixture
def serve(folder):
    def start(*flags):
        replica = Replica(folder / "sockets", folder / "serve.log")
        argv = [
            *COMMAND,
            "serve",
            "--config=config.yaml",
            f"--plugin-path={replica.sockets}",
            *replica.flags,
            *flags,
        ]
        replica.process = children.start("serve", argv, env=environment(folder), cwd=folder).process
        return replica.ready()

    with closing(Children(folder)) as children:
        yield start
