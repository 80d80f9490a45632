"""The file or pipe that a `prompt` command is given."""

import codecs
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from mmap import ACCESS_READ, mmap
from typing import Protocol

from ds4ctl.errors import BadInput
from ds4ctl.prompt.rawjson import MAX_BYTES
from ds4ctl.text import encoding_of
from ds4ctl.units import MIB

# A pasted request may have a code fence or comments before it.
_OBJECT = re.compile(rb"\s*+(?:(?:```|//|#)[^\n]*+\s*+){0,10}\{")
_MESSAGES = re.compile(rb'"messages"\s*:\s*\[|"input"\s*:\s*[\["]')


class Text(Protocol):
    """Bytes, which need not all be in memory."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> bytes: ...


@contextmanager
def opened(name: str) -> Iterator[Text]:
    """`-` is stdin. A file past the limit is mapped, so that it is read only where it is sliced."""
    with ExitStack() as stack:
        try:
            file = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                text: Text = stack.enter_context(mmap(file.fileno(), 0, access=ACCESS_READ))
            else:
                text = whole(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise BadInput(f"Cannot read {name}: {error.strerror}.", "Name a file, or - for stdin.") from None
        yield text


def whole(text: Text) -> bytes:
    if len(text) > MAX_BYTES:
        raise BadInput(
            f"The input is over {MAX_BYTES // MIB} MiB, which is the limit here and in the server.",
            "`prompt count --estimate` and `prompt trim` take a file of any size.",
        )
    return text[:]


def as_sent(saved: bytes) -> bytes:
    """A request without the byte order mark or UTF-16 that an editor or shell saved it in."""
    encoding = encoding_of(saved)
    if encoding.startswith("utf-8"):
        # Invalid bytes stay as they are, since the server tokenizes them.
        return saved.removeprefix(codecs.BOM_UTF8)
    return saved.decode(encoding, errors="replace").encode()


def resembles_request(body: bytes) -> bool:
    return bool(_OBJECT.match(body) and _MESSAGES.search(body))


def character_start(text: Text, at: int, step: int) -> int:
    """The nearest offset, forwards (1) or backwards (-1), that is not inside a UTF-8 character."""
    for moved in range(at, at + 4 * step, step):
        if not 0 < moved < len(text) or not b"\x80" <= text[moved : moved + 1] <= b"\xbf":
            return moved
    return at
