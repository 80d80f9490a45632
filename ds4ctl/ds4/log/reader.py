"""Reads the lines of a finished or growing log, in bounded memory."""

import codecs
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ds4ctl.text import encoding_of

LONGEST_LINE = 64 * 1024
"""Only this much of a longer line is read."""
_CHUNK = 256 * 1024
_CHECKSUM_BYTES = 128
# ds4ctl frees the disk blocks in the middle of a long log. That leaves a hole, which reads as zeros.
_HOLE = bytes(LONGEST_LINE)


def _split(text: str, longest: int = LONGEST_LINE) -> list[str]:
    # The CPU build ends its progress lines with a carriage return alone.
    return [line[:longest] for line in text.replace("\r", "\n").split("\n") if line]


def read_lines(source: io.BufferedReader, refuse_past: int | None = None) -> Iterator[str]:
    """Every line of a log, which may be gzipped or UTF-16. Raises ValueError for a damaged gzip.

    A long line is cut short. With `refuse_past`, a line is whole, or raises ValueError past that length.
    """
    longest = refuse_past or LONGEST_LINE
    stream: BinaryIO | gzip.GzipFile = (
        gzip.GzipFile(fileobj=source) if source.peek(2)[:2] == b"\x1f\x8b" else source
    )
    try:
        chunk = stream.read(_CHUNK)
        decoder = codecs.getincrementaldecoder(encoding_of(chunk))("replace")
        unfinished = ""
        while chunk:
            text = unfinished + decoder.decode(chunk)
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            if refuse_past and any(len(line) > longest for line in _split(text, len(text))):
                raise ValueError(f"a line is over the limit of {longest:,} characters")
            yield from _split(text[:end], longest)
            unfinished = text[end : end + longest]
            chunk = stream.read(_CHUNK)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"the gzip data is damaged or cut short ({error})") from error
    yield from _split(unfinished, longest)


def last_lines(path: Path, count: int) -> list[str]:
    """The last lines of a log, or an empty list if the log cannot be read."""
    try:
        with open(path, "rb") as file:
            return lines_before(file.fileno(), os.fstat(file.fileno()).st_size, count)
    except OSError:
        return []


def lines_before(descriptor: int, end: int, count: int) -> list[str]:
    span = LONGEST_LINE
    while True:
        start = max(end - span, 0)
        _, hole, data = os.pread(descriptor, end - start, start).rpartition(_HOLE)
        lines = _split(data.decode(errors="replace"))
        if hole:
            return lines[1:][-count:] if count else []
        if start == 0 or len(lines) > count or span > count * LONGEST_LINE:
            return lines[-count:] if count else []
        span *= 4


@dataclass
class Position:
    """How far a log has been read. Stored with what was read, so that no line counts twice."""

    offset: int = 0
    mark: int = 0
    """Checksum of the bytes just before the offset, to notice a log that was cut and has grown again."""
    in_long_line: bool = False
    head: int | None = None
    """Checksum of the first bytes, to tell a log that lost its end from one that began again."""


class Tail:
    """Reads the whole lines that a log gains. It may be missing, truncated, deleted or replaced."""

    def __init__(self, path: Path, position: Position | None = None) -> None:
        self.path = path
        self.position = position or Position()
        self.at_end = False
        self._descriptor: int | None = None

    def read(self, final: bool = False) -> list[str]:
        """The next lines; call again until `at_end`. With `final`, a last line needs no newline."""
        descriptor = self._open()
        if descriptor is None:
            self.at_end = True
            return []
        self._skip_hole(descriptor)
        if self._checksum_before(descriptor, self.position.offset) != self.position.mark:
            self.position = self._after_cut(descriptor)
        position = self.position
        data = os.pread(descriptor, _CHUNK, position.offset)
        self.at_end = len(data) < _CHUNK
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        cut_short = len(data) - end >= LONGEST_LINE
        if cut_short or (final and self.at_end):
            end = len(data)
        if not end:
            self._follow_replacement(descriptor)
            return []
        text = data[:end].decode(errors="replace")
        if cut_short and data.endswith(_HOLE):
            text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
        if position.in_long_line:
            text = text.replace("\r", "\n").partition("\n")[2]
        offset = position.offset + end
        head = position.head or (
            self._checksum_before(descriptor, _CHECKSUM_BYTES) if offset >= _CHECKSUM_BYTES else None
        )
        self.position = Position(offset, self._checksum_before(descriptor, offset), cut_short, head)
        return _split(text)

    def peek(self) -> list[str] | None:
        """The lines that `read` would give next. None if more than those are unread."""
        place = self.position, self.at_end
        lines, is_all = self.read(), self.at_end
        self.position, self.at_end = place
        return lines if is_all else None

    def _after_cut(self, descriptor: int) -> Position:
        """Where to go on in a truncated log. If its beginning is unchanged, what remains was read before."""
        head = self.position.head
        if head != self._checksum_before(descriptor, _CHECKSUM_BYTES):
            return Position()
        offset = min(self.position.offset, os.fstat(descriptor).st_size)
        return Position(offset, self._checksum_before(descriptor, offset), head=head)

    def skip_to_end(self, keep: int) -> list[str]:
        """Go on from the last whole line, and return the `keep` lines before that point."""
        descriptor = self._open()
        if descriptor is None:
            return []
        start = max(os.fstat(descriptor).st_size - LONGEST_LINE, 0)
        data = os.pread(descriptor, LONGEST_LINE, start)
        offset = start + max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self.position = Position(offset, self._checksum_before(descriptor, offset))
        return lines_before(descriptor, offset, keep)

    def status(self) -> os.stat_result | None:
        """The status of the open file, which may differ from the file that is at the path."""
        return None if self._descriptor is None else os.fstat(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int | None:
        if self._descriptor is None:
            try:
                if stat.S_ISREG(os.stat(self.path).st_mode):
                    self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            except OSError:
                return None
        return self._descriptor

    def _skip_hole(self, descriptor: int) -> None:
        """Move past a hole that covers the last bytes read, or that begins right after them."""
        offset = self.position.offset
        marked = max(offset - _CHECKSUM_BYTES, 0)
        if 0 not in os.pread(descriptor, offset - marked + 1, marked):
            return
        try:
            hole = os.lseek(descriptor, marked, os.SEEK_HOLE)
            data = os.lseek(descriptor, hole, os.SEEK_DATA)
        except OSError:
            return
        if hole <= offset:
            in_long_line = self.position.in_long_line or data >= offset
            offset = max(offset, data)
            self.position = Position(
                offset, self._checksum_before(descriptor, offset), in_long_line, self.position.head
            )

    def _follow_replacement(self, descriptor: int) -> None:
        # A deleted log is still read: its writer has it open too.
        try:
            current = os.stat(self.path)
        except OSError:
            return
        # While the replacement is empty, the writer may still be appending to the old file.
        if current.st_size and not os.path.samestat(current, os.fstat(descriptor)):
            self.close()
            self.at_end = False

    @staticmethod
    def _checksum_before(descriptor: int, offset: int) -> int:
        length = min(offset, _CHECKSUM_BYTES)
        before = os.pread(descriptor, length, offset - length)
        return zlib.crc32(before) if len(before) == length else -1
