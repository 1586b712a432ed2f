"""A database's clients. They run as one process in an ordinary Node's network, and journal each try."""

import json
import select
import sys
import threading
import time
from contextlib import suppress

import psycopg

TABLE = "CREATE TABLE commits (client text, serial bigint, PRIMARY KEY (client, serial))"
# The first eight digits of a WAL file's name are its timeline.
_INSERT = """
    INSERT INTO commits VALUES (%s, %s)
    RETURNING host(inet_server_addr()) || ' on timeline '
        || ltrim(left(pg_walfile_name(pg_current_wal_lsn()), 8), '0')
"""
# A dead VM sends nothing, so only these end a wait for it.
TIMEOUTS = {
    "connect_timeout": 2,
    "tcp_user_timeout": 2000,
    "keepalives_idle": 1,
    "keepalives_interval": 1,
    "keepalives_count": 2,
}


def commit(connection, client):
    serial = time.monotonic_ns()
    return {"serial": serial, "server": connection.execute(_INSERT, (client, serial)).fetchone()[0]}


def read(connection, client):
    query = "SELECT host(inet_server_addr()), (SELECT max(serial) FROM commits WHERE client = 'fresh')"
    return {"server": connection.execute(query).fetchone()[0]}


def sit(connection, client):
    """Sends nothing. A server speaks to an idle session only to end it."""
    if select.select([connection], [], [], 0)[0]:
        raise psycopg.OperationalError("the server ended the session")
    return {}


# What each does, to which address, the seconds between its tries, and how long it keeps a connection.
FOREVER = float("inf")
KINDS = {
    "held": (commit, "writes", 0.1, FOREVER),
    "beside": (commit, "writes", 0.1, FOREVER),  # on the primary's own VM
    "fresh": (commit, "writes", 0.5, 0),
    "idle": (sit, "writes", 0.5, FOREVER),
    "reader": (read, "reads", 0.5, 5),
    "held_reader": (read, "reads", 0.5, FOREVER),
}


def _run(client, settings, stop):
    action, address, pause, lifetime = KINDS[client]
    connection, opened = None, 0
    while not stop.is_set():
        sent = time.monotonic()
        try:
            if not connection:
                # PgBouncer before 1.21 cannot carry prepared statements.
                connection = psycopg.connect(
                    settings[address], autocommit=True, prepare_threshold=None, **TIMEOUTS
                )
                opened = sent
            result = action(connection, client)
        except psycopg.Error as error:
            result = {"error": str(error).splitlines()[0].rpartition(" failed: ")[2] or repr(error)}
        done = time.monotonic()
        sys.stdout.write(json.dumps({"client": client, "sent": sent, "done": done, **result}) + "\n")
        if connection and ("error" in result or done - opened >= lifetime):
            with suppress(psycopg.Error):
                connection.close()
            connection = None
        stop.wait(sent + pause - done)


def main(settings):
    """Runs until its standard input is closed."""
    sys.stdout.reconfigure(line_buffering=True)
    stop = threading.Event()
    for client in settings["clients"]:
        threading.Thread(target=_run, args=(client, settings, stop)).start()
    sys.stdin.read()
    stop.set()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
