"""How a proxy is started, and the wire form of its Unix socket.

The daemon binds the public port and the Unix socket, and the proxy inherits both. The proxy opens each
connection with one byte that carries the public socket's descriptor. So a daemon that adopts a proxy holds
the port too, and clients queue there while a proxy is replaced. After that byte, each message is a
four-byte length and MessagePack.
"""

import asyncio
import socket
import sys
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from ds4ctl.proxy.messages import Report, ToProxy

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")

_LENGTH_BYTES = 4


def proxy_command(public_descriptor: int, control_descriptor: int) -> list[str]:
    """Both are listening sockets. The proxy accepts clients from its first orders on."""
    return [sys.executable, "-P", "-m", "ds4ctl.proxy", str(public_descriptor), str(control_descriptor)]


class Link(Generic[Incoming, Outgoing]):
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        decoder: msgspec.msgpack.Decoder[Incoming],
    ) -> None:
        self._reader, self._writer, self._decoder = reader, writer, decoder

    def send(self, message: Outgoing) -> None:
        """Never waits or fails. A peer that has gone shows in `receive`."""
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def receive(self) -> Incoming | None:
        """None once the peer has gone. A message that only another release knows is passed over."""
        with suppress(asyncio.IncompleteReadError, OSError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                with suppress(msgspec.DecodeError):
                    return self._decoder.decode(await self._reader.readexactly(length))
        return None

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def close(self) -> None:
        self._writer.close()


LinkToProxy = Link[Report, ToProxy]
LinkToDaemon = Link[ToProxy, Report]


async def link_to_proxy(connection: socket.socket) -> tuple[LinkToProxy, socket.socket]:
    """Takes over a socket that is connected to the proxy's. Returns the link and the public socket.

    It returns once the proxy runs, and raises OSError if the proxy exits first.
    """
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    try:
        loop.add_reader(connection, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(connection)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        if not descriptors:
            raise ConnectionResetError("the proxy has exited or is retiring")
    except BaseException:
        connection.close()
        raise
    public = socket.socket(fileno=descriptors[0])
    public.set_inheritable(False)
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    return Link(reader, writer, msgspec.msgpack.Decoder(Report)), public


async def link_to_daemon(connection: socket.socket, public: socket.socket) -> LinkToDaemon:
    socket.send_fds(connection, [b"\0"], [public.fileno()])
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    return Link(reader, writer, msgspec.msgpack.Decoder(ToProxy))
