"""Reads each line of the proxy's journal once, across its rotation and across daemons."""

import os
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from ds4ctl.proxy.journal import Entry, older_file, parse
from ds4ctl.units import MIB

_CHUNK = MIB // 4
"""A longer line is passed over."""
_HEAD_BYTES = 4096


def read_entries(journal: Path, offsets: dict[int, int]) -> list[Entry] | None:
    """The next entries, or None if all have been read. It moves `offsets` past them.

    `offsets` has both files, because a writer can still append to one that has just been rotated. A file is
    known by its first line: its name changes, and the system gives its inode to the next one.
    """
    with suppress(OSError), ExitStack() as stack:
        files: dict[int, int] = {}
        # In this order, a rotation between the two opens cannot hide the file that was being written.
        for path in (journal, older_file(journal)):
            with suppress(FileNotFoundError):
                file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, file)
                first, is_whole, _ = (head := os.pread(file, _HEAD_BYTES, 0)).lstrip().partition(b"\n")
                if is_whole or len(head) == _HEAD_BYTES:
                    files[zlib.crc32(first)] = file
        for gone in offsets.keys() - files.keys():
            del offsets[gone]
        for key, file in reversed(files.items()):
            offset = min(offsets.get(key, 0), os.fstat(file).st_size)
            data = os.pread(file, _CHUNK, offset)
            end = data.rfind(b"\n") + 1 or (_CHUNK if len(data) == _CHUNK else 0)
            offsets[key] = offset + end
            if end:
                return list(parse(data[:end]))
    return None
