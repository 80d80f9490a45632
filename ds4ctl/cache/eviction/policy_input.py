"""Feeds the policy from a real directory and its log, and says what it makes of each file."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from ds4ctl.api.events import Event
from ds4ctl.cache.eviction.lineage import Lineage, LineageNode
from ds4ctl.cache.eviction.policy import Policy
from ds4ctl.cache.eviction.text_digests import FileText
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.kept import Kept
from ds4ctl.cache.listing import describe_file
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.eviction import eviction_order
from ds4ctl.ds4.kv import LONGEST_TEXT, CacheFile

REMEMBERED_EVENTS = 2000
# Each text that is not the longest so far is held against its siblings. For many, starting over is quicker.
_MOST_INSERTIONS = 50


class _Entry(NamedTuple):
    name: str
    tokens: int
    size: int
    hits: int
    reason: str
    last_used: float


class PolicyInput:
    def __init__(self, mirror: DirectoryIndex, scope: CacheTarget, past: Iterable[Event] = ()) -> None:
        """`past` tells which conversation is in memory, and when the others were last served."""
        self.mirror, self.scope = mirror, scope
        self.policy = Policy(scope.limits)
        self.unusable: list[CacheFile] = []
        """Counted by the server, which can never load them."""
        self._events = deque(past, maxlen=REMEMBERED_EVENTS)
        self._unread: list[CacheFile] = []
        self._unreadable: set[CacheFile] = set()
        self._heirs: dict[str, str] = {}
        self._version = -1
        self._compared = scope

    def hear(self, event: Event) -> None:
        self._events.append(event)

    def catch_up(self, seconds: float | None = None) -> bool:
        """Read new texts for about this long. True once the policy is level with the mirror and the log."""
        if self._version != self.mirror.version:
            # Removals come first: a text that can no longer be read would misplace the new ones.
            for name in self._compare():
                parent = self.policy.lineage.nodes[name].parent
                self._heirs[name] = parent.name if parent else ""
                self.policy.remove(name)
        deadline = None if seconds is None else time.monotonic() + seconds
        while self._unread and (deadline is None or time.monotonic() < deadline):
            self._read(self._unread.pop())
        if self._unread:
            return False
        while self._events:
            self._apply(self._events.popleft())
        self._heirs.clear()
        return True

    def _surviving(self, name: str) -> str:
        """A file that a hit consumed still shows where its conversation stands."""
        while name not in self.policy.lineage.nodes and name in self._heirs:
            name = self._heirs[name]
        return name

    def _compare(self) -> list[str]:
        """Queue the new files, and return the names of those that are gone."""
        nodes, scope, files = self.policy.lineage.nodes, self.scope, self.mirror.files
        changes = (
            None if self._unread or scope != self._compared else self.mirror.changes_since(self._version)
        )
        self._version, self._compared = self.mirror.version, scope
        if changes is None:
            names = dict.fromkeys([*files, *nodes, *(file.name for file in self.unusable)])
        else:
            names = dict.fromkeys(file.name for change in changes for file in change if file)
        self.unusable = [file for file in self.unusable if file.name not in names]
        self._unread, present, now = [], set(), time.time()
        self._unreadable = {file for file in self._unreadable if files.get(file.name) == file}
        for file in filter(None, map(files.get, names)):
            header = file.header
            if not header or not scope.traits.counts(file) or file.is_agents or file in self._unreadable:
                continue
            if not scope.can_load(header) or header.text_bytes > LONGEST_TEXT:
                self.unusable.append(file)
            elif node := nodes.get(file.name):
                present.add(file.name)
                if header.hits or header.created_at != node.created_at:
                    node.active_at = max(node.active_at, min(header.last_used, now))
                node.size, node.hits, node.created_at = file.size, header.hits, header.created_at
                node.tokens, node.reason = header.tokens, header.reason
            else:
                self._unread.append(file)
        if len(self._unread) > _MOST_INSERTIONS:
            longest = max((node.text.length for node in nodes.values()), default=0)
            if sum(_text_bytes(file) < longest for file in self._unread) > _MOST_INSERTIONS:
                self._unread += (files[name] for name in nodes if name in present or name not in names)
                self.policy.lineage, nodes = Lineage(), {}
        self._unread.sort(key=_text_bytes, reverse=True)
        return [name for name in names if name in nodes and name not in present]

    def _read(self, file: CacheFile) -> None:
        header = file.header
        assert header and self.mirror.directory
        try:
            text = FileText(self.mirror.directory, file)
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
            )
        )

    def _apply(self, event: Event) -> None:
        policy, detail = self.policy, event.detail
        match event.kind:
            case "miss":
                policy.missed(detail["live_tokens"] or 0, detail["prompt_tokens"] or 0, event.time)
            case "hit" if event.file:
                policy.reached(self._surviving(event.file), event.tokens or 0, event.time)
            case "store" if event.file:
                policy.stored(event.file, event.tokens or 0, detail["reason"], event.time)
            case "request":
                policy.served(
                    detail["cached_tokens"], detail["prompt_tokens"], detail["output_tokens"] or 0, event.time
                )
            case "listening":
                policy.restarted()
                policy.slot_count = detail["slots"]


def _text_bytes(file: CacheFile) -> int:
    return file.header.text_bytes if file.header else 0


def describe_files(policy_input: PolicyInput, by_worth: bool) -> list[dict[str, Any]]:
    """Every file, with its place in the lineage and in the queue for deletion.

    That queue is the one in force, or with `by_worth` the governor's whether or not it governs.
    """
    mirror, scope, policy, now = policy_input.mirror, policy_input.scope, policy_input.policy, time.time()
    kept = Kept(mirror.directory).files() if mirror.directory else {}
    ranking, nodes = policy.ranking(now), policy.lineage.nodes
    guards = {name: until for name, node in nodes.items() if (until := policy.guarded_until(node)) > now}
    roles = {file.name: "unusable" for file in policy_input.unusable}
    if by_worth or scope.governed:
        order = [name for name in roles if name not in kept]
        order += (
            node.name for node in ranking.cheapest(lambda n: n.name not in kept and n.name not in guards)
        )
        order += (node.name for node in ranking.cheapest(lambda node: node.name not in kept))
    else:
        order = _servers_order(mirror.files.values(), scope, now)
    ranks = {name: rank for rank, name in enumerate(order, 1)}
    roles |= {name: ranking.role(node) for name, node in nodes.items()}
    parents = {name: node.parent.name for name, node in nodes.items() if node.parent}
    return [
        {
            **describe_file(file, scope.traits),
            "role": "agent" if file.is_agents else roles.get(name),
            "parent": parents.get(name),
            "kept": name in kept,
            "guarded_until": guards.get(name) if scope.governed else None,
            "victim_rank": ranks.get(name),
        }
        for name, file in mirror.files.items()
    ]


def _servers_order(files: Iterable[CacheFile], scope: CacheTarget, now: float) -> list[str]:
    """As the server would evict them. For a server of unknown source, today's rule is assumed."""
    entries = [
        _Entry(
            file.name,
            header.tokens,
            file.size,
            header.hits,
            header.reason,
            header.last_used or header.created_at,
        )
        for file in files
        if (header := file.header) and scope.traits.counts(file)
    ]
    return [entry.name for entry in eviction_order(scope.traits.eviction or "upstream", entries, now)]
