"""Takes a request from the server in such a way that the checkpoint which it resumed from survives.

A cancelled prefill deletes that file, and the server looks up its next request in the same moment. So the
file gets a spare link before the connection is reset, and no request is sent until the file is back.
"""

import asyncio
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.spare_links import add_spare, discarded_by_prefill, drop_spare, put_back
from ds4ctl.units import MIB

_POLL_SECONDS = 0.02
# The server cannot be interrupted while it saves its slot and loads the file, so this wait costs nothing.
_LONGEST_LOOKUP_SECONDS = 10
# A prefill stops at the end of a chunk. If it takes longer than this, the daemon puts the file back.
_LONGEST_STEP_SECONDS = 30
_SMALLEST_CHUNK = 2048
_READ_BYTES = MIB


@dataclass
class Resumed:
    """A prefill that began from a checkpoint."""

    file: str
    remaining: int
    step: int = 1
    """The tokens that the server is known to prefill in one go."""
    is_discarded: bool = False

    @property
    def is_in_last_step(self) -> bool:
        """A cancellation would save no work now, and might leave no line in the log to wait for."""
        return self.remaining <= self.step


def resumed_prefills(lines: Iterable[r.Record]) -> list[Resumed] | None:
    """Those that have not been finished. None if no request has started yet."""
    hits: dict[int | None, str] = {}
    prefills: dict[tuple[int, int], Resumed] = {}
    has_started = False
    for line in lines:
        if isinstance(line, r.Hit) and line.file and not line.consumed:
            hits[line.tokens] = line.file
        elif isinstance(line, r.PromptStart):
            has_started = True
            if file := hits.pop(line.cached, None):
                prefills[line.cached, line.prompt] = Resumed(file, line.prompt - line.cached)
        elif isinstance(line, r.PrefillProgress):
            if prefill := prefills.get((line.cached, line.prompt)):
                # Only a backend that works in chunks logs a line before it has done anything.
                prefill.step = prefill.remaining - line.remaining or _SMALLEST_CHUNK
                prefill.remaining = line.remaining
        elif isinstance(line, r.RequestLine):
            prefills.pop((line.cached, line.prompt), None)
        elif file := discarded_by_prefill(line):
            for prefill in prefills.values():
                prefill.is_discarded |= prefill.file == file
    return list(prefills.values()) if has_started else None


class StoppedPrefill:
    """With several slots the log does not say which prefill is this request's, so all of them count."""

    def __init__(self, log: Path, cache: Path) -> None:
        self._log, self._cache = log, cache
        self._offset: int | None = None

    def note_sending(self) -> None:
        """Call this before the server has the request. It blocks."""
        with suppress(OSError):
            self._offset = os.path.getsize(self._log)

    async def stop(self, server: socket.socket) -> None:
        """Closes the connection, and returns once the server may be given its next request."""
        with suppress(TimeoutError), server:  # The time runs out only if a disk hangs.
            async with asyncio.timeout(_LONGEST_LOOKUP_SECONDS + 2 * _LONGEST_STEP_SECONDS):
                spared = await asyncio.to_thread(self._add_spares, server)
                server.close()
                await asyncio.to_thread(self._put_back, spared)

    def _add_spares(self, server: socket.socket) -> set[str]:
        began = time.monotonic()
        while True:
            # The server has refused the request, has failed on it, or has died.
            if _has_hung_up(server):
                return set()
            prefills, waited = self._read(), time.monotonic() - began
            running = [prefill for prefill in prefills or () if not prefill.is_discarded]
            is_looking_up = prefills is None and waited < _LONGEST_LOOKUP_SECONDS
            is_finishing = any(p.is_in_last_step for p in running) and waited < _LONGEST_STEP_SECONDS
            if not (is_looking_up or is_finishing):
                return {prefill.file for prefill in running if add_spare(self._cache / prefill.file)}
            time.sleep(_POLL_SECONDS)

    def _put_back(self, spared: set[str]) -> None:
        deadline, was_gone = time.monotonic() + _LONGEST_STEP_SECONDS, set[str]()
        while spared and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            unfinished = {p.file: p for p in self._read() or () if p.file in spared}
            discarded = {name for name, prefill in unfinished.items() if prefill.is_discarded}
            for name in discarded:
                put_back(self._cache / name)
            # A file that has been gone for a round with no line about it was evicted.
            over = spared if discarded else (spared - unfinished.keys()) | was_gone
            for name in over:
                drop_spare(self._cache / name)
            spared = spared - over
            was_gone = {name for name in spared if not os.path.lexists(self._cache / name)}

    def _read(self) -> list[Resumed] | None:
        if self._offset is None:
            return []
        try:
            with open(self._log, "rb") as log:
                log.seek(self._offset)
                *lines, _unfinished = log.read(_READ_BYTES).decode(errors="replace").split("\n")
        except OSError:
            return []
        return resumed_prefills(LogParser(time.time()).parse(lines))


def _has_hung_up(server: socket.socket) -> bool:
    """This drops what the server has sent, which has no reader any more."""
    try:
        return not server.recv(_READ_BYTES)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
