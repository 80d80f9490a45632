"""builds.json: which build is current, which came before, and how each has fared.

It is read afresh for each use, since commands change it when no daemon runs.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from ds4ctl.build.store import Build, BuildStore
from ds4ctl.files import write_atomically
from ds4ctl.shapes import fits, read_json

KEPT_BUILDS = 4
_FORMAT = 1
_REMEMBERED_BAD = 100

log = logging.getLogger(__name__)


@dataclass
class BuildHistory:
    current: str | None = None
    """The build that last proved itself, and that a failed update goes back to."""
    previous: str | None = None
    verdicts: dict[str, str] = field(default_factory=dict)
    """By build: `verified`, `served` (it had no earlier build to be checked against), or `bad`."""
    bad: dict[str, str] = field(default_factory=dict)
    """By commit: why `update` will not go there."""
    replaced: dict[str, str] = field(default_factory=dict)
    """By build: the build that it took over from."""
    cache_owners: dict[str, str] = field(default_factory=dict)
    """By cache directory that the user named: the weights and payload format that its files are for."""
    confirmed: list[str] = field(default_factory=list)
    """The owners that the operator has allowed to take such a directory over."""

    @classmethod
    def read(cls, path: Path) -> "BuildHistory":
        try:
            saved = read_json(path)
            book = cls(**{entry.name: saved[entry.name] for entry in fields(cls) if entry.name in saved})
            if fits(book, cls):
                return book
        except (OSError, ValueError, TypeError):
            pass
        return cls()

    def promote(self, build: Build, verdict: str) -> None:
        if self.current != build.id:
            if self.current:
                self.replaced.setdefault(build.id, self.current)
            self.current, self.previous = build.id, self.current or self.previous
        if self.verdicts.get(build.id) != "verified":
            self.verdicts[build.id] = verdict
        self.bad.pop(build.commit or "", None)
        self.confirmed = []

    def mark_bad(self, build: Build, fallback: Build, reason: str) -> None:
        self.verdicts[build.id] = "bad"
        # The same commit with other variables has just shown that the commit is not to blame.
        if build.commit and build.commit != fallback.commit:
            self.bad = dict([*self.bad.items(), (build.commit, reason)][-_REMEMBERED_BAD:])

    def clear_verdict(self, build: Build) -> None:
        self.verdicts.pop(build.id, None)
        self.bad.pop(build.commit or "", None)


@contextmanager
def editing(path: Path) -> Iterator[BuildHistory]:
    """A full disk must not stop a switch. The cost of a lost entry is one more verification."""
    book = BuildHistory.read(path)
    before = asdict(book)
    yield book
    if asdict(book) != before:
        try:
            write_atomically(path, json.dumps({"format": _FORMAT, **asdict(book)}, indent=1).encode())
        except OSError as error:
            log.warning("cannot write %s: %s", path, error.strerror)


def remove_old_builds(store: BuildStore, book: BuildHistory, in_use: set[str]) -> None:
    """Remove the oldest builds, bad ones first. The caller holds the build lock."""
    needed = in_use | {book.current, book.previous}
    builds = store.all()
    spare = sorted((b for b in builds if b.id not in needed), key=lambda b: book.verdicts.get(b.id) == "bad")
    for build in spare[max(KEPT_BUILDS - (len(builds) - len(spare)), 0) :]:
        store.remove(build.id)
        book.verdicts.pop(build.id, None)
        book.replaced.pop(build.id, None)
