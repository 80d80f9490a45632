"""A checkpoint file's text as digests. The text itself is read once and not kept."""

import os
from array import array
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path

from ds4ctl.cache.eviction.lineage import BLOCK
from ds4ctl.ds4 import kv
from ds4ctl.ds4.families import assistant_markers

_ASSISTANT_MARKERS = assistant_markers()
_OVERLAP = max(map(len, _ASSISTANT_MARKERS))


class FileText:
    __slots__ = ("_inode", "_offset", "_path", "blocks", "length", "opening", "whole")

    def __init__(self, directory: Path, file: kv.CacheFile) -> None:
        """Raises OSError if the file cannot be read, and ValueError if its text is too long."""
        assert file.header
        self._path, self._inode, self._offset = (
            f"{directory}/{file.name}",
            file.inode,
            file.header.text_offset,
        )
        self.length = file.header.text_bytes
        blocks = array("Q", [0])
        self.blocks: Sequence[int] = blocks
        self.whole = 0
        self.opening: int | None = None
        before = b""
        with kv.opened(self._path) as descriptor:
            for block in kv.text_blocks(descriptor, file.header, BLOCK):
                last = self.blocks[-1]
                if self.opening is None and (end := _marker_end(before + block)):
                    self.opening = _extend(last, block[: end - len(before)])
                self.whole, before = _extend(last, block), block[-_OVERLAP:]
                if len(block) == BLOCK:
                    blocks.append(self.whole)
        if len(self.blocks) != self.length // BLOCK + 1:
            raise ValueError("it shrank while it was read")

    def digest(self, length: int) -> int | None:
        index, rest = divmod(length, BLOCK)
        if not rest:
            return self.blocks[index]
        try:
            return _extend(
                self.blocks[index], _block(self._path, self._inode, self._offset + index * BLOCK)[:rest]
            )
        except OSError:
            return None


def _extend(digest: int, data: bytes) -> int:
    return int.from_bytes(blake2b(digest.to_bytes(8) + data, digest_size=8).digest())


def _marker_end(text: bytes) -> int:
    return min(
        (at + len(marker) for marker in _ASSISTANT_MARKERS if (at := text.find(marker)) >= 0), default=0
    )


@lru_cache(maxsize=1)
def _block(path: str, _inode: int, offset: int) -> bytes:
    """One block is often asked for at several lengths in a row."""
    with kv.opened(path) as descriptor:
        return os.pread(descriptor, BLOCK, offset)
