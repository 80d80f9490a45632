"""One request's way through the proxy, from its first byte to the end of its reply."""

import asyncio
import socket
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import h11

from ds4ctl.proxy.answer import Answer
from ds4ctl.proxy.client import Client, ClientGone
from ds4ctl.proxy.gate import Gate, cors_headers
from ds4ctl.proxy.journal import Change, ErrorKind
from ds4ctl.proxy.own_replies import OwnReply, Refusal, health_reply, with_known_wording
from ds4ctl.proxy.queue import AFTER_DEATH_SECONDS, AFTER_FAILURE_SECONDS
from ds4ctl.proxy.reasoning import is_kept_by_server
from ds4ctl.proxy.recorder import Recorder
from ds4ctl.proxy.request import CONNECTION_HEADERS, ClientRequest, encode_head
from ds4ctl.proxy.rewriting import Rewritten, needs_reading, rewrite
from ds4ctl.proxy.server_reply import ServerGone, ServerReply, reset_on_close
from ds4ctl.proxy.stopped_prefill import StoppedPrefill
from ds4ctl.proxy.traffic import Traffic
from ds4ctl.units import MIB

_SEE_DOCTOR = "Run `ds4ctl doctor` on the server's machine to see why."
_DIED_TWICE = f"The server died twice before it answered this request, so it is not sent again. {_SEE_DOCTOR}"
_DIED_MIDWAY = "The server stopped before the end of this reply. Send the request again."
_REFUSED_RESEND = f"The server died, and refused this request when it was sent again. {_SEE_DOCTOR}"
_KEEP_ALIVE_SECONDS = 5
_CLOSE_SECONDS = 2
_DISK_SECONDS = 0.25
_WHOLE_REPLY_BYTES = MIB


class _TooLongWithReasoning(Exception):
    """The server has refused a request that may fit its context as the client sent it."""


class Exchange:
    """Cancelling `run` ends the request, and resets its connection to the server."""

    def __init__(self, client: Client, traffic: Traffic, gate: Gate, recorder: Recorder) -> None:
        self.client, self._traffic, self._gate, self._recorder = client, traffic, gate, recorder
        self.request: ClientRequest | None = None
        self._rewritten, self._sent_bytes = Rewritten(), 0
        self._answer = Answer()
        self._status: int | None = None
        """Set once the client has been sent a head."""
        self._is_stream = self._was_admitted = False
        self._admission = ExitStack()
        self._task: asyncio.Task[None] | None = None
        """Set while the request is admitted."""
        self._ending: Refusal | None = None
        self._prefill: StoppedPrefill | None = None
        """Set while the server has the completion."""
        self.has_own_reply = False

    @property
    def is_admitted(self) -> bool:
        return self._task is not None

    def end_with(self, refusal: Refusal) -> None:
        if self._task and not self._task.cancelling():
            self._ending = refusal
            self._task.cancel()

    async def run(self) -> None:
        error = ErrorKind.CLIENT_LEFT
        try:
            self.request = request = ClientRequest(await self.client.read_head())
            if reply := await self._gate.check(request, self._traffic.orders):
                await self._send_own(reply)
            else:
                await self._read(request)
                await self._serve(request)
        except ClientGone as gone:
            error = gone.kind
        except Refusal as refusal:
            error = refusal.kind
            with suppress(ClientGone):
                await self._refuse(refusal)
        finally:
            self._finish(error)
        if self.has_own_reply:
            await self.client.discard_the_rest()

    async def _read(self, request: ClientRequest) -> None:
        traffic = self._traffic
        traffic.check_room(request, request.stated_length or 0)
        await self.client.read_body(request.stated_length, partial(traffic.add_to_body, request))
        if needs_reading(request, traffic.orders, traffic.reasoning):
            self._rewritten = await rewrite(request, traffic.orders, traffic.reasoning)
            request.turn.preset = self._rewritten.preset
            if self._rewritten.body:
                traffic.replace_body(request, self._rewritten.body)

    async def _serve(self, request: ClientRequest) -> None:
        task = asyncio.current_task()
        assert task
        # A script may close its sending side and still read, so a short answer gets a moment to arrive.
        patience = 0 if request.is_completion else _CLOSE_SECONDS
        with self._admission:
            self._admission.enter_context(self._traffic.admitted(request))
            self._admission.enter_context(self.client.on_leaving(task.cancel, patience))
            self._admission.callback(setattr, self, "_task", None)
            self._task, self._was_admitted = task, True
            if request.is_completion:
                self._recorder.note_arrival(request, self._rewritten.digest)
                self._rewritten.digest = self._rewritten.body = None
            try:
                await self._forward(request)
            except asyncio.CancelledError:
                if self._ending and not task.uncancel():
                    raise self._ending from None
                raise

    async def _forward(self, request: ClientRequest) -> None:
        while not isinstance(server := await self._wait_for_server(request), OwnReply):
            try:
                await self._relay(request, server)
                return
            except _TooLongWithReasoning:
                self._leave_reasoning_out(request)
                continue
            except ServerGone:
                with self._traffic.changing() as queue:
                    queue.note_death(request.turn)
            except BaseException:
                reset_on_close(server)
                if self._prefill and not self._answer.has_begun:
                    self._traffic.hold_during(self._prefill.stop(server.dup()), request.entry.client)
                raise
            finally:
                self._prefill = None
                server.close()
            if self._answer.has_begun:
                raise Refusal(502, ErrorKind.SERVER_DIED, _DIED_MIDWAY)
            if request.turn.deaths > 1:
                raise Refusal(502, ErrorKind.SERVER_DIED, _DIED_TWICE, is_final=True)
            self._answer = Answer()
            if not request.is_completion:
                await asyncio.sleep(AFTER_DEATH_SECONDS)
        await self._send_own(server)

    def _leave_reasoning_out(self, request: ClientRequest) -> None:
        """The request keeps its slot. The server has logged nothing of it, so that send does not count."""
        self._traffic.reasoning.forget(self._rewritten.restored)
        self._traffic.replace_body(request, b"".join(self._rewritten.without_reasoning))
        self._rewritten, self._answer = Rewritten(), Answer()
        request.entry.sent, request.entry.change = request.entry.sent[:-1], Change.REPLY

    async def _wait_for_server(self, request: ClientRequest) -> socket.socket | OwnReply:
        """A client that has the head of a stream expects to hear from it now and then."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS if self._is_stream else None):
                    return await self._traffic.wait_for_server(request)
            await self.client.send(b": waiting\n\n")

    async def _relay(self, request: ClientRequest, server: socket.socket) -> None:
        if request.turn.queued_seconds or request.turn.held_seconds:
            # A key may have been set or replaced during the wait.
            await self._gate.check(request, self._traffic.orders)
        # The event loop may not have seen the client leave yet.
        if request.is_completion and self.client.has_left():
            raise ClientGone
        head = await self._ask(request, reply := ServerReply(server))
        if request.is_health_check and head.status_code == 404:
            # ds4 has no such route, and a node must not look worse while it serves than asleep.
            await self._send_own(health_reply("serving"))
        elif dict(head.headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            await self._relay_stream(request, head, reply)
        else:
            await self._relay_whole(request, head, reply)

    async def _ask(self, request: ClientRequest, reply: ServerReply) -> h11.Response:
        """The journal has to have the request before the server logs it, so the last byte waits for that."""
        orders, prefill, writing = self._traffic.orders, None, None
        if request.is_completion:
            if orders.server_log and orders.cache_dir:
                prefill = StoppedPrefill(Path(orders.server_log), Path(orders.cache_dir))
            note_place = prefill.note_sending if prefill else None
            writing = self._recorder.note_sending(request.entry_so_far(), note_place)
        *pieces, last = (
            request.head_for_server(without_keys=bool(self._gate.state)),
            *filter(None, request.body),
        )
        self._sent_bytes = request.body_bytes
        await reply.send(*pieces, memoryview(last)[:-1])
        if writing and not writing.done():
            await asyncio.wait([asyncio.wrap_future(writing)], timeout=_DISK_SECONDS)
        await reply.send(last[-1:])
        self._prefill = prefill
        return await reply.read_head()

    async def _relay_stream(self, request: ClientRequest, head: h11.Response, reply: ServerReply) -> None:
        answer = self._answer
        if not self._is_stream:
            self._is_stream = True
            await self.client.send(self._head_for_client(head, None))
        while not answer.is_complete:
            if not (data := await reply.read()):
                raise ServerGone
            await self._pass_on(request, answer.read_stream(data))
        self._finish(answer.error, is_servers_fault=answer.error is not None)
        # The slot is free, and the server gets a moment to close its side in good order.
        with suppress(TimeoutError, ServerGone, ClientGone):
            async with asyncio.timeout(_CLOSE_SECONDS):
                while data := await reply.read():
                    await self.client.send(answer.read_stream(data))

    async def _relay_whole(self, request: ClientRequest, head: h11.Response, reply: ServerReply) -> None:
        """The client gets nothing until the reply is whole, so that one that breaks can be asked again."""
        body = await reply.read(_WHOLE_REPLY_BYTES)
        if self._is_stream:
            raise Refusal(502, ErrorKind.REJECTED, _REFUSED_RESEND)
        self._answer.read_whole(head.status_code, body)
        if self._answer.error is ErrorKind.CONTEXT_FULL:
            if self._rewritten.restored:
                raise _TooLongWithReasoning
            if request.is_anthropic:
                body = with_known_wording(body)
        length = b"%d" % len(body) if reply.has_ended else dict(head.headers).get(b"content-length")
        is_head_only = request.method == "HEAD"
        await self._pass_on(request, self._head_for_client(head, length) + (b"" if is_head_only else body))
        while not is_head_only and (body := await reply.read()):
            await self._pass_on(request, body)
        self._finish(self._answer.error, is_servers_fault=head.status_code >= 500)

    async def _pass_on(self, request: ClientRequest, data: bytes) -> None:
        if request.is_completion:
            self._traffic.note_progress()
            if self._answer.has_begun and not request.entry.answered:
                self._traffic.note_answer(request)
            if self._answer.is_complete:
                await self._keep_reasoning(request)
        await self.client.send(data)

    async def _keep_reasoning(self, request: ClientRequest) -> None:
        """This comes before the end of the reply, since the next request may follow that at once."""
        answer = self._answer
        is_usable = answer.is_read_whole and answer.digest.value and not answer.error
        if is_usable and self._traffic.orders.restore_reasoning:
            seen = await self._recorder.seen(request.entry)
            if seen and seen.tools:
                self._traffic.reasoning.keep(request.path, seen, answer, self._sent_bytes)

    def _head_for_client(self, head: h11.Response, length: bytes | None) -> bytes:
        self._status = head.status_code
        headers = [
            (name, value)
            for name, value in head.headers.raw_items()
            if name.lower() not in CONNECTION_HEADERS and not name.lower().startswith(b"access-control-")
        ]
        headers += [(b"Content-Length", length)] if length else []
        headers += cors_headers(self.request, self._traffic.orders)
        return encode_head(b"HTTP/1.1 %d %s" % (head.status_code, head.reason), headers)

    async def _refuse(self, refusal: Refusal) -> None:
        if self._is_stream and self.request:
            await self.client.send(refusal.event(self.request))
        elif self._status:
            self.client.reset_on_close()
        else:
            await self._send_own(refusal.reply(self.request))

    async def _send_own(self, reply: OwnReply) -> None:
        self._status, self.has_own_reply = reply.status, True
        await self.client.send(reply.encode(self.request, cors_headers(self.request, self._traffic.orders)))

    def _finish(self, error: ErrorKind | None, is_servers_fault: bool = False) -> None:
        """Frees the slot and records the end. Only the first call counts."""
        if not (request := self.request) or request.entry.ended:
            return
        if is_servers_fault and request.is_completion:
            with self._traffic.changing() as queue:
                queue.pause(AFTER_FAILURE_SECONDS)
        self._admission.close()
        self._traffic.replace_body(request, b"")
        entry, answer = request.entry_so_far(), self._answer
        entry.ended, entry.status, entry.error = time.time(), self._status, error
        entry.prompt_tokens, entry.context_tokens = answer.prompt_tokens, answer.context_tokens
        if error in (ErrorKind.CLIENT_LEFT, ErrorKind.CLIENT_STALLED, ErrorKind.CANCELLED):
            entry.left = entry.ended
        if request.is_completion and self._was_admitted:
            answer.digest.has_reasoning &= not is_kept_by_server(request.path, answer)
            self._recorder.note_end(entry, answer.digest)
        elif request.is_completion:
            self._recorder.note_refusal(entry)
