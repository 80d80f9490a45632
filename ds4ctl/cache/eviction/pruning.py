"""Which files `cache prune` takes. Works on the listing that `cache ls --json` prints."""

from dataclasses import dataclass
from typing import Any

from ds4ctl.cache.eviction.deletion import is_debris

File = dict[str, Any]


@dataclass(frozen=True)
class Criteria:
    """A file goes if it meets any of these."""

    names: frozenset[str] = frozenset()
    ignored: bool = False
    dead: bool = False
    unused_since: float | None = None
    down_to: int | None = None


def choose(files: list[File], criteria: Criteria) -> list[tuple[File, str]]:
    """Each file with the reason why it goes. Kept files stay, and so do ds4-agent's unless they are named."""
    candidates = [file for file in files if not file["kept"]]
    chosen = {file["name"]: (file, why) for file in candidates if (why := _reason(file, criteria))}
    if criteria.down_to is not None:
        total = sum(file["size"] for file in files if file["counted"] and file["name"] not in chosen)
        for file in sorted((f for f in candidates if f["victim_rank"]), key=lambda file: file["victim_rank"]):
            if total > criteria.down_to and file["name"] not in chosen:
                chosen[file["name"]] = (file, "size")
                total -= file["size"]
    return list(chosen.values())


def may_be_named(file: File) -> bool:
    """Whether a ds4 program wrote the file and is done with it."""
    if file["valid"] or is_debris(file["name"], file["problem"]):
        return True
    return bool(file["problem"] == "unknown-version")


def _reason(file: File, criteria: Criteria) -> str | None:
    if file["name"] in criteria.names:
        return "named"
    if file["role"] == "agent":
        return None
    if criteria.ignored and is_debris(file["name"], file["problem"]):
        return "ignored"
    if criteria.dead and file["role"] == "dead-branch":
        return "dead-branch"
    if criteria.unused_since is not None and file["valid"] and file["role"] != "live":
        return "age" if (file["last_used"] or file["created_at"]) < criteria.unused_since else None
    return None
