"""The message that HAProxy's Lua hook sends to the scorer, and the names in it."""

import hashlib
import re
from typing import NamedTuple

from ds4ctl.units import KIB, MIB

SCORER_PATH = "/route"
BUFFER_BYTES = 4 * MIB
"""How much of a request's body the scorer sees."""
LONGEST_ENVELOPE = BUFFER_BYTES + 64 * KIB
_LABEL = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


class Envelope(NamedTuple):
    path: str | None
    length: int | None
    connections: dict[str, int] | None
    """The open connections to each node that the gateway can use, by its label."""
    body: bytes


def read_envelope(message: bytes) -> Envelope:
    """A request's body, maybe after a line `PATH LENGTH NODE=CONNECTIONS...`. Raises ValueError."""
    if not message.startswith(b"/"):
        return Envelope(None, None, None, message)
    line, _, body = message.partition(b"\n")
    path, length, *words = line.decode(errors="replace").split(" ")
    pairs = [word.partition("=") for word in words]
    if not all(re.fullmatch("[0-9]{1,18}", number) for number in (length, *(pair[2] for pair in pairs))):
        raise ValueError("not a number")
    return Envelope(path, int(length), {name: int(count) for name, _, count in pairs}, body)


def label(name: str) -> str:
    """A node's name as HAProxy can spell it."""
    if _LABEL.fullmatch(name):
        return name
    return "node-" + hashlib.sha1(name.encode(errors="replace"), usedforsecurity=False).hexdigest()[:8]
