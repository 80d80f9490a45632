"""Deletes the least valuable checkpoints before the server would have to choose, and puts kept ones back."""

import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ds4ctl.api import events as ev
from ds4ctl.api.cache import CacheListing
from ds4ctl.api.events import Event
from ds4ctl.cache.eviction.cache_listing import build_listing
from ds4ctl.cache.eviction.policy import Victim
from ds4ctl.cache.eviction.policy_input import REMEMBERED_EVENTS, PolicyInput
from ds4ctl.cache.eviction.pruning import delete_unchanged
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.kept import FILE_HISTORY_KINDS, UNEXPLAINED, Kept, ends_file, why_released
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.log.records import LiveMiss
from ds4ctl.errors import Failed

_READING_SECONDS = 0.1
_RETRY_SECONDS = 30
_FILE_HISTORY_EVENTS = 100
# How long a busy machine may keep the governor waiting.
_BURST_SECONDS = 0.15
# A request that was cancelled after its miss logs nothing more, so the wait for its lookup has to end.
_LONGEST_LOOKUP_SECONDS = 300
# The server's own sampling can split a text into a few more tokens than its tokenizer does.
_RETOKENIZED_SHARE = 1.1


class Governor:
    def __init__(self, indexer: Indexer) -> None:
        self._indexer = indexer
        self.problem: str | None = None
        self._policy_input: PolicyInput | None = None
        self._stores: deque[Event] = deque(maxlen=64)
        self._decided_on: object = None
        self._decide_again_at = 0.0
        indexer.on_event.append(self._on_event)

    def _on_event(self, event: Event) -> None:
        if self._policy_input:
            self._policy_input.on_event(event)
        if isinstance(event, ev.StoreEvent):
            self._stores.append(event)
        elif ends_file(event):
            self._decided_on = None  # A failed load changes no file, so the index would not show it.

    def _current_input(self) -> PolicyInput:
        indexer, policy_input = self._indexer, self._policy_input
        if policy_input and policy_input.index is indexer.index and policy_input.retarget(indexer.target):
            return policy_input
        self._policy_input = PolicyInput(indexer.index, indexer.target, indexer.recent(REMEMBERED_EVENTS))
        return self._policy_input

    def step(self, settled: bool) -> bool:
        """Call once the log is read. False if there are more texts to read before anything can be decided.

        Unless `settled`, the log may yet explain a file that came or went. Making room cannot wait for that.
        """
        indexer = self._indexer
        if not (indexer.target.running and indexer.target.governed and indexer.index.directory):
            self.problem = None
            return True
        policy_input = self._current_input()
        if not policy_input.catch_up(_READING_SECONDS):
            return False
        now, kept = time.time(), Kept(indexer.index.directory)
        builder = indexer.event_builder
        policy_input.set_open(
            builder.running(now), (each.entry for each in builder.join.state.pending.values())
        )
        # The usual headroom covers two stores.
        sizes = sorted(store.size or 0 for store in self._stores if abs(now - store.time) < _BURST_SECONDS)
        policy_input.policy.set_burst(sum(sizes[:-2]))
        facts = (
            policy_input.waiting,
            self._lookups(),
            indexer.index.version,
            policy_input.target,
            policy_input.policy.headroom(),
            kept.stamp(),
            settled,
        )
        if facts != self._decided_on or now >= self._decide_again_at:
            self._decided_on, self._decide_again_at = facts, now + _RETRY_SECONDS
            try:
                self._govern(policy_input, kept, now, settled)
                self.problem = None
            except (OSError, Failed) as error:
                self.problem = f"The governor cannot manage {indexer.index.directory}: {error}"
        return True

    def _govern(self, policy_input: PolicyInput, kept: Kept, now: float, settled: bool) -> None:
        indexer, policy = self._indexer, policy_input.policy
        spared, missing = self._review_kept(kept, settled)
        total = indexer.counted_bytes + sum(file.size for file, _ in missing)
        for file in policy_input.unusable.values():
            assert file.header
            # A time far ahead comes from a wrong clock, and must not keep the file fresh until then.
            age = abs(now - file.header.created_at)
            is_fresh = not file.header.hits and age < policy.limits.guard_seconds
            if total <= policy.limits.budget - policy.headroom()[1] or is_fresh or file.name in spared:
                continue
            if self._delete(file, "unusable"):
                total -= file.size
        if not self._delete_victims(policy.victims(total, now, spared)):
            return
        for file, removed_by in missing:
            if kept.restore(file.name):
                indexer.add_own_change(file, ev.RestoredEvent(time=time.time(), reason=removed_by))
        fresh_after = now - policy.limits.guard_seconds
        lapses = (
            policy.guarded_until(n) for n in policy.lineage.nodes.values() if n.created_at > fresh_after
        )
        self._decide_again_at = min([self._decide_again_at, *(lapse for lapse in lapses if lapse > now)])

    def _delete_victims(self, victims: Sequence[Victim]) -> bool:
        """False if some remain. What held them up, a lookup or a changed file, leads to a new decision."""
        chosen = [(self._indexer.index.files[victim.checkpoint.name], victim.reason) for victim in victims]
        are_all_gone = True
        for file, reason in chosen:
            # Ranking and deleting take time, in which a request may have arrived.
            if not self._read_misses_for(file):
                self._decided_on = None
                return False
            if any(_may_load(miss, file) for miss in self._lookups()):
                are_all_gone = False
            elif not self._delete(file, reason):
                return False
        return are_all_gone

    def _read_misses_for(self, file: CacheFile) -> bool:
        """Reads the log if it has a new miss that may load the file. False if some of it is still unread.

        Reading it before every deletion would be slower than a burst of stores.
        """
        unread = self._indexer.peek_log()
        if unread is None or any(isinstance(each, LiveMiss) and _may_load(each, file) for each in unread):
            return self._indexer.read_log()
        return True

    def _lookups(self) -> list[LiveMiss]:
        """The misses whose requests have not started. The server saves a slot first, and then looks."""
        since = time.time() - _LONGEST_LOOKUP_SECONDS
        return [miss for miss in self._indexer.event_builder.requests.misses if miss.time > since]

    def _review_kept(self, kept: Kept, settled: bool) -> tuple[set[str], list[tuple[CacheFile, str]]]:
        """The names to spare, and the kept files to put back, each with the kind of event that took it."""
        indexer = self._indexer
        room = (indexer.target.budget or 0) // 2
        spared, missing = set(), []
        for name, file in kept.files().items():
            history = indexer.store.recent(_FILE_HISTORY_EVENTS, FILE_HISTORY_KINDS, name)[::-1]
            present = indexer.index.files.get(name)
            why = why_released(file, present, history)
            if why == UNEXPLAINED and (not settled or self._exists(name)):
                spared.add(name)
                continue
            if not why and file.size > room:
                why = "kept files may take only half of the budget"
            if why:
                kept.release(name)
                indexer.add([ev.ReleasedEvent(time=time.time(), file=name, size=file.size, reason=why)])
                continue
            room -= file.size
            spared.add(name)
            if not present:
                missing.append((file, history[0].kind))
            elif present.inode != file.inode and present.valid and settled:
                kept.keep(name)  # The server has stored the file again.
        return spared, missing

    def _exists(self, name: str) -> bool:
        """A file can be kept before the index has seen it."""
        directory = self._indexer.index.directory
        return bool(directory and os.path.lexists(directory / name))

    def _delete(self, file: CacheFile, reason: str, by: str = "governor") -> bool:
        indexer = self._indexer
        assert indexer.index.directory
        if not delete_unchanged(indexer.index.directory, file):
            indexer.index.refresh([file.name])
            return False
        hits = file.header.hits if file.header else None
        indexer.add_own_change(file, ev.DeletionEvent(time=time.time(), reason=reason, by=by, hits=hits))
        return True

    def delete_for_operator(self, directory: Path, reasons: Mapping[str, str]) -> list[str] | None:
        """The names that were deleted. None if the directory is not the one that is indexed."""
        index = self._indexer.index
        if not index.directory or index.directory.resolve() != directory.resolve():
            return None
        files = [index.files[name] for name in reasons if name in index.files]
        try:
            return [file.name for file in files if self._delete(file, reasons[file.name], by="operator")]
        except OSError as error:
            raise Failed(f"Cannot delete {error.filename}: {error.strerror}.") from error

    def cache_listing(self, by_worth: bool = False) -> CacheListing:
        policy_input = self._current_input()
        policy_input.catch_up()
        # A server that ds4ctl does not run has a budget too, which only its log gives.
        return replace(
            build_listing(policy_input, by_worth), budget_bytes=self._indexer.event_builder.usage.budget
        )


def _may_load(miss: LiveMiss, file: CacheFile) -> bool:
    """The log gives only the prompt's length, which rules out the checkpoints that are clearly longer."""
    if miss.prompt is None or not file.header or file.header.has_hidden_tokens:
        return True
    return file.header.tokens <= miss.prompt * _RETOKENIZED_SHARE
