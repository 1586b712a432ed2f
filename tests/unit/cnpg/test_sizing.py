"""The init container's script, run by a real shell."""

import os
import subprocess

import pytest

from cnpg_nstance.cnpg import sizing

CONF = (
    "shared_buffers = 128MB\t# initdb's\n  lc_time = 'a\\b'\n\n"
    "# load\ninclude 'custom.conf'\ninclude 'override.conf'"
)


@pytest.fixture
def pod(tmp_path):
    (tmp_path / "pgdata").mkdir()
    (tmp_path / "scratch").mkdir()
    (tmp_path / "pgdata/postgresql.conf").write_text(CONF)
    return tmp_path


def run(pod, memory=8192, cores=4, connections=100, pages="plain-pages", path=os.environ["PATH"]):
    command = ["/bin/sh", "-c", sizing.SCRIPT, "-", pod / "pgdata", pod / "scratch", str(connections), pages]
    env = {"MEMORY_MB": str(memory), "CORES": str(cores), "PATH": path}
    subprocess.run(command, env=env, check=True, capture_output=True)
    written = pod / "scratch/cnpg-nstance.conf"
    return dict(line.split(" = ") for line in written.read_text().splitlines()) if written.exists() else None


@pytest.mark.parametrize(
    ("memory", "cores", "connections"), [(40, 1, 100), (7680, 2, 100), (31000, 9, 700), (4 << 20, 192, 20)]
)
def test_the_script_writes_what_status_shows(pod, memory, cores, connections):
    node = {"memory": memory * sizing.MEBIBYTE, "cpu": cores * 1000 - 100}
    assert run(pod, memory, cores, connections) == sizing.settings_for(
        node, {}, {"max_connections": str(connections)}
    )


def test_buffers_are_a_quarter_of_the_memory(pod):
    found = run(pod)
    assert [found[name] for name in sizing.SETTINGS[:3]] == ["2048MB", "6144MB", "512MB"]


def test_huge_pages_keep_their_buffers(pod):
    assert "shared_buffers" not in run(pod, pages="huge-pages")


def test_the_include_goes_once_between_initdbs_settings_and_the_clusters(pod):
    run(pod)
    run(pod)
    ours = f"include_if_exists '{pod}/scratch/cnpg-nstance.conf'\n"
    assert (pod / "pgdata/postgresql.conf").read_text() == CONF.replace(
        "include 'c", f"{ours}include 'c"
    ) + "\n"
    assert os.listdir(pod / "pgdata") == ["postgresql.conf"]


def test_the_include_goes_last_where_cloudnativepg_has_added_none_yet(pod):
    (pod / "pgdata/postgresql.conf").write_text("port = 1\n")
    run(pod)
    assert (pod / "pgdata/postgresql.conf").read_text().startswith("port = 1\ninclude_if_exists")


def test_a_full_disk_leaves_the_config_whole(pod):
    (pod / "pgdata/postgresql.conf.new").symlink_to("/dev/full")
    run(pod)
    assert ((pod / "pgdata/postgresql.conf").read_text(), os.listdir(pod / "pgdata")) == (
        CONF,
        ["postgresql.conf"],
    )


def test_an_empty_volume_stays_empty(pod):
    (pod / "pgdata/postgresql.conf").unlink()
    run(pod)
    assert os.listdir(pod / "pgdata") == []


@pytest.mark.parametrize("trouble", [{"memory": "12Gi"}, {"connections": 0}, {"path": "/nonexistent"}])
def test_no_failure_stops_the_pod_or_leaves_half_a_file(pod, trouble):
    assert run(pod, **trouble) is None
    assert (pod / "pgdata/postgresql.conf").read_text() == CONF
