"""A Git repository, served over HTTP on loopback for Flux to clone."""

import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cnpg_nstance.sandbox.processes import LOOPBACK


class Repository:
    def __init__(self, folder):
        self.folder, self.url = folder, ""
        folder.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments, input=None):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        command = ["git", *identity, *arguments]
        env = {"HOME": str(self.folder), "PATH": os.environ["PATH"]}
        done = subprocess.run(command, cwd=self.folder, env=env, input=input, capture_output=True, check=True)
        return done.stdout

    def commit(self, files):
        """`files` has the text for each path. Returns the commit's id."""
        for path, text in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Change")
        return self.git("rev-parse", "HEAD").decode().strip()


@contextmanager
def served_repository(folder):
    repository = Repository(folder)
    upload = ("upload-pack", "--stateless-rpc", ".")

    class Handler(BaseHTTPRequestHandler):
        """The two requests of a clone: for the list of branches, and for the objects."""

        def do_GET(self):
            branches = repository.git(*upload, "--advertise-refs")
            self.answer("advertisement", b"001e# service=git-upload-pack\n0000" + branches)

        def do_POST(self):
            wanted = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer("result", repository.git(*upload, input=wanted))

        def answer(self, kind, body):
            self.send_response(200)
            self.send_header("Content-Type", f"application/x-git-upload-pack-{kind}")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        repository.url = f"http://{LOOPBACK}:{server.server_port}/repository"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield repository
        finally:
            server.shutdown()
