"""Deletes the least valuable checkpoints before the server would have to choose, and puts kept ones back."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds4ctl.cache.appraisal import REMEMBERED_EVENTS, Appraisal, describe_files
from ds4ctl.cache.deletion import delete_unchanged
from ds4ctl.cache.events import Event
from ds4ctl.cache.kept import Kept
from ds4ctl.cache.recorder import Recorder
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.errors import Failed

_READING_SECONDS = 0.1
_RETRY_SECONDS = 30
_RESTORED_AFTER = ("eviction", "consumed")
_RELEASED_AFTER = {
    "discarded": "the server discarded it",
    "replaced": "the server replaced it as incompatible",
    "load-failed": "the server could not load it",
}


class Governor:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.problem: str | None = None
        self._appraisal: Appraisal | None = None
        self._fates: dict[str, str] = {}
        self._judged: object = None
        self._judge_again_at = 0.0
        recorder.on_event.append(self._hear)

    def _hear(self, event: Event) -> None:
        if self._appraisal:
            self._appraisal.hear(event)
            self._note_fate(event)

    def _note_fate(self, event: Event) -> None:
        """Why a file went decides whether it is put back, if it turns out to be kept."""
        if event.file and (event.kind in _RESTORED_AFTER or event.kind in _RELEASED_AFTER):
            self._fates[event.file] = event.kind
            if len(self._fates) > REMEMBERED_EVENTS:
                del self._fates[next(iter(self._fates))]
        elif event.file and event.kind in ("store", "hit", "restored", "released"):
            self._fates.pop(event.file, None)

    def _current(self) -> Appraisal:
        recorder, appraisal = self._recorder, self._appraisal
        scope = recorder.scope
        if appraisal and appraisal.mirror is recorder.mirror:
            if appraisal.scope == scope:
                return appraisal
            if (appraisal.scope.traits, appraisal.scope.ctx) == (scope.traits, scope.ctx):
                appraisal.scope, appraisal.policy.limits = scope, scope.limits
                return appraisal
        past = recorder.recent(REMEMBERED_EVENTS)
        for event in past:
            self._note_fate(event)
        self._appraisal = Appraisal(recorder.mirror, scope, past)
        return self._appraisal

    def step(self) -> bool:
        """Call when log and files agree. False if there is more to read before anything can be judged."""
        recorder = self._recorder
        if not (recorder.scope.running and recorder.scope.governed and recorder.mirror.directory):
            self.problem = None
            return True
        appraisal = self._current()
        if not appraisal.catch_up(_READING_SECONDS):
            return False
        now, kept = time.time(), Kept(recorder.mirror.directory)
        requests = recorder.chronicle.requests.open
        for request in requests:
            output = request.output_tokens or 0
            appraisal.policy.served(request.cached_tokens, request.prompt_tokens, output, request.updated_at)
        facts = (recorder.mirror.version, appraisal.scope, appraisal.policy.headroom(), kept.stamp())
        if facts != self._judged or (self._fates and not self.problem) or now >= self._judge_again_at:
            self._judged, self._judge_again_at = facts, now + _RETRY_SECONDS
            try:
                self._govern(appraisal, kept, now)
                self.problem = None
            except (OSError, Failed) as error:
                self.problem = f"The governor cannot manage {recorder.mirror.directory}: {error}"
        return True

    def _govern(self, appraisal: Appraisal, kept: Kept, now: float) -> None:
        recorder, policy = self._recorder, appraisal.policy
        spared, missing = self._review_kept(kept)
        total = recorder.counted_bytes + sum(file.size for file in missing)
        for file in appraisal.unusable:
            if total > policy.limits.budget - policy.headroom()[1] and file.name not in spared:
                total -= file.size if self._delete(file, "unusable") else 0
        for victim in policy.victims(total, now, spared):
            if not self._delete(recorder.mirror.files[victim.checkpoint.name], victim.reason):
                return  # The judgement is out of date, and the change that made it so brings another.
        for file in missing:
            kept.restore(file.name)
            recorder.changed_file("restored", file, reason=self._fates[file.name])
        self._fates.clear()
        lapses = (policy.guarded_until(node) for node in policy.lineage.nodes.values())
        self._judge_again_at = min([self._judge_again_at, *(lapse for lapse in lapses if lapse > now)])

    def _review_kept(self, kept: Kept) -> tuple[set[str], list[CacheFile]]:
        """The names to spare, and those of their files that are to be put back."""
        recorder = self._recorder
        room = (recorder.scope.budget or 0) // 2
        spared, missing = set(), []
        for name, file in kept.files().items():
            fate, present = self._fates.get(name), recorder.mirror.files.get(name)
            why = _RELEASED_AFTER.get(fate or "")
            if not (why or present or fate):
                why = "it was deleted from outside"
            elif not why and file.size > room:
                why = "kept files may take only half of the budget"
            if why:
                kept.release(name)
                recorder.add([Event(time.time(), "released", name, size=file.size, detail={"reason": why})])
                continue
            room -= file.size
            spared.add(name)
            if not present:
                missing.append(file)
            elif present.inode != file.inode and present.valid:
                kept.keep(name)  # The server has stored it anew.
        return spared, missing

    def _delete(self, file: CacheFile, reason: str, by: str = "governor") -> bool:
        recorder = self._recorder
        assert recorder.mirror.directory
        if not delete_unchanged(recorder.mirror.directory, file):
            recorder.mirror.refresh([file.name])
            return False
        recorder.changed_file("deletion", file, reason=reason, by=by, hits=file.header and file.header.hits)
        return True

    def delete_for_operator(self, directory: Path, reasons: Mapping[str, str]) -> list[str] | None:
        mirror = self._recorder.mirror
        if not mirror.directory or mirror.directory.resolve() != directory.resolve():
            return None
        files = [mirror.files[name] for name in reasons if name in mirror.files]
        return [file.name for file in files if self._delete(file, reasons[file.name], by="operator")]

    def listing(self, by_worth: bool = False) -> list[dict[str, Any]]:
        """Every file, with the order of deletion under the policy in force, or by worth whatever that is."""
        appraisal = self._current()
        appraisal.catch_up()
        return describe_files(appraisal, by_worth)
