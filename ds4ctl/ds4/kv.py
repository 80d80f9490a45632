"""The .kv file: a 48-byte header, the text's length, the text, the payload, an optional trailer."""

import hashlib
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ds4ctl.units import MIB

LONGEST_TEXT = 256 * MIB
"""Four times the largest request that the server accepts. A longer text is never read."""
REASONS = ("unknown", "cold", "continued", "evict", "shutdown", "agent-system", "agent-session")
CHECKPOINT_NAME = re.compile(r"[0-9a-fA-F]{40}\.kv")
TEMPORARY_NAME = re.compile(r"[0-9a-fA-F]{40}\.kv\.tmp\.(\d{1,9})")

_HEADER = struct.Struct("<3sBBBBBIIIB3xQQQI")
_VISIBLE_TEXT_FLAGS = 2 | 4
_AGENT_TITLE_FLAG = 8
_QUANT_BITS = (2, 4, 5, 6, 8)
# Two forks each call their layout version 2. One of them adds 24 bytes before the text's length.
_FORK_TEXT_OFFSETS = (52, 76)
_LARGEST = 2**63 - 1
_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Header(NamedTuple):
    version: int
    quant_bits: int
    reason: str
    flags: int
    model_id: int
    tokens: int
    hits: int
    ctx_size: int
    payload_abi: int
    created_at: int
    last_used: int
    payload_bytes: int
    text_bytes: int
    text_offset: int

    @property
    def payload_offset(self) -> int:
        return self.text_offset + self.text_bytes

    @property
    def has_hidden_tokens(self) -> bool:
        """Whether its tokens include reasoning that its text leaves out."""
        return bool(self.flags & _VISIBLE_TEXT_FLAGS)


class CacheFile(NamedTuple):
    """Anything found in a cache directory."""

    name: str
    size: int
    modified_ns: int
    inode: int
    problem: str | None
    """Why this is not a whole checkpoint; None if it is."""
    header: Header | None
    """Present also for a truncated or temporary file that has one."""

    @property
    def valid(self) -> bool:
        return self.problem is None

    @property
    def is_agents(self) -> bool:
        """Whether ds4-agent saved it. Such a file is a user's conversation, and no prefill can rebuild it."""
        return bool(
            self.header and (self.header.reason in REASONS[5:] or self.header.flags & _AGENT_TITLE_FLAG)
        )


def inspect(directory: str, name: str, status: os.stat_result) -> CacheFile:
    """Read one directory entry's header, given its lstat. Links are not followed, and pipes not opened."""
    problem: str | None = "foreign"
    header, size = None, status.st_size
    if not stat.S_ISREG(status.st_mode):
        problem = {stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}.get(
            stat.S_IFMT(status.st_mode), "special"
        )
        size = 0
    elif CHECKPOINT_NAME.fullmatch(name):
        problem, header = _read_header(directory, name, size)
    elif TEMPORARY_NAME.fullmatch(name):
        problem, header = "temporary", _read_header(directory, name, size)[1]
    return CacheFile(name, size, status.st_mtime_ns, status.st_ino, problem, header)


def _read_header(directory: str, name: str, size: int) -> tuple[str | None, Header | None]:
    try:
        descriptor = os.open(f"{directory}/{name}", _OPEN_FLAGS)
        try:
            problem, header = parse_header(os.read(descriptor, _HEADER.size), size)
            if header and header.version == 2:
                header = _fork_layout(descriptor, name, header)
                if not header:
                    return "unknown-version", None
                problem = "truncated" if size < header.payload_offset + header.payload_bytes else None
            return problem, header
        finally:
            os.close(descriptor)
    except OSError:
        return "unreadable", None


def parse_header(data: bytes, size: int) -> tuple[str | None, Header | None]:
    """The problem, if any, by the server's own rules, and the header if there is one."""
    if len(data) < _HEADER.size:
        return ("truncated" if b"KVC".startswith(data[:3]) else "foreign"), None
    magic, version, bits, reason, flags, model, tokens, hits, ctx, abi, created, used, payload, text = (
        _HEADER.unpack_from(data)
    )
    if magic != b"KVC":
        return "foreign", None
    if version not in (1, 2):
        return "unknown-version", None
    if not tokens or bits not in _QUANT_BITS or (created | used | payload) > _LARGEST:
        return "bad-header", None
    word = REASONS[reason] if reason < len(REASONS) else REASONS[0]
    header = Header(
        version, bits, word, flags, model, tokens, hits, ctx, abi, created, used, payload, text, 52
    )
    return ("truncated" if size < _HEADER.size + text + payload else None), header


def _fork_layout(descriptor: int, name: str, header: Header) -> Header | None:
    for offset in _FORK_TEXT_OFFSETS:
        length = int.from_bytes(os.pread(descriptor, 4, offset - 4), "little")
        candidate = header._replace(text_bytes=length, text_offset=offset)
        if length <= LONGEST_TEXT and text_digest(descriptor, candidate) == name[:40].lower():
            return candidate
    return None


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[int]:
    descriptor = os.open(path, _OPEN_FLAGS)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def text_blocks(descriptor: int, header: Header, block: int = MIB) -> Iterator[bytes]:
    """The prompt, in clear. It may end in the middle of a character."""
    if header.text_bytes > LONGEST_TEXT:
        raise ValueError(f"its header claims {header.text_bytes} bytes of text; the limit is {LONGEST_TEXT}")
    for start in range(0, header.text_bytes, block):
        yield os.pread(descriptor, min(block, header.text_bytes - start), header.text_offset + start)


def text_digest(descriptor: int, header: Header) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for block in text_blocks(descriptor, header):
        digest.update(block)
    return digest.hexdigest()
