"""Several nodes on one machine, and a real HAProxy in front of them."""

import http.client
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from tests.support.node import Node
from tests.support.ports import free_port
from tests.support.waiting import until


def _find_haproxy():
    program = shutil.which("haproxy", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
    return program if program and "+LUA" in subprocess.check_output([program, "-vv"], text=True) else None


HAPROXY = _find_haproxy()
NO_HAPROXY = "haproxy is not installed, or lacks Lua as Homebrew's does (Debian: apt install haproxy)"


@contextmanager
def haproxy(folder, config, port):
    """Yields its URL."""
    path = folder / f"haproxy-{port}.cfg"
    path.write_text(config)
    with open(path.with_suffix(".log"), "w") as log:
        process = subprocess.Popen([HAPROXY, "-db", "-f", path], stdout=log, stderr=log)

    def listens():
        assert process.poll() is None, path.with_suffix(".log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        until(listens, "HAProxy to listen")
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def post(url, body, path="/v1/chat/completions", headers=None, timeout=60):
    """The status and the reply."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=timeout)) as connection:
        connection.request("POST", path, body, {"Content-Type": "application/json", **(headers or {})})
        response = connection.getresponse()
        return response.status, response.read()


class Cluster:
    """The first node is `local`, and has the others in its config. Each has a `metrics.listen`."""

    def __init__(self, folder, *others, linked=True):
        self.folder, self.nodes, self.listens = folder, {}, {}
        for name in ("local", *others):
            (folder / name).mkdir(parents=True)
            self.nodes[name], self.listens[name] = Node(folder / name), f"127.0.0.1:{free_port()}"
            self.nodes[name].set("metrics.listen", self.listens[name])
        self.local = self.nodes["local"]
        for name in others if linked else ():
            self.local.set(f"nodes.{name}.home", str(self.nodes[name].home.state))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes.values():
            node.close()

    def up(self):
        with ThreadPoolExecutor(len(self.nodes)) as pool:
            list(pool.map(Node.up, self.nodes.values()))

    def health(self):
        """By node, as the router has it."""
        request = self.local.folder / "empty-request.json"
        request.write_text('{"messages":[]}')
        return {r["name"]: r["healthy"] for r in self.local.call("route", file=str(request))}

    def until_healthy(self):
        until(lambda: all(self.health().values()), "the router to hear that every node is healthy")

    def requests(self):
        return {name: node.status()["totals"]["requests"] for name, node in self.nodes.items()}

    def gateway(self):
        port = free_port()
        return haproxy(self.folder, self.local.run("gateway", "--listen", f"127.0.0.1:{port}").stdout, port)
