"""The server's logs: one file for each run, numbered in order."""

import fcntl
import os
import re
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ds4ctl.ds4.log.reader import Tail
from ds4ctl.units import MIB

KEPT_LOGS = 50
KEPT_BYTES = 256 * MIB
KEPT_RUN_BYTES = 64 * MIB
# The start of a log says how the server was set up. macOS needs this to be a whole number of blocks.
_KEPT_START = 64 * 1024
_LINUX_PUNCH_HOLE_KEEP_SIZE = 3
_MACOS_F_PUNCHHOLE = 99
_NAME = re.compile(r"server-(\d{8})\.log")
# Runs are numbered from 1. A name such as server-20260131.log has a date, and may be somebody else's.
_OWN_PREFIX = "server-0"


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


def check_log(log: Path, inode: int | None, try_writing: bool) -> tuple[int | None, str | None]:
    """The log's size, or else why it cannot be trusted to grow."""
    try:
        status, disk = os.stat(log), os.statvfs(log)
        if status.st_ino != (inode or status.st_ino):
            return None, f"The server's log {log} was replaced"
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < MIB:
            return None, f"The disk that holds {log} is full"
        if not (os.access(log, os.W_OK) and status.st_mode & 0o200):
            return None, f"The server's log {log} is read-only"
        if try_writing:
            # A quota shows in no other way.
            with tempfile.TemporaryFile(dir=log.parent, buffering=0) as probe:
                probe.write(b"?" * 4096)
    except FileNotFoundError:
        return None, f"The server's log {log} is gone until the next restart"
    except OSError as error:
        return None, f"The server's log {log} cannot be written ({error.strerror})"
    return status.st_size, None


def bytes_on_disk(status: os.stat_result) -> int:
    return min(status.st_size, status.st_blocks * 512)


def trim_log(tail: Tail, keep: int = KEPT_RUN_BYTES) -> None:
    """Give the disk back the middle of a long log, all but its start and the last `keep` bytes read.

    A hole leaves the size and every offset as they were, so neither the server nor any reader is disturbed.
    """
    if _NAME.fullmatch(tail.path.name) and not tail.path.name.startswith(_OWN_PREFIX):
        return
    end = (tail.position.offset - keep) // _KEPT_START * _KEPT_START
    read = tail.status() if end > _KEPT_START + keep // 4 else None
    # A log with a second hard link is also somebody's copy, which must stay whole.
    if not read or bytes_on_disk(read) <= keep + keep // 4 or read.st_nlink != 1:
        return
    # Where the file system has no holes, the log stays whole until `prune_logs` deletes it.
    with suppress(OSError):
        descriptor = os.open(tail.path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if os.path.samestat(read, os.fstat(descriptor)):
                punch_hole(descriptor, _KEPT_START, end - _KEPT_START)
        finally:
            os.close(descriptor)


def punch_hole(descriptor: int, start: int, length: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, _MACOS_F_PUNCHHOLE, struct.pack("IIqq", 0, 0, start, length))
    else:
        import ctypes

        span = ctypes.c_int64(start), ctypes.c_int64(length)
        if ctypes.CDLL(None, use_errno=True).fallocate(descriptor, _LINUX_PUNCH_HOLE_KEEP_SIZE, *span):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prune_logs(folder: Path, being_read: Path | None) -> None:
    """Delete the oldest logs that have been read to their end."""
    total = 0
    own = [path for path in run_logs(folder) if path.name.startswith(_OWN_PREFIX)]
    for age, path in enumerate(reversed(own)):
        with suppress(OSError):
            total += bytes_on_disk(path.stat())
            if being_read and path.name < being_read.name and (age >= KEPT_LOGS or total > KEPT_BYTES):
                path.unlink()
