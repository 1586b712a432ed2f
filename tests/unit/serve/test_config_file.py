"""The config file of a running process."""

from cnpg_nstance.serve.config_file import ConfigFile

GOOD = """\
cluster_id: a
tenant: b
shards: {c: {registration_addr: "127.0.0.1:1", operator_addr: "127.0.0.1:2"}}
"""


def polled(file, times=2):
    for _ in range(times):
        file.poll()
    return file


def test_a_file_that_is_still_being_written_is_not_read(tmp_path):
    (path := tmp_path / "config.yaml").write_text(GOOD + "pause: true\n")
    file = ConfigFile(path, {})
    for text in (GOOD, GOOD + "limits: {machines: 5}\n", GOOD + "limits: {machines: 5}\npause: true\n"):
        path.write_text(text)
        assert (polled(file, 1).config.pause, file.is_unread()) == (True, True)
    assert (polled(file, 1).config.limits.machines, file.is_unread()) == (5, False)


def test_the_last_good_config_stays_while_the_file_is_bad_or_gone(tmp_path):
    (path := tmp_path / "config.yaml").write_text(GOOD)
    file = ConfigFile(path, {})
    good = file.config
    for spoil, word in ((lambda: path.write_text(GOOD + "pauze: true\n"), "pauze"), (path.unlink, path.name)):
        spoil()
        assert (polled(file).config is good, word in file.refusal) == (True, True)
    path.write_text(f"# The same.\n{GOOD}")
    assert (polled(file).config is good, file.refusal) == (True, "")


def test_it_follows_the_link_that_a_kubelet_swaps(tmp_path):
    for name, text in (("first", GOOD), ("second", GOOD + "pause: true\n")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(text)
    (tmp_path / "..data").symlink_to("first")
    (path := tmp_path / "config.yaml").symlink_to("..data/config.yaml")
    file = ConfigFile(path, {})
    (tmp_path / "next").symlink_to("second")
    (tmp_path / "next").rename(tmp_path / "..data")
    assert polled(file).config.pause
