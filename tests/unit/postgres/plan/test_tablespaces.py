"""The init container that makes an empty temporary tablespace usable."""

import os
import subprocess

import jsonpatch
import pytest

from cnpg_nstance.cnpg.cluster import read_cluster
from cnpg_nstance.cnpg.patch import build_patch
from cnpg_nstance.cnpg.payloads import decode_cluster, decode_workload
from cnpg_nstance.cnpg.placement import Placement
from tests.harness.hooks import cluster, encoded, job, pod, pod_spec

TABLESPACES = [{"name": "tmp", "temporary": True}, {"name": "archive"}]


def patched(target, tablespaces=TABLESPACES):
    owner = decode_cluster(encoded(cluster(tablespaces=tablespaces)))
    return jsonpatch.apply_patch(
        target, build_patch(owner, decode_workload(encoded(target)), Placement.READY)
    )


def test_it_runs_as_postgres_does_and_mounts_no_permanent_tablespace():
    target = pod(initContainers=[{"name": "bootstrap-controller"}])
    paths = ("data", "tablespaces/tmp", "tablespaces/archive")
    mounts = [{"name": f"v{n}", "mountPath": f"/var/lib/postgresql/{path}"} for n, path in enumerate(paths)]
    alike = {"image": "pg", "resources": {"limits": {"cpu": "1"}}, "securityContext": {"runAsNonRoot": True}}
    target["spec"]["containers"][1] |= {**alike, "volumeMounts": mounts}
    once = patched(target)
    _, added = once["spec"]["initContainers"]
    assert added.items() >= {**alike, "volumeMounts": mounts[:2]}.items()
    assert patched(once) == once


@pytest.mark.parametrize(("target", "tablespaces"), [(job(), TABLESPACES), (pod(), TABLESPACES[1:])])
def test_no_other_workload_gets_it(target, tablespaces):
    assert "initContainers" not in pod_spec(patched(target, tablespaces))


def test_it_creates_the_versions_directory_only_where_the_tablespace_has_gone(tmp_path):
    (added,) = patched(pod())["spec"]["initContainers"]
    command = [word.replace("$$", "$") for word in added["command"][:-1]]  # as the kubelet does
    (tool := tmp_path / "pg_controldata").write_text(
        "#!/bin/sh\necho 'Catalog version number:   202209061'\n"
    )
    tool.chmod(0o755)
    (links := tmp_path / "pgdata/pg_tblspc").mkdir(parents=True)
    (tmp_path / "pgdata/PG_VERSION").write_text("15\n")
    (tmp_path / "intact").mkdir()
    (links / "1").symlink_to(tmp_path / "new/data")
    (links / "2").symlink_to(tmp_path / "intact")
    for pgdata in ("missing", "pgdata"):
        subprocess.run([*command, tmp_path / pgdata], env={"PATH": f"{tmp_path}:{os.defpath}"}, check=True)
    assert [os.listdir(links / name) for name in "12"] == [["PG_15_202209061"], []]


@pytest.mark.parametrize(("name", "suffix"), [("Big_Sorts", "-tbs-big-sorts"), ("_t$1", "-tbs-1t-1")])
def test_its_claim_is_known_by_the_name_that_cloudnativepg_gives_it(name, suffix):
    spec = {"tablespaces": [{"name": name, "temporary": True}]}
    assert read_cluster({"metadata": {"name": "db"}, "spec": spec}).scratch_suffixes == (suffix,)
