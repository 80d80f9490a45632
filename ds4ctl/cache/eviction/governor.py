"""Deletes the least valuable checkpoints before the server would have to choose, and puts kept ones back."""

import os
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds4ctl.api import events as ev
from ds4ctl.api.events import Event
from ds4ctl.cache.eviction.deletion import delete_unchanged
from ds4ctl.cache.eviction.policy_input import REMEMBERED_EVENTS, PolicyInput, describe_files
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.kept import DEPARTURES, UNEXPLAINED, Kept, why_released
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.errors import Failed

_READING_SECONDS = 0.1
_RETRY_SECONDS = 30
# How long a busy machine may keep the governor waiting.
_BURST_SECONDS = 0.15


class Governor:
    def __init__(self, indexer: Indexer) -> None:
        self._indexer = indexer
        self.problem: str | None = None
        self._policy_input: PolicyInput | None = None
        self._stores: deque[Event] = deque(maxlen=64)
        self._judged: object = None
        self._judge_again_at = 0.0
        indexer.on_event.append(self._hear)

    def _hear(self, event: Event) -> None:
        if self._policy_input:
            self._policy_input.hear(event)
        if event.kind == "store":
            self._stores.append(event)
        elif event.kind in DEPARTURES:
            self._judged = None  # A failed load, for one, changes no file.

    def _current(self) -> PolicyInput:
        indexer, policy_input = self._indexer, self._policy_input
        scope = indexer.scope
        if policy_input and policy_input.mirror is indexer.mirror:
            if policy_input.scope == scope:
                return policy_input
            if (policy_input.scope.traits, policy_input.scope.ctx) == (scope.traits, scope.ctx):
                policy_input.scope, policy_input.policy.limits = scope, scope.limits
                return policy_input
        self._policy_input = PolicyInput(indexer.mirror, scope, indexer.recent(REMEMBERED_EVENTS))
        return self._policy_input

    def step(self, settled: bool) -> bool:
        """Call once the log is read. False if there are more texts to read before anything can be judged.

        Unless `settled`, the log may yet explain a file that came or went. Making room cannot wait for that.
        """
        indexer = self._indexer
        if not (indexer.scope.running and indexer.scope.governed and indexer.mirror.directory):
            self.problem = None
            return True
        policy_input = self._current()
        if not policy_input.catch_up(_READING_SECONDS):
            return False
        now, kept = time.time(), Kept(indexer.mirror.directory)
        requests = indexer.event_builder.requests.open
        for request in requests:
            output = request.output_tokens or 0
            policy_input.policy.served(
                request.cached_tokens, request.prompt_tokens, output, request.updated_at
            )
        # The usual headroom covers two stores.
        sizes = sorted(store.size or 0 for store in self._stores if abs(now - store.time) < _BURST_SECONDS)
        policy_input.policy.burst = sum(sizes[:-2])
        facts = (
            indexer.mirror.version,
            policy_input.scope,
            policy_input.policy.headroom(),
            kept.stamp(),
            settled,
        )
        if facts != self._judged or now >= self._judge_again_at:
            self._judged, self._judge_again_at = facts, now + _RETRY_SECONDS
            try:
                self._govern(policy_input, kept, now, settled)
                self.problem = None
            except (OSError, Failed) as error:
                self.problem = f"The governor cannot manage {indexer.mirror.directory}: {error}"
        return True

    def _govern(self, policy_input: PolicyInput, kept: Kept, now: float, settled: bool) -> None:
        indexer, policy = self._indexer, policy_input.policy
        spared, missing = self._review_kept(kept, settled)
        total = indexer.counted_bytes + sum(file.size for file, _ in missing)
        for file in policy_input.unusable:
            assert file.header
            # A time far ahead is a wrong clock's, and would spare the file at the cost of all the others.
            age = abs(now - file.header.created_at)
            is_fresh = not file.header.hits and age < policy.limits.guard_seconds
            if total > policy.limits.budget - policy.headroom()[1] and not (is_fresh or file.name in spared):
                total -= file.size if self._delete(file, "unusable") else 0
        for victim in policy.victims(total, now, spared):
            if not self._delete(indexer.mirror.files[victim.checkpoint.name], victim.reason):
                return  # The judgement is out of date, and the change that made it so brings another.
        for file, fate in missing:
            if kept.restore(file.name):
                indexer.changed_file(file, ev.RestoredEvent(time=time.time(), reason=fate))
        fresh_after = now - policy.limits.guard_seconds
        lapses = (
            policy.guarded_until(n) for n in policy.lineage.nodes.values() if n.created_at > fresh_after
        )
        self._judge_again_at = min([self._judge_again_at, *(lapse for lapse in lapses if lapse > now)])

    def _review_kept(self, kept: Kept, settled: bool) -> tuple[set[str], list[tuple[CacheFile, str]]]:
        """The names to spare, and those of their files that are to be put back, with why each went."""
        indexer = self._indexer
        room = (indexer.scope.budget or 0) // 2
        spared, missing = set(), []
        for name, file in kept.files().items():
            file_history, present = indexer.file_history(name), indexer.mirror.files.get(name)
            why = why_released(file, present, file_history)
            if why == UNEXPLAINED and (not settled or self._has_come(name)):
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
                missing.append((file, file_history[0]))
            elif present.inode != file.inode and present.valid and settled:
                kept.keep(name)  # The server has stored it anew.
        return spared, missing

    def _has_come(self, name: str) -> bool:
        """A file can be kept before the index has seen it."""
        directory = self._indexer.mirror.directory
        return bool(directory and os.path.lexists(directory / name))

    def _delete(self, file: CacheFile, reason: str, by: str = "governor") -> bool:
        indexer = self._indexer
        assert indexer.mirror.directory
        if not delete_unchanged(indexer.mirror.directory, file):
            indexer.mirror.refresh([file.name])
            return False
        hits = file.header.hits if file.header else None
        indexer.changed_file(file, ev.DeletionEvent(time=time.time(), reason=reason, by=by, hits=hits))
        return True

    def delete_for_operator(self, directory: Path, reasons: Mapping[str, str]) -> list[str] | None:
        mirror = self._indexer.mirror
        if not mirror.directory or mirror.directory.resolve() != directory.resolve():
            return None
        files = [mirror.files[name] for name in reasons if name in mirror.files]
        try:
            return [file.name for file in files if self._delete(file, reasons[file.name], by="operator")]
        except OSError as error:
            raise Failed(f"Cannot delete {error.filename}: {error.strerror}.") from error

    def listing(self, by_worth: bool = False) -> list[dict[str, Any]]:
        """Every file, with the order of deletion under the policy in force, or by worth whatever that is."""
        policy_input = self._current()
        policy_input.catch_up()
        return describe_files(policy_input, by_worth)
