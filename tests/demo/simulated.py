"""Runs the simulated server by itself, with no daemon."""

import http.client
import json
import os
import subprocess
from contextlib import closing

import pytest

from ds4ctl.demo.repository import create_repository, write_model
from tests.support.ports import free_port
from tests.support.waiting import until


def make(tree, *targets):
    return subprocess.run(["make", *targets], cwd=tree, capture_output=True, text=True)


class Server:
    def __init__(self, folder, trees):
        """`trees` is a folder for the builds, which tests share."""
        self.trees = trees
        self.folder, self.cache, self.port = folder, folder / "kv", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None
        write_model(folder / "blank.gguf")

    def binary(self, era="upstream"):
        tree = self.trees / era
        if not tree.exists():
            create_repository(tree, era)
            assert make(tree, "cpu").returncode == 0
        return tree / "ds4-server"

    def spawn(self, binary, *args, env=None):
        env = os.environ | {"DS4_SIM_FAULTS": str(self.folder / "faults")} | (env or {})
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen([binary, *map(str, args)], cwd=self.folder, env=env, stderr=log)

    def launch(self, *args, era="upstream", env=None):
        usual = ["-m", "blank.gguf", "--port", self.port, "--ctx", 100_000, "--kv-disk-dir", self.cache]
        self.spawn(self.binary(era), *usual, *args, env=env)

    def start(self, *args, **options):
        self.launch(*args, **options)
        self.logs("listening on")

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def faults(self, words):
        (self.folder / "faults.new").write_text(words)
        (self.folder / "faults.new").replace(self.folder / "faults")

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def logs(self, text, times=1):
        until(lambda: self.log.count(text) >= times, f"{text!r} in the log")

    def send(self, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            with connection.getresponse() as response:
                return response.status, response.read().decode()

    def ask_and_leave_open(self, text):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        body = json.dumps({"messages": [{"role": "user", "content": text}]})
        connection.request("POST", "/v1/chat/completions", body.encode())
        return closing(connection)


@pytest.fixture
def server(tmp_path, tmp_path_factory):
    server = Server(tmp_path, tmp_path_factory.getbasetemp() / "simulated")
    yield server
    if server.process:
        server.process.kill()
        server.process.wait()
