"""The daemon's side of the control socket; control/protocol.py describes the protocol."""

import asyncio
import json
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from ds4ctl import __version__
from ds4ctl.control.client import short_address
from ds4ctl.control.messages import Operation
from ds4ctl.control.protocol import UPGRADE_HINT, ErrorReply, Reply, encode_line
from ds4ctl.daemon.operations import Operations
from ds4ctl.errors import BadInput, Failed

LONGEST_REQUEST = 2**20
MOST_SILENT_CLIENTS = 64
_REQUEST_SECONDS = 10
# A client that stops reading loses progress lines past this much, rather than costing us memory.
_MOST_BUFFERED = 2**20
_LAST_REPLY_SECONDS = 2
_BY_NAME = {kind.__struct_config__.tag: kind for kind in Operation.__subclasses__()}

log = logging.getLogger(__name__)


class ControlServer:
    def __init__(self, path: Path, operations: Operations, on_progress: set[Callable[[str], None]]) -> None:
        self._path, self._operations, self._on_progress = path, operations, on_progress
        self._clients: set[asyncio.Task[object]] = set()
        self._owed_reply: set[asyncio.Task[object]] = set()
        self._silent: list[asyncio.StreamWriter] = []

    async def open(self) -> None:
        """Only the holder of the daemon's lock may call this, since it replaces the socket."""
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with short_address(self._path) as address:
            listener.bind(address)
        os.chmod(self._path, 0o600)
        self._server = await asyncio.start_unix_server(self._serve, sock=listener, limit=LONGEST_REQUEST)

    async def close(self) -> None:
        self._server.close()
        with suppress(OSError):
            self._path.unlink()
        # A client that waited for the server to stop is about to get its reply.
        if self._owed_reply:
            await asyncio.wait(self._owed_reply, timeout=_LAST_REPLY_SECONDS)
        for client in self._clients:
            client.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        self._clients.add(task)
        try:
            writer.write(await self._reply(reader, writer))
            async with asyncio.timeout(_REQUEST_SECONDS):
                writer.close()
                await writer.wait_closed()
        except (OSError, asyncio.CancelledError):
            writer.transport.abort()
        finally:
            self._clients.discard(task)
            self._owed_reply.discard(task)

    async def _reply(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        try:
            request = await self._await_request(reader, writer)
            return encode_line(Reply(result=await self._run(request, reader, writer)))
        except Failed as error:
            failure = error
        except ConnectionError:
            raise
        except Exception as error:
            log.exception("an operation failed")
            failure = Failed(f"The daemon failed: {error!r}.", "The daemon's log has the details.")
        return encode_line(Reply(error=ErrorReply(failure.exit_code, failure.message, failure.hint)))

    async def _await_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Operation[Any]:
        # The oldest silent client is dropped, so that a launch always has descriptors left.
        if len(self._silent) >= MOST_SILENT_CLIENTS:
            self._silent.pop(0).transport.abort()
        self._silent.append(writer)
        try:
            return await _read_request(reader)
        finally:
            with suppress(ValueError):
                self._silent.remove(writer)

    async def _run(
        self, request: Operation[Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> object:
        async def send(value: object) -> None:
            writer.write(encode_line(Reply(progress=value)))
            await writer.drain()

        def report(line: str) -> None:
            if not writer.is_closing() and writer.transport.get_write_buffer_size() < _MOST_BUFFERED:
                writer.write(encode_line(Reply(progress=line)))

        method = getattr(self._operations, str(request.__struct_config__.tag))
        work = asyncio.create_task(method(*([send] if request.streams else []), **asdict(request)))
        hang_up = asyncio.create_task(reader.read(1))
        if not request.streams and (client := asyncio.current_task()):
            self._owed_reply.add(client)
            self._on_progress.add(report)
        try:
            await asyncio.wait(
                [work] if request.outlives_client else [work, hang_up], return_when="FIRST_COMPLETED"
            )
        finally:
            self._on_progress.discard(report)
            work.cancel()
            hang_up.cancel()
            await asyncio.gather(work, hang_up, return_exceptions=True)
        return work.result()


async def _read_request(reader: asyncio.StreamReader) -> Operation[Any]:
    try:
        async with asyncio.timeout(_REQUEST_SECONDS):
            request = json.loads(await reader.readline())
    except (ValueError, RecursionError, TimeoutError):
        request = None
    if not (isinstance(request, dict) and isinstance(name := request.get("operation"), str)):
        raise BadInput(f"A request is one JSON object on a line of at most {LONGEST_REQUEST} bytes.")
    if (version := request.pop("version", __version__)) != __version__:
        raise Failed(
            f"The daemon is ds4ctl {__version__}, and this command is {version!s:.20}.", UPGRADE_HINT
        )
    if name not in _BY_NAME:
        raise Failed(f"The daemon does not know the operation {name[:80]!r}.", UPGRADE_HINT)
    try:
        return msgspec.convert(request, _BY_NAME[name])
    except ValueError as error:
        raise Failed(f"The daemon cannot take this request: {error!s:.200}.", UPGRADE_HINT) from error
