"""Feeds the policy from a real directory and the records of its server's requests."""

import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ds4ctl.api import events as ev
from ds4ctl.api.events import Event
from ds4ctl.api.status import RunningRequest
from ds4ctl.cache.eviction.conversation import ServedRequest
from ds4ctl.cache.eviction.lineage import LineageNode
from ds4ctl.cache.eviction.policy import Policy
from ds4ctl.cache.eviction.text_digests import FileText
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.kv import LONGEST_TEXT, CacheFile
from ds4ctl.proxy.journal import Change, Entry

REMEMBERED_EVENTS = 2000
_RECENT_STORES = 64
_ROUNDING_SECONDS = 0.001


class PolicyInput:
    def __init__(self, index: DirectoryIndex, target: CacheTarget, past: Iterable[Event] = ()) -> None:
        """`past` tells which conversation is in memory, and when the others were last served."""
        self.index, self.target = index, target
        self.policy = Policy(target.limits)
        self.unusable: dict[str, CacheFile] = {}
        """Counted by the server, which can never load them."""
        self.waiting: list[str] = []
        """The conversations whose requests wait for the server."""
        self._events = deque(past, maxlen=REMEMBERED_EVENTS)
        self._compared: dict[str, CacheFile] = {}
        self._unread: dict[str, CacheFile] = {}
        self._stores: deque[ev.StoreEvent] = deque(maxlen=_RECENT_STORES)
        self._last_arrival = 0.0
        self._version = -1

    def retarget(self, target: CacheTarget) -> bool:
        """False if the new target changes which files count, so that a new `PolicyInput` is needed."""
        if (target.traits, target.ctx) != (self.target.traits, self.target.ctx):
            return False
        self.target = target
        self.policy.set_limits(target.limits)
        return True

    def on_event(self, event: Event) -> None:
        self._events.append(event)

    def catch_up(self, seconds: float = math.inf) -> bool:
        """Read new texts for about this long. True once the policy has all of the index and the log."""
        if self._version != self.index.version:
            self._compare()
        deadline = time.monotonic() + seconds
        # The lineage is quickest to take the shortest texts first.
        for file in sorted(
            self._unread.values(), key=lambda file: file.header.text_bytes if file.header else 0
        ):
            if time.monotonic() >= deadline:
                return False
            self._read(self._unread.pop(file.name))
        while self._events:
            self._apply(self._events.popleft())
        return True

    def set_open(self, running: Sequence[RunningRequest], journal: Iterable[Entry]) -> None:
        """The requests that have no record yet: those at work, and the latest entries of the journal."""
        entries = {entry.request_id: entry for entry in journal}
        served = [self._served(each, entries.pop(each.request_id or "", None)) for each in running]
        # A killed proxy leaves entries with no end. They stop counting once a later request has been served.
        self.waiting = [
            entry.conversation
            for entry in entries.values()
            if entry.conversation and not entry.ended and entry.arrived > self._last_arrival
        ]
        self.policy.set_open(served, self.waiting)

    def _served(
        self, request: RunningRequest | ev.RequestEvent, record: Entry | ev.RequestEvent | None
    ) -> ServedRequest:
        cached, prompt, output = request.cached_tokens, request.prompt_tokens, request.output_tokens or 0
        since = request.started_at - _ROUNDING_SECONDS
        saves = (
            store.file
            for store in reversed(self._stores)
            if store.time >= since and cached < (store.tokens or 0) <= prompt + output
        )
        name = record.conversation if record and record.conversation else f"{ev.GUESS}{request.started_at}"
        is_rewrite = record.change != Change.APPENDED if record and record.change else None
        return ServedRequest(name, next(saves, request.file), cached, prompt, output, is_rewrite)

    def _compare(self) -> None:
        """Take in the files that changed. New texts are read later, so removals come first."""
        before, files, target, lineage = self._compared, self.index.files, self.target, self.policy.lineage
        self._compared, self._version = dict(files), self.index.version
        changed = [name for name, file in files.items() if before.get(name) is not file]
        for name in (*changed, *before.keys() - files.keys()):
            self.unusable.pop(name, None)
            self._unread.pop(name, None)
            file, node = files.get(name), lineage.nodes.get(name)
            if file and (header := file.header) and target.traits.counts(file) and not file.is_agents:
                if not target.can_load(header) or header.text_bytes > LONGEST_TEXT:
                    self.unusable[name] = file
                elif not node:
                    self._unread[name] = file
                else:
                    node.size, node.hits, node.created_at = file.size, header.hits, header.created_at
                    node.tokens, node.reason = header.tokens, header.reason
                    node.active_at = max(node.active_at, min(header.last_used, time.time()))
                    continue
            if node:
                lineage.remove(name)

    def _read(self, file: CacheFile) -> None:
        header = file.header
        assert header and self.index.directory
        active_at = min(header.last_used or header.created_at, time.time())
        with suppress(OSError, ValueError):  # A text that cannot be read is left alone.
            text = FileText(self.index.directory, file)
            facts = header.tokens, file.size, header.reason, header.hits, header.created_at, active_at
            self.policy.add(LineageNode(file.name, text, *facts))

    def _apply(self, event: Event) -> None:
        match event:
            case ev.StoreEvent(reason="evict" | "shutdown") if event.file:
                self.policy.left_memory(event.file, event.tokens or 0)
            case ev.StoreEvent() if event.file:
                self._stores.append(event)
            case ev.RequestEvent():
                self.policy.served(self._served(event, event))
                self._last_arrival = max(self._last_arrival, event.arrived_at or 0)
            case ev.ListeningEvent():
                self.policy.restarted(event.slots)
