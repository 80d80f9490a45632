"""The prompts inside a cache directory's checkpoints. The server may delete any of them at any moment."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ds4ctl.ds4 import kv
from ds4ctl.prompt.matching import Checkpoint
from ds4ctl.prompt.template import USER, Template, from_prompts
from ds4ctl.units import KIB, MIB

_BLOCK = 32 * KIB
_LONGEST_OPENING = 2 * MIB


def read_template(directory: Path, newest_first: Iterable[Checkpoint]) -> Template:
    return from_prompts((_opening(directory, c.name), c.ctx_size) for c in newest_first if c.in_format)


def read_text(directory: Path, name: str) -> bytes:
    return b"".join(_blocks(directory, name))


def shared_bytes(directory: Path, name: str, text: bytes) -> int:
    """How far the stored prompt and the text agree. Reading stops where they part."""
    at = 0
    for block in _blocks(directory, name):
        if not text.startswith(block, at):
            return at + bisect_left(
                range(len(block)), True, key=lambda n: not text.startswith(block[: n + 1], at)
            )
        at += len(block)
    return at


def _opening(directory: Path, name: str) -> bytes:
    """The text up to about the first user message. All fixed text comes before that message."""
    text = b""
    for block in _blocks(directory, name):
        text += block
        if USER.encode() in block or len(text) >= _LONGEST_OPENING:
            break
    return text


def _blocks(directory: Path, name: str) -> Iterator[bytes]:
    with suppress(OSError, ValueError):
        if header := kv.inspect(str(directory), name, os.lstat(directory / name)).header:
            with kv.opened(directory / name) as descriptor:
                yield from kv.text_blocks(descriptor, header, _BLOCK)
