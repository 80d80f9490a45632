"""Feeds the policy from a real directory and its log."""

import time
from collections import deque
from collections.abc import Iterable

from ds4ctl.api import events as ev
from ds4ctl.api.events import Event
from ds4ctl.cache.eviction.lineage import LineageNode
from ds4ctl.cache.eviction.policy import Policy
from ds4ctl.cache.eviction.text_digests import FileText
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.kv import LONGEST_TEXT, CacheFile, Header

REMEMBERED_EVENTS = 2000


class PolicyInput:
    def __init__(self, index: DirectoryIndex, target: CacheTarget, past: Iterable[Event] = ()) -> None:
        """`past` tells which conversation is in memory, and when the others were last served."""
        self.index, self.target = index, target
        self.policy = Policy(target.limits)
        self.unusable: list[CacheFile] = []
        """Counted by the server, which can never load them."""
        self._events = deque(past, maxlen=REMEMBERED_EVENTS)
        self._unread: list[CacheFile] = []
        self._unreadable: set[CacheFile] = set()
        self._parents_of_removed: dict[str, str] = {}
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

    def catch_up(self, seconds: float | None = None) -> bool:
        """Read new texts for about this long. True once the policy has all of the index and the log."""
        if self._version != self.index.version:
            # Removals come first: a text that can no longer be read would misplace the new ones.
            for name in self._compare():
                parent = self.policy.lineage.nodes[name].parent
                self._parents_of_removed[name] = parent.name if parent else ""
                self.policy.remove(name)
        deadline = None if seconds is None else time.monotonic() + seconds
        while self._unread and (deadline is None or time.monotonic() < deadline):
            self._read(self._unread.pop())
        if self._unread:
            return False
        while self._events:
            self._apply(self._events.popleft())
        self._parents_of_removed.clear()
        return True

    def _nearest_present(self, name: str) -> str:
        """The file, or its nearest ancestor if the file is gone, as after a hit that consumed it."""
        while name not in self.policy.lineage.nodes and name in self._parents_of_removed:
            name = self._parents_of_removed[name]
        return name

    def _compare(self) -> list[str]:
        """Queue the new files, and return the names of those that are gone."""
        nodes, target, files = self.policy.lineage.nodes, self.target, self.index.files
        self._version = self.index.version
        self.unusable, self._unread, present, now = [], [], set(), time.time()
        self._unreadable = {file for file in self._unreadable if files.get(file.name) == file}
        for file in files.values():
            header = file.header
            if not header or not target.traits.counts(file) or file.is_agents or file in self._unreadable:
                continue
            if not target.can_load(header) or header.text_bytes > LONGEST_TEXT:
                self.unusable.append(file)
            elif node := nodes.get(file.name):
                present.add(file.name)
                if header.hits or header.created_at != node.created_at:
                    node.active_at = max(node.active_at, min(header.last_used, now))
                node.size, node.hits, node.created_at = file.size, header.hits, header.created_at
                node.tokens, node.reason = header.tokens, header.reason
                node.hit_at = _hit_at(header)
            else:
                self._unread.append(file)
        self._unread.sort(key=_text_bytes, reverse=True)
        return [name for name in nodes if name not in present]

    def _read(self, file: CacheFile) -> None:
        header = file.header
        assert header and self.index.directory
        try:
            text = FileText(self.index.directory, file)
        except (OSError, ValueError):
            self._unreadable.add(file)
            return
        active_at = min(header.last_used or header.created_at, time.time())
        self.policy.add(
            LineageNode(
                file.name,
                text,
                header.tokens,
                file.size,
                header.reason,
                header.hits,
                header.created_at,
                active_at,
                _hit_at(header),
            )
        )

    def _apply(self, event: Event) -> None:
        policy = self.policy
        match event:
            case ev.MissEvent():
                policy.missed(event.live_tokens or 0, event.prompt_tokens or 0, event.time)
            case ev.HitEvent() if event.file:
                policy.reached(self._nearest_present(event.file), event.tokens or 0, event.time)
            case ev.StoreEvent() if event.file:
                policy.stored(event.file, event.tokens or 0, event.reason or "", event.time)
            case ev.RequestEvent():
                policy.served(event.cached_tokens, event.prompt_tokens, event.output_tokens or 0, event.time)
            case ev.ListeningEvent():
                policy.restarted(event.slots)


def _hit_at(header: Header) -> float:
    return min(header.last_used, time.time()) if header.hits else 0


def _text_bytes(file: CacheFile) -> int:
    return file.header.text_bytes if file.header else 0
