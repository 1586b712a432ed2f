"""What a cloud, a shard or another user wrote never acts on a terminal, nor starts a line."""

import asyncio
import json
import subprocess
import sys

import pytest
import yaml

from cnpg_nstance.cli.output import encoded
from cnpg_nstance.cli.status_text import as_text
from cnpg_nstance.commands.doctor import report
from cnpg_nstance.commands.doctor.findings import failure
from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.events import MESSAGE_LIMIT, Events
from cnpg_nstance.kube.meta import Meta
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.nstance.errors import ShardRefused
from cnpg_nstance.postgres.standing.rows import Row
from tests.harness.shards import in_loop, running

FOREIGN = "né\nok\r\x1b[2J\x9b\u202e\u2028"
SHOWN = r"né\nok\r\x1b[2J\x9b\u202e\u2028"


def test_status_keeps_its_lines_and_columns():
    header, row, _, note = as_text([Row("ns", "db", type=FOREIGN, zone="here", message=FOREIGN)]).splitlines()
    assert SHOWN in row
    assert row.index("here") == header.index("ZONE")
    assert note == f"ns/db: {SHOWN}"


@pytest.mark.parametrize(("output", "load"), [("json", json.loads), ("yaml", yaml.safe_load)])
def test_status_for_a_program_escapes_it_and_loses_nothing(output, load):
    text = encoded([Row("ns", "db", message=FOREIGN)], output)
    assert text.isascii()
    assert text.replace("\n", "").isprintable()
    assert load(text)[0]["message"] == FOREIGN


def test_doctor():
    text = report.as_text([("shards", failure(FOREIGN, FOREIGN))])
    assert [line.split()[-1] for line in text.splitlines()[:2]] == [SHOWN, SHOWN]


def test_a_shards_error():
    assert str(ShardRefused("a", FOREIGN)) == f"Shard a refused: {SHOWN}"


@pytest.mark.parametrize(
    ("message", "sent"),
    [(FOREIGN, SHOWN), ("\n" * 9999, r"\n" * (MESSAGE_LIMIT // 2))],
    ids=["short", "long"],
)
@in_loop
async def test_an_event(message, sent):
    bodies = asyncio.Queue()

    class Server:
        async def request(self, method, path, query, body, content_type):
            bodies.put_nowait(json.loads(body))
            return 201, body

    events = Events(KubeApi(Server()))
    async with running(events.run()):
        events.emit(CLUSTERS, Meta("db", "ns"), FOREIGN, message)
        event = await bodies.get()
    assert (event["reason"], event["message"]) == (SHOWN, sent)


def test_a_log_line_even_once_it_is_decoded():
    program = "from cnpg_nstance.telemetry.logs import *; log_as_json('info'); logging.error(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", program, FOREIGN], capture_output=True)
    assert json.loads(result.stderr)["message"] == SHOWN
