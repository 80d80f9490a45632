"""The server's logs: one file for each run, numbered in order."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ds4ctl.units import MIB

KEPT_LOGS = 50
KEPT_BYTES = 256 * MIB
_NAME = re.compile(r"server-(\d{8})\.log")


def run_logs(folder: Path) -> list[Path]:
    """Oldest first."""
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if _NAME.fullmatch(name)]
    except OSError:
        return []


def create_log(folder: Path, after: str) -> tuple[str, int]:
    """The next log's name, and a descriptor that appends to it. `after` may have been deleted since."""
    last = max([after, *(path.name for path in run_logs(folder)[-1:])])
    match = _NAME.fullmatch(last)
    name = f"server-{int(match[1]) + 1 if match else 1:08}.log"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        return name, os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    except OSError:
        # Serving without a log is better than not serving.
        return name, os.open(os.devnull, os.O_WRONLY)


def prune_logs(folder: Path, being_read: Path | None) -> None:
    """Delete the oldest logs that have been read to their end."""
    total = 0
    for age, path in enumerate(reversed(run_logs(folder))):
        with suppress(OSError):
            total += path.stat().st_size
            if being_read and path.name < being_read.name and (age >= KEPT_LOGS or total > KEPT_BYTES):
                path.unlink()
