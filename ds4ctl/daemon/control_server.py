"""The daemon's side of the control socket; client.py describes the protocol."""

import asyncio
import inspect
import json
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds4ctl.control.client import short_address
from ds4ctl.daemon.operations import Operations
from ds4ctl.errors import BadInput, Failed
from ds4ctl.shapes import fits

LONGEST_REQUEST = 2**20
MOST_SILENT_CLIENTS = 64
_REQUEST_SECONDS = 10
# A client that stops reading loses progress lines past this much, rather than costing us memory.
_MOST_BUFFERED = 2**20
# Once begun, these go on whether or not their client stays.
_UNCANCELLABLE = ("down",)
_LAST_REPLY_SECONDS = 2

log = logging.getLogger(__name__)


class ControlServer:
    def __init__(self, path: Path, operations: Operations, on_progress: set[Callable[[str], None]]) -> None:
        self._path, self._operations, self._on_progress = path, operations, on_progress
        self._clients: set[asyncio.Task[Any]] = set()
        self._owed_reply: set[asyncio.Task[Any]] = set()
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
        # Whoever waited for the server to stop is about to get a reply.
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
            with suppress(OSError, asyncio.CancelledError):
                _write(writer, await self._reply(reader, writer))
                async with asyncio.timeout(_REQUEST_SECONDS):
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._clients.discard(task)
            self._owed_reply.discard(task)
            writer.transport.abort()

    async def _reply(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> dict[str, Any]:
        try:
            name, arguments = await self._await_request(reader, writer)
            return {"result": await self._run(name, arguments, reader, writer)}
        except Failed as error:
            return {"error": {"code": error.exit_code, "message": error.message, "hint": error.hint}}
        except ConnectionError:
            raise
        except Exception as error:
            log.exception("an operation failed")
            hint = "The daemon's log has the details."
            return {
                "error": {"code": Failed.exit_code, "message": f"The daemon failed: {error!r}.", "hint": hint}
            }

    async def _await_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> tuple[str, dict[str, Any]]:
        # The oldest makes room, so that idle connections cannot take the descriptors that a launch needs.
        if len(self._silent) >= MOST_SILENT_CLIENTS:
            self._silent.pop(0).transport.abort()
        self._silent.append(writer)
        try:
            return await _read_request(reader)
        finally:
            with suppress(ValueError):
                self._silent.remove(writer)

    async def _run(
        self, name: str, arguments: dict[str, Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> object:
        async def send(value: object) -> None:
            _write(writer, {"progress": value})
            await writer.drain()

        def report(line: str) -> None:
            if not writer.is_closing() and writer.transport.get_write_buffer_size() < _MOST_BUFFERED:
                _write(writer, {"progress": line})

        operation = None if name.startswith("_") else getattr(self._operations, name, None)
        if not inspect.iscoroutinefunction(operation):
            raise _version_skew(f"The daemon does not know the operation {name[:80]!r}.")
        parameters = inspect.signature(operation).parameters
        for key, value in arguments.items():
            if key not in parameters or not fits(value, parameters[key].annotation):
                raise _version_skew(f"The daemon cannot take this request's {key[:80]!r}.")
        streams = "send" in parameters
        try:
            work = asyncio.create_task(operation(**arguments, **({"send": send} if streams else {})))
        except TypeError as error:
            raise _version_skew(f"The daemon cannot take this request: {error}.") from error
        hang_up = asyncio.create_task(reader.read(1))
        if not streams and (client := asyncio.current_task()):
            self._owed_reply.add(client)
            self._on_progress.add(report)
        try:
            await asyncio.wait(
                [work] if name in _UNCANCELLABLE else [work, hang_up], return_when="FIRST_COMPLETED"
            )
        finally:
            self._on_progress.discard(report)
            work.cancel()
            hang_up.cancel()
            await asyncio.gather(work, hang_up, return_exceptions=True)
        return work.result()


async def _read_request(reader: asyncio.StreamReader) -> tuple[str, dict[str, Any]]:
    try:
        async with asyncio.timeout(_REQUEST_SECONDS):
            request = json.loads(await reader.readline())
        if isinstance(request, dict) and isinstance(name := request.pop("operation", None), str):
            return name, request
    except (ValueError, RecursionError, TimeoutError):
        pass
    raise BadInput(f"A request is one JSON object on a line of at most {LONGEST_REQUEST} bytes.")


def _version_skew(message: str) -> Failed:
    return Failed(message, "If ds4ctl was upgraded, run `ds4ctl restart --daemon`; the server keeps running.")


def _write(writer: asyncio.StreamWriter, reply: dict[str, Any]) -> None:
    writer.write(json.dumps(reply).encode() + b"\n")
