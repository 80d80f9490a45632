"""A proxy on real sockets, between a scripted server and a stand-in for the daemon."""

import asyncio
import functools
import inspect
import json
import socket
import subprocess
import time
from contextlib import suppress

from ds4ctl.control.client import short_address
from ds4ctl.proxy import journal
from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.link import link_to_proxy, proxy_command
from ds4ctl.proxy.messages import Mode, Orders, Report
from ds4ctl.proxy.process import Proxy

CHAT = "/v1/chat/completions"
MODELS = b'{"object":"list","data":[{"id":"deepseek-v4-flash","context_length":4096}]}\n'
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s"
        await asyncio.sleep(0.002)
    return result


def plain_reply(body, status=200, headers=b""):
    head = b"HTTP/1.1 %d Any\r\nContent-Length: %d\r\n%sConnection: close\r\n\r\n"
    return head % (status, len(body), headers) + body


def request_bytes(body=b"{}", path=CHAT, method="POST", headers=""):
    length = f"Content-Length: {len(body)}\r\n" if method == "POST" else ""
    head = f"{method} {path} HTTP/1.1\r\nHost: [::1]\r\n{headers}{length}\r\n"
    return head.encode() + (body if length else b"")


class Connection:
    """A client's or the server's end."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.send, self.close = reader, writer, writer.write, writer.close

    async def rest(self):
        """Everything until the other end closes."""
        with suppress(ConnectionError):
            return await asyncio.wait_for(self.reader.read(), 30)
        return b""

    async def reply(self):
        head, _, body = (await self.rest()).partition(b"\r\n\r\n")
        return int(head.split()[1]), body

    async def error(self):
        status, body = await self.reply()
        return status, json.loads(body)["error"]["message"]


class Server:
    """Like ds4, it reads only a body whose length is stated. It echoes that body unless `is_scripted`."""

    def __init__(self, connections):
        self.requests, self.is_scripted, self._connections = [], False, connections
        # The port stays bound while the server is away, so that nothing else can take it.
        self._socket = self._bound(0)
        self.port, self._listener = self._socket.getsockname()[1], None

    @staticmethod
    def _bound(port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    async def start(self):
        self._listener = await asyncio.start_server(self._serve, sock=self._socket)

    def stop(self):
        self.close()
        self._socket = self._bound(self.port)

    def close(self):
        (self._listener or self._socket).close()
        self._socket.close()

    async def _serve(self, reader, writer):
        self._connections.append(asked := Connection(reader, writer))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            asked.head = await reader.readuntil(b"\r\n\r\n")
            _, _, after = asked.head.lower().partition(b"\r\ncontent-length:")
            asked.body = await reader.readexactly(int(after.split()[0]) if after else 0)
            if asked.head.startswith(b"GET /v1/models "):
                asked.send(plain_reply(MODELS, headers=b"Access-Control-Allow-Origin: *\r\n"))
            else:
                self.requests.append(asked)
                if self.is_scripted:
                    return
                asked.send(plain_reply(asked.body))
        asked.close()

    async def request(self, number):
        await until(lambda: len(self.requests) > number)
        return self.requests[number]

    @property
    def bodies(self):
        return [request.body for request in self.requests]


class Rig:
    def __init__(self, folder):
        self.folder, self._connections, self._tasks, self.processes = folder, [], [], []
        self.server = Server(self._connections)
        self.public = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.address = self.public.getsockname()
        self.messages, self.link, self._serial, self._orders = (
            [],
            None,
            0,
            {"journal": str(folder / "journal")},
        )

    def _control_socket(self):
        control = socket.socket(socket.AF_UNIX)
        (self.folder / "proxy.sock").unlink(missing_ok=True)
        with short_address(self.folder / "proxy.sock") as address:
            control.bind(address)
        control.listen()
        return control

    async def start(self, mode=Mode.FORWARD, limits=None, **orders):
        """Runs the proxy in this process, with the server up."""
        proxy = Proxy(self.public.dup(), self._control_socket(), limits or Limits())
        self._tasks.append(asyncio.create_task(proxy.run()))
        self._stop_proxy = proxy.retire
        await self.server.start()
        await self.connect_daemon()
        await self.order(mode, **orders)

    async def spawn(self, mode=Mode.FORWARD, **orders):
        with self._control_socket() as control, open(self.folder / "proxy.log", "ab") as log:
            descriptors = self.public.fileno(), control.fileno()
            process = subprocess.Popen(
                proxy_command(*descriptors), pass_fds=descriptors, stdout=log, stderr=log, cwd=self.folder
            )
        self.processes.append(process)
        await self.connect_daemon()
        await self.order(mode, **orders)
        return process

    async def connect_daemon(self):
        connection = socket.socket(socket.AF_UNIX)
        with short_address(self.folder / "proxy.sock") as address:
            connection.connect(address)
        self.link, public = await link_to_proxy(connection)
        self.public.close()
        self.public = public
        self._connections.append(self.link)
        self._tasks.append(asyncio.create_task(self._collect(self.link)))

    async def _collect(self, link):
        while (message := await link.receive()) is not None:
            self.messages.append(message)

    async def order(self, mode, **orders):
        """Returns the report that acknowledges the orders. Fields that are left out keep their values."""
        self._serial, self._orders = self._serial + 1, self._orders | orders
        seen = len(self.messages)
        self.link.send(Orders(serial=self._serial, mode=mode, server_port=self.server.port, **self._orders))
        return await until(
            lambda: next((r for r in self.received(Report, seen) if r.serial == self._serial), None)
        )

    def received(self, kind, since=0):
        return [message for message in self.messages[since:] if isinstance(message, kind)]

    @property
    def report(self):
        return next(message for message in reversed(self.messages) if isinstance(message, Report))

    async def until_counts(self, *, held=0, open=0):
        await until(lambda: (self.report.held, self.report.open) == (held, open))

    async def record(self, number=0):
        await until(lambda: len(self.records) > number)
        return self.records[number]

    @property
    def records(self):
        """The journal's entries of requests that have ended."""
        path = self.folder / "journal"
        return [entry for entry in journal.parse(path.read_bytes() if path.exists() else b"") if entry.ended]

    def key_file(self, key):
        (self.folder / "key").write_text(f"{key}\n")
        return str(self.folder / "key")

    async def send_raw(self, data):
        self._connections.append(client := Connection(*await asyncio.open_connection(*self.address)))
        client.send(data)
        return client

    async def send(self, *args, **kwargs):
        return await self.send_raw(request_bytes(*args, **kwargs))

    async def ask(self, *args, **kwargs):
        return await (await self.send(*args, **kwargs)).reply()

    async def get(self, path, **kwargs):
        return await self.ask(path=path, method="GET", **kwargs)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        getattr(self, "_stop_proxy", lambda: None)()
        for closable in (*self._connections, self.server, self.public):
            closable.close()


def with_rig(test):
    """Makes a test of a coroutine whose first argument is a `Rig`."""

    @functools.wraps(test)
    def run(tmp_path, **arguments):
        async def main():
            rig = Rig(tmp_path)
            try:
                await test(rig, **arguments)
            finally:
                rig.close()

        asyncio.run(main())

    first, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *others])
    return run
