"""Deleting a cache file safely, and which files of a listing `cache prune` deletes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ds4ctl.api.cache import CacheEntry
from ds4ctl.ds4 import kv
from ds4ctl.host.system import attempt


def is_debris(name: str, problem: str | None) -> bool:
    """Whether a file that the server ignores is one that a server wrote and has abandoned."""
    if temporary := kv.TEMPORARY_NAME.fullmatch(name):
        return problem == "temporary" and attempt(lambda: psutil.pid_exists(int(temporary[1]))) is False
    return bool(kv.CHECKPOINT_NAME.fullmatch(name)) and problem in ("truncated", "bad-header", "other-format")


def delete_unchanged(directory: Path, file: kv.CacheFile) -> bool:
    """False if the file is gone, or has changed since it was chosen. A hit, for example, changes it."""
    try:
        if kv.inspect(str(directory), file.name, os.lstat(directory / file.name)) != file:
            return False
        if file.problem in ("link", "directory", "special"):
            return False
        os.unlink(directory / file.name)
    except FileNotFoundError:
        return False
    return True


@dataclass(frozen=True)
class Criteria:
    """A file is deleted if it meets any of these."""

    names: frozenset[str] = frozenset()
    ignored: bool = False
    dead: bool = False
    unused_since: float | None = None
    down_to: int | None = None


def files_to_prune(files: list[CacheEntry], criteria: Criteria) -> list[tuple[CacheEntry, str]]:
    """Each file with the reason why it goes. Kept files stay, and so do ds4-agent's unless they are named."""
    candidates = [file for file in files if not file.kept]
    chosen = {file.name: (file, why) for file in candidates if (why := _reason(file, criteria))}
    if criteria.down_to is not None:
        total = sum(file.size for file in files if file.counted and file.name not in chosen)
        for file in _by_victim_rank(candidates):
            if total > criteria.down_to and file.name not in chosen:
                chosen[file.name] = (file, "size")
                total -= file.size
    return list(chosen.values())


def can_prune_by_name(file: CacheEntry) -> bool:
    """Whether a ds4 program wrote the file and is done with it."""
    return file.valid or is_debris(file.name, file.problem) or file.problem == "unknown-version"


def _by_victim_rank(files: Iterable[CacheEntry]) -> list[CacheEntry]:
    ranked = {file.victim_rank: file for file in files if file.victim_rank}
    return [ranked[rank] for rank in sorted(ranked)]


def _reason(file: CacheEntry, criteria: Criteria) -> str | None:
    if file.name in criteria.names:
        return "named"
    if file.role == "agent":
        return None
    if criteria.ignored and is_debris(file.name, file.problem):
        return "ignored"
    if criteria.dead and file.role == "dead-branch":
        return "dead-branch"
    if criteria.unused_since is not None and file.valid and file.role != "live":
        return "age" if (file.last_used or file.created_at or 0) < criteria.unused_since else None
    return None
