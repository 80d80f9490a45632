"""Writes the proxy's completions to the journal. One thread does the work, so no reply waits for a disk."""

import asyncio
import copy
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import msgspec

from ds4ctl.proxy import journal
from ds4ctl.proxy.conversations import Conversations, Seen
from ds4ctl.proxy.digests import ReplyDigest, RequestDigest, digest_request
from ds4ctl.proxy.journal import Change, Entry, ErrorKind
from ds4ctl.proxy.reading import read
from ds4ctl.proxy.request import ClientRequest
from ds4ctl.units import MIB

# The request goes to the server first, and its body is read while the server works.
_IDENTIFY_AFTER_SECONDS = 0.02
_MOST_UNREAD_BYTES = 128 * MIB
_LONGEST_WAIT_SECONDS = 1
_MOST_JOBS = 2048
_RELOADED_BYTES = MIB
# A refusal at the door costs its sender nothing, so a flood of them could push the history out of the ledger.
_REPEAT_SECONDS = 10

_Digester = Callable[[], RequestDigest | None]


class Recorder:
    def __init__(self, path: Path) -> None:
        self._path, self._thread = path, ThreadPoolExecutor(1)
        self._jobs: dict[Future[None], int] = {}
        """Each with the size of the body that it keeps in memory."""
        self._unidentified: list[tuple[Callable[[Entry], None], Entry, int]] = []
        """The jobs that will identify requests, in their order of arrival."""
        self._timer: asyncio.TimerHandle | None = None
        self._seen: dict[str, Seen] = {}
        self._refused_at: dict[ErrorKind | None, float] = {}

    def note_arrival(self, request: ClientRequest, digest: _Digester | None) -> None:
        """A body that has not been read yet is read in the thread."""
        pieces = request.body
        digest = digest or (lambda: digest_request(read(request.path, b"".join(pieces))))
        identify = partial(self._identify, digest, request.session)
        self._unidentified.append((identify, request.entry, request.body_bytes))
        loop = asyncio.get_running_loop()
        self._timer = self._timer or loop.call_later(_IDENTIFY_AFTER_SECONDS, self._identify_all)

    def note_sending(self, entry: Entry, also: Callable[[], None] | None) -> Future[None] | None:
        """`also` is more work on the home's disk that has to be done before the server has the request."""
        entry.sent += (time.time(),)

        def write(entry: Entry) -> None:
            self._write(entry)
            if also:
                also()

        return self._submit(write, entry)

    async def seen(self, entry: Entry) -> Seen | None:
        """What is known of an open request. It waits only if the server was quicker than the thread."""
        if entry.request_id not in self._seen:
            self._identify_all()
            if job := self._submit(lambda _: None, entry):
                await asyncio.wait([asyncio.wrap_future(job)], timeout=_LONGEST_WAIT_SECONDS)
        return self._seen.get(entry.request_id)

    def note_end(self, entry: Entry, reply: ReplyDigest) -> None:
        self._identify_all()
        self._submit(lambda entry: self._end(entry, reply), entry)

    def note_refusal(self, entry: Entry) -> None:
        """For a request that was not admitted."""
        now = time.monotonic()
        if now >= self._refused_at.get(entry.error, now - _REPEAT_SECONDS) + _REPEAT_SECONDS:
            self._refused_at[entry.error] = now
            self._submit(self._write, entry)

    def _identify_all(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._unidentified:
            self._submit(*self._unidentified.pop(0))

    def _submit(self, work: Callable[[Entry], None], entry: Entry, size: int = 0) -> Future[None] | None:
        """Work is dropped if a disk that does not answer has let too much pile up."""
        self._jobs = {job: size for job, size in self._jobs.items() if not job.done()}
        if len(self._jobs) >= _MOST_JOBS or (size and sum(self._jobs.values()) > _MOST_UNREAD_BYTES):
            return None
        job = self._thread.submit(work, copy.copy(entry))
        self._jobs[job] = size
        return job

    @cached_property
    def _conversations(self) -> Conversations:
        """A new proxy goes on with the conversations that the journal ends with."""
        lines = b""
        for path in (self._path, journal.older_file(self._path)):
            with suppress(OSError), open(path, "rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) + len(lines) - _RELOADED_BYTES, 0))
                lines = file.read() + lines
        return Conversations(journal.parse(lines))

    def _identify(self, digester: _Digester, session: int, entry: Entry) -> None:
        if digest := digester():
            seen = self._conversations.identify(entry.request_id, entry.client, digest, session)
            self._seen[entry.request_id] = seen
            if not entry.ended:
                self._write(entry)

    def _end(self, entry: Entry, reply: ReplyDigest) -> None:
        if seen := self._seen.get(entry.request_id):
            seen.is_open, seen.has_failed, seen.reply = False, entry.error is not None, reply
        self._write(entry)
        self._seen.pop(entry.request_id, None)

    def _write(self, entry: Entry) -> None:
        if seen := self._seen.get(entry.request_id):
            # The entry names a change only if the reasoning that was put back had to be left out after all.
            if entry.change and seen.change is Change.APPENDED:
                seen.change = entry.change
            entry.conversation, entry.follows, entry.change = seen.conversation, seen.follows, seen.change
            entry.opening = seen.opening
            entry.digests = msgspec.json.encode(seen).decode()
        journal.append(self._path, entry)
