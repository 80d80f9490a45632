"""One engine's event stream, kept in order across late joins, gaps and restarts.

If replay cannot fill a gap, removals were lost, so the index is dropped and marked partial. A restart drops
the index too, and without replay it shows only at the next event. A malformed message or event is counted and
skipped, and within a numbered batch it marks the index partial.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ds4ctl.routing.vllm import wire
from ds4ctl.routing.vllm.endpoints import Endpoints
from ds4ctl.routing.vllm.index import BlockIndex, Yielder

log = logging.getLogger(__name__)

REPLAY_SILENCE_SECONDS = 1.0
# A lost last batch shows as no gap, so a quiet node is asked for newer batches.
QUIET_SECONDS = 5.0
RETRY_SECONDS = 0.25
# Beyond this, messages wait at the publisher.
QUEUED_MESSAGES = 32

_OPENED = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED


class EventStream:
    def __init__(self, name: str, endpoints: Endpoints) -> None:
        self._name = name
        self._endpoints = endpoints
        self._yielder = Yielder()
        self._next = 0
        self._last_live = -1
        self._last_digest: int | None = None
        self.index = BlockIndex()
        self.connected = False
        self.error: str | None = None
        # Whether the replay endpoint answered when last asked.
        self.replays: bool | None = None
        self.batches = self.gaps = self.restarts = self.malformed = self.unknown_events = 0

    async def run(self) -> None:
        context = zmq.asyncio.Context()
        try:
            while True:
                try:
                    await self._listen(context)
                except zmq.ZMQError as error:
                    self._fail(f"cannot use {self._endpoints.events}: {zmq.strerror(error.errno or 0)}")
                except Exception as error:
                    # Only the type is shown, since the message might quote tokens.
                    self._fail(f"the event stream failed with {type(error).__name__}")
                    self.index.drop(partial=True)
                self.connected = False
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self.connected = False
            # This waits for any name lookup that is under way.
            await asyncio.to_thread(context.term)

    def _fail(self, error: str) -> None:
        if error != self.error:
            log.warning("node %s: %s", self._name, error)
        self.error = error

    def _socket(self, context: zmq.asyncio.Context, kind: int, endpoint: str) -> zmq.asyncio.Socket:
        socket = context.socket(kind)
        socket.linger = 0
        socket.maxmsgsize = wire.MAX_FRAME
        socket.rcvhwm = QUEUED_MESSAGES
        socket.ipv6 = endpoint.startswith("tcp://[")
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 5
        socket.tcp_keepalive_cnt = 3
        return socket

    async def _listen(self, context: zmq.asyncio.Context) -> None:
        """Returns when a new socket is needed: ZeroMQ never reconnects one that met an oversized frame."""
        address, binds = self._endpoints.events, self._endpoints.binds
        watched = _OPENED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with self._socket(context, zmq.SUB, address) as live, live.get_monitor_socket(watched) as monitor:
            try:
                live.subscribe(b"")
                (live.bind if binds else live.connect)(address)
                self.error = None
                await self._follow(context, live, monitor)
            finally:
                # A monitor with no reader blocks ZeroMQ's own thread.
                live.disable_monitor()

    async def _follow(
        self, context: zmq.asyncio.Context, live: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket
    ) -> None:
        poller = zmq.asyncio.Poller()
        poller.register(live, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        peers = 0
        while True:
            await self._yielder.yield_if_due()
            ready = dict(await poller.poll(QUIET_SECONDS * 1000))
            if monitor in ready:
                change = parse_monitor_message(await monitor.recv_multipart())["event"]
                if change & _OPENED:
                    peers += 1
                elif change == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    self.connected = True
                    await self._rejoin(context)
                elif (peers := peers - 1) <= 0:
                    self.connected = False
                    if not self._endpoints.binds:
                        while await live.poll(0):
                            await self._receive(context, await live.recv_multipart())
                        return
            elif live in ready:
                await self._receive(context, await live.recv_multipart())
            elif self.connected and self.replays:
                await self._catch_up(context)

    async def _receive(self, context: zmq.asyncio.Context, frames: list[bytes]) -> None:
        await self._yielder.yield_if_due()
        try:
            sequence, payload = wire.numbered(frames)
        except wire.Malformed:
            self.malformed += 1
            return
        # Not compared with _next, because a replay runs ahead of the live messages that wait.
        if sequence <= self._last_live:
            self._restart()
        self._last_live = sequence
        if sequence > self._next:
            self.gaps += self._next > 0
            await self._catch_up(context)
        if sequence >= self._next:
            await self._apply(sequence, payload)

    def _restart(self) -> None:
        log.info("node %s restarted", self._name)
        self.restarts += 1
        self._next, self._last_live, self._last_digest = 0, -1, None
        self.index.restart()

    async def _rejoin(self, context: zmq.asyncio.Context) -> None:
        """A new engine may be idle, or past the old one's sequence. Its copy of our last batch tells."""
        if self._next:
            last = self._next - 1
            async with aclosing(self._replay(context, last)) as replies:
                first = await anext(replies, None)
            if first is None and not self.replays:
                # With no replay, only the next live sequence can tell.
                self._last_live = last
                return
            if first is None or (first[0] == last and hash(first[1]) != self._last_digest):
                self._restart()
        await self._catch_up(context)

    async def _catch_up(self, context: zmq.asyncio.Context) -> None:
        """The replay socket drops what a slow reader leaves, so a reply with a hole is asked for again."""
        while True:
            asked, has_hole = self._next, False
            async with aclosing(self._replay(context, asked)) as replies:
                async for sequence, payload in replies:
                    if has_hole := sequence > self._next > asked:
                        break
                    if sequence >= self._next:
                        await self._apply(sequence, payload)
            if self._next == asked or (self.replays and not has_hole):
                return

    async def _replay(self, context: zmq.asyncio.Context, first: int) -> AsyncGenerator[tuple[int, bytes]]:
        if not (address := self._endpoints.replay):
            return
        # The socket is new each time, so that no reply to an earlier request can arrive.
        with self._socket(context, zmq.DEALER, address) as dealer:
            try:
                dealer.connect(address)
            except zmq.ZMQError:
                self.replays = False
                return
            await dealer.send_multipart(wire.replay_request(first))
            while await dealer.poll(int(REPLAY_SILENCE_SECONDS * 1000)):
                self.replays = True
                if wire.ends_replay(frames := await dealer.recv_multipart()):
                    return
                try:
                    yield wire.numbered(frames)
                except wire.Malformed:
                    self.malformed += 1
                await self._yielder.yield_if_due()
            self.replays = False

    async def _apply(self, sequence: int, payload: bytes) -> None:
        if sequence > self._next:
            # Removals were lost, so any block might be gone.
            self.index.drop(partial=True)
        self._next, self._last_digest = sequence + 1, hash(payload)
        try:
            events = wire.batch(payload).events
        except wire.Malformed:
            events = []
            self._skip()
        for raw in events:
            try:
                if (event := wire.event(raw)) is None:
                    self.unknown_events += 1
                else:
                    for _ in self.index.applying(event):
                        await self._yielder.yield_if_due()
            except wire.Malformed:
                self._skip()
            await self._yielder.yield_if_due()
        self.batches += 1

    def _skip(self) -> None:
        self.malformed += 1
        self.index.mark_partial()
