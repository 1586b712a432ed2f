"""docs/install.md, followed as typed: its own blocks, in one bash, in a copy of what a clone holds.

The test supplies only what the page tells its reader to: config.yaml, ca.crt, nonce.jwt, REGISTRY, TEMPLATE
and INSTANCE_TYPE. The stack has no Docker and no cert-manager, so REGISTRY names the stack's own image, and
the path is the Service install with kustomize and self-signed certificates. It has no network either: pip
takes the wheels of that image, and the operator's default PostgreSQL image is the stack's.
"""

import base64
import os
import re
import shlex
import shutil
import subprocess

from cnpg_nstance.kube.resources import CLUSTERS, SECRETS, SERVICES
from cnpg_nstance.sandbox.objects import node_of, phase, primaries
from cnpg_nstance.sandbox.tools import fetch
from tests.e2e import clients, referee
from tests.e2e.application import EVERY_CLIENT, Application
from tests.e2e.host import images
from tests.e2e.stack import install

NAMESPACE, CLUSTER = "default", "orders"
SUPPLIED = {"REGISTRY": "docker.io/library", "TEMPLATE": "postgres", "INSTANCE_TYPE": "small"}
# Every other block of the page is run.
OTHER_PATHS = ("Service, with Helm", "Sidecar", "If no shard is cluster leader")
MISSING_PROGRAMS = ("docker ", "nstance-admin ")

_PART = re.compile(r"^#+ (?P<heading>[^\n]*)|^```(?P<language>\w*)\n(?P<body>.*?)^```$", re.M | re.S)


def script_of(page):
    steps, heading = [], ""
    for part in _PART.finditer(page):
        heading, body = part["heading"] or heading, part["body"]
        if not body or heading in OTHER_PATHS or body.startswith(MISSING_PROGRAMS):
            continue
        if part["language"] == "yaml":
            path = re.match(r"# (\S+)\n", body)[1]
            body = f"mkdir -p $(dirname {path})\nprintf %s {shlex.quote(body)} >{path}\n"
        steps.append(body)
    return re.sub("|".join(SUPPLIED), lambda word: SUPPLIED[word[0]], "".join(steps))


def new_clone(folder):
    """With the changes that are not committed yet."""
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in subprocess.check_output(listing, cwd=images.PROJECT, text=True).split("\0")[:-1]:
        if os.path.lexists(images.PROJECT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(images.PROJECT / name, folder / name, follow_symlinks=False)
    return folder


def follow(stack, clone):
    """Returns what the commands printed."""
    # The oldest Python that the page allows, and no `cnpg-nstance` but the one that the page installs.
    path = (fetch("python=3.11"), stack.assets.kubernetes, "/usr/bin", "/bin")
    env = {"PATH": os.pathsep.join(map(str, path)), "HOME": stack.state, "TMPDIR": stack.state}
    env |= {"KUBECONFIG": stack.kubeconfig, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": images.wheels_for("3.11")}
    script = script_of((clone / "docs/install.md").read_text())
    log = stack.logs / "shell.log"
    with log.open("w") as output:
        shell = ("bash", "-euvo", "pipefail", "-c", script)
        result = subprocess.run(
            shell, cwd=clone, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    assert result.returncode == 0, log.read_text()
    return log.read_text()


def psql(stack, instance, statement):
    command = ("psql", "--dbname=app", "--no-align", "--tuples-only", f"--command={statement}")
    return stack.kubectl("exec", instance, "--container=postgres", "--", *command)


def rows(stack, instance):
    lines = psql(stack, instance, "SELECT client, serial FROM commits").split()
    return {(client, int(serial)) for client, serial in (line.split("|") for line in lines)}


def address(stack, service):
    host = stack.kube.get(SERVICES, NAMESPACE, f"{CLUSTER}-{service}")["spec"]["clusterIP"]
    password = base64.b64decode(stack.kube.get(SECRETS, NAMESPACE, f"{CLUSTER}-app")["data"]["password"])
    return f"host={host} dbname=app user=app password={password.decode()} sslmode=require"


def test_the_install_page_ends_in_a_healthy_cluster(new_stack):
    stack = new_stack(install.without_plugin, boot_seconds=5)
    default_image = f"POSTGRES_IMAGE_NAME={stack.assets.postgres_image}"
    stack.kubectl("-n", install.NAMESPACE, "set", "env", f"deployment/{install.OPERATOR}", default_image)
    install.await_rollout(stack, install.OPERATOR)

    clone = new_clone(stack.state / "clone")
    shutil.copy(install.config_file(stack), clone / "config.yaml")
    (clone / "ca.crt").write_text(stack.cloud.authority.ca_pem)
    (clone / "nonce.jwt").write_text(install.new_nonce(stack))
    printed = follow(stack, clone)

    assert "Failures: 0. Warnings: 0." in printed
    cluster = stack.kube.get(CLUSTERS, NAMESPACE, CLUSTER)
    assert phase(cluster) == "Cluster in healthy state"
    nodes = {n: node_of(stack.watches.pods.get(NAMESPACE, n)) for n in cluster["status"]["instanceNames"]}
    assert sorted(nodes.values()) == sorted(vm.name for vm in stack.cloud.live())
    assert len({stack.cloud.vms[node].zone for node in nodes.values()}) == 3
    for instance, node in nodes.items():
        assert re.search(rf"^{CLUSTER} +{instance} .* {node} ", printed, re.M), printed

    primary, application = primaries(cluster)[0], Application(stack)
    psql(stack, primary, f"SET ROLE app; {clients.TABLE}")
    with application.running(EVERY_CLIENT, writes=address(stack, "rw"), reads=address(stack, "ro")):
        application.await_service(EVERY_CLIENT)

    def judge():
        replicas = {name: rows(stack, name) for name in nodes if name != primary}
        return referee.judge(application.tries, rows(stack, primary), replicas)

    stack.wait(lambda: not judge().diverged, "the replicas to catch up")
    verdict = judge()
    assert verdict.acknowledged
    assert verdict.problems == []
