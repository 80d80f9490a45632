"""The control socket's client for code on an event loop. Callers set their own timeouts."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import TypeVar

from ds4ctl.api.events import Event, decode_event
from ds4ctl.api.status import DaemonStatus
from ds4ctl.control.client import connect
from ds4ctl.control.messages import Operation, Watch, WatchUpdate
from ds4ctl.control.protocol import Reply, decode_as, decode_reply, decode_result, unusable_answer
from ds4ctl.home import Home

T = TypeVar("T")

_LONGEST_LINE = 2**24


async def call(home: Home, operation: Operation[T]) -> T:
    """Raises `Failed`."""
    async with aclosing(_replies(home, operation)) as replies:
        while not (reply := await anext(replies)).is_last:
            pass
    return decode_result(operation, reply.result)


async def watch(home: Home) -> AsyncGenerator[tuple[DaemonStatus, list[Event]]]:
    """The status with the recent events, then with the new events at each change. It ends with `Failed`."""
    async with aclosing(_replies(home, Watch())) as replies:
        async for reply in replies:
            update = decode_as(WatchUpdate, reply.progress)
            yield update.status, [decode_event(event) for event in update.events]


async def _replies(home: Home, operation: Operation[T]) -> AsyncGenerator[Reply]:
    connection = await asyncio.to_thread(connect, home, operation)
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
    with closing(writer):
        while True:
            try:
                line = await reader.readline()
            except ConnectionError:
                line = b""
            except (OSError, ValueError) as error:
                raise unusable_answer(home) from error
            yield decode_reply(home, line)
