"""builds.json: which build is current, which came before, and how each has fared.

It is read afresh for each use, since commands change it when no daemon runs.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from ds4ctl.api.bench import BuildBench
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.files import exclusive_lock, read_json, write_atomically

T = TypeVar("T")

KEPT_BUILDS = 4
_FORMAT = 1
_REMEMBERED = 100

log = logging.getLogger(__name__)


@dataclass
class BuildHistory:
    current: str | None = None
    """The build that last proved itself, and that a failed update goes back to."""
    previous: str | None = None
    verdicts: dict[str, str] = field(default_factory=dict)
    """By build: `verified`, `served` (it had no earlier build to be checked against), or `bad`."""
    bad: dict[str, str] = field(default_factory=dict)
    """By `Build.source_key`: why `update` will not go there."""
    replaced: dict[str, str] = field(default_factory=dict)
    """By build: the build that it took over from."""
    cache_owners: dict[str, str] = field(default_factory=dict)
    """By cache directory that the user named: the weights and payload format that its files are for."""
    confirmed: list[str] = field(default_factory=list)
    """The owners that the operator has allowed to take such a directory over."""
    cache_mounts: dict[str, str] = field(default_factory=dict)
    """By cache directory: the mount point of its disk, if that is not the home's disk."""
    pinned_by: dict[str, str] = field(default_factory=dict)
    """By commit: the branch, tag or pull request that it was last pinned by."""
    moved: dict[str, str] = field(default_factory=dict)
    """By entry of `source.patches`: the other head that its pull request had at the last look."""
    models: dict[str, str] = field(default_factory=dict)
    """By the weights that a cache directory is named after: the name of their file."""
    missed: dict[str, list[str]] = field(default_factory=dict)
    """By weights: the questions of the answer check that the model gets wrong even with a good build."""
    payload_versions: dict[str, int] = field(default_factory=dict)
    """By build and weights: the newest payload version that the build has been seen to write."""
    benches: dict[str, BuildBench] = field(default_factory=dict)
    """By build: what `bench` last measured."""
    slow: dict[str, str] = field(default_factory=dict)
    """By `Build.source_key`: how much slower `bench` found it. This outlasts the build."""

    @classmethod
    def read(cls, path: Path) -> "BuildHistory":
        try:
            return msgspec.convert(read_json(path), cls)
        except (OSError, ValueError):
            return cls()

    def promote(self, build: Build, verdict: str) -> None:
        if self.current != build.id:
            if self.current:
                self.replaced.setdefault(build.id, self.current)
            self.current, self.previous = build.id, self.current or self.previous
        if self.verdicts.get(build.id) != "verified":
            self.verdicts[build.id] = verdict
        self.bad.pop(build.source_key, None)
        self.confirmed = []

    def mark_bad(self, build: Build, fallback: Build, reason: str) -> None:
        self.verdicts[build.id] = "bad"
        # The same commit with other variables has just shown that the commit is not to blame.
        if build.commit and not build.edits and build.source_key != fallback.source_key:
            self.bad = _with_latest(self.bad, build.source_key, reason)

    def note_model(self, weights: str, file_name: str) -> None:
        self.models = _with_latest(self.models, weights, file_name)

    def note_missed(self, weights: str, questions: list[str]) -> None:
        self.missed = _with_latest(self.missed, weights, questions)

    def note_payload_version(self, key: str, version: int) -> None:
        newest = max(version, self.payload_versions.get(key, 0))
        self.payload_versions = _with_latest(self.payload_versions, key, newest)

    def note_bench(self, build: Build, bench: BuildBench) -> None:
        """A run that compared no builds keeps the outcome of the last one that did."""
        if (last := self.benches.get(build.id)) and not bench.outcome:
            bench = msgspec.structs.replace(bench, outcome=last.outcome, is_slower=last.is_slower)
        self.benches = _with_latest(self.benches, build.id, bench)
        self.slow.pop(build.source_key, None)
        if bench.is_slower and bench.outcome and not build.edits:
            self.slow = _with_latest(self.slow, build.source_key, bench.outcome)

    def note_name(self, commit: str, name: str | None) -> None:
        self.pinned_by.pop(commit, None)
        if name:
            self.pinned_by = _with_latest(self.pinned_by, commit, name)

    def clear_verdict(self, build: Build) -> None:
        self.verdicts.pop(build.id, None)
        self.bad.pop(build.source_key, None)


def _with_latest(entries: dict[str, T], key: str, value: T) -> dict[str, T]:
    others = [entry for entry in entries.items() if entry[0] != key]
    return dict([*others, (key, value)][-_REMEMBERED:])


@contextmanager
def edit_history(path: Path) -> Iterator[BuildHistory]:
    """Holds a lock against other threads and processes, so keep the block short.

    A full disk must not stop a switch, so an edit that cannot be saved is only logged. The cost of a lost
    entry is one more verification.
    """
    with ExitStack() as lock:
        try:
            lock.enter_context(exclusive_lock(path.with_name(f".{path.name}.lock")))
        except OSError as error:
            log.warning("cannot lock %s, so it stays as it is: %s", path, error.strerror)
            is_locked = False
        else:
            is_locked = True
        history = BuildHistory.read(path)
        before = asdict(history)
        yield history
        if is_locked and asdict(history) != before:
            try:
                write_atomically(
                    path, json.dumps({"format": _FORMAT, **msgspec.to_builtins(history)}, indent=1).encode()
                )
            except OSError as error:
                log.warning("cannot write %s: %s", path, error.strerror)


def remove_old_builds(store: BuildStore, history_file: Path, in_use: set[str]) -> None:
    """Remove the oldest builds, bad ones first. The caller holds the build lock."""
    history, builds = BuildHistory.read(history_file), store.all()
    needed = in_use | {history.current, history.previous}
    spare = [build for build in builds if build.id not in needed]
    spare.sort(key=lambda build: history.verdicts.get(build.id) == "bad")
    room = max(KEPT_BUILDS - (len(builds) - len(spare)), 0)
    for build in spare[room:]:
        store.remove(build.id)
        with edit_history(history_file) as history:
            history.verdicts.pop(build.id, None)
            history.replaced.pop(build.id, None)
