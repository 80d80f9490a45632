"""The journal: what is known first-hand about each completion, in a file that outlasts any process.

Each line is a whole `Entry` as JSON, and a later line for a request replaces the earlier ones. The proxy
appends its clients' requests and the daemon its own. No line holds any text of a prompt or a reply.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path

import msgspec

from ds4ctl.units import MIB

FILE_BYTES = 8 * MIB
"""A file that has grown past this replaces the one older file that is kept."""
OWN_CLIENT = "ds4ctl"


class ErrorKind(StrEnum):
    CONTEXT_FULL = "context-full"
    REJECTED = "rejected"
    """The server answered with any other status from 400 up, or with an error event."""
    SERVER_DIED = "server-died"
    CLIENT_LEFT = "client-left"
    CLIENT_STALLED = "client-stalled"
    CANCELLED = "cancelled"
    """The operator ended it with `ds4ctl cancel`."""
    REFUSED = "refused"
    WAIT_RAN_OUT = "wait-ran-out"
    BAD_KEY = "bad-key"
    FOREIGN_PAGE = "foreign-page"
    BAD_REQUEST = "bad-request"
    TOO_LARGE = "too-large"
    OVERLOADED = "overloaded"


class Change(StrEnum):
    """How a request differs from the one before it in its conversation, judged by digests."""

    APPENDED = "appended"
    """It has the earlier messages and the reply as they were, and adds to them."""
    REPEATED = "repeated"
    """It has the same messages, as a retry does."""
    SYSTEM = "system"
    """The system text differs. This includes a system message that is added late."""
    TOOLS = "tools"
    HISTORY = "history"
    """An earlier message was edited or left out."""
    REPLY = "reply"
    """The earlier messages are the same, but the reply came back changed, cut or not at all."""


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One completion. Times are seconds since the epoch.

    It is written when its conversation is known (within about 50 ms of its arrival), just before each time
    that it goes to the server, and when it ends. If its proxy is killed, it never gets an end.
    """

    request_id: str
    path: str
    arrived: float
    client: str | None = None
    """The first word of User-Agent, such as claude-cli/2.1.358."""
    is_own: bool = False
    """Whether ds4ctl sent it to check or to measure the server."""
    conversation: str | None = None
    """None if the body cannot be read, and for ds4ctl's own requests."""
    follows: str | None = None
    """The request before this one in its conversation."""
    change: Change | None = None
    """Set when `follows` is."""
    opening: str | None = None
    """A digest that is the same for requests with the same system text and tools."""
    body_bytes: int = 0
    sent: tuple[float, ...] = ()
    """Each time that it went to the server. All but the last ended with the server's death."""
    queued_seconds: float = 0
    """The time that it waited behind other requests."""
    held_seconds: float = 0
    """The time that it waited for a server that was away."""
    behind: tuple[str, ...] = ()
    """The clients whose requests it waited behind, longest first."""
    answered: float | None = None
    """When the server sent the first part of the answer proper, and so had finished the prefill."""
    left: float | None = None
    """When the client left or the operator cancelled, if that was before the end of the reply."""
    ended: float | None = None
    """When the client had its whole answer or had left."""
    status: int | None = None
    """None if the client got no answer."""
    error: ErrorKind | None = None
    """The server's own message is left out, because it can quote the prompt."""
    prompt_tokens: int | None = None
    """Known if the reply states it, as a full context's refusal and most replies' usage do."""
    context_tokens: int | None = None
    """Known when the context is full."""
    digests: str | None = None
    """What a new proxy needs to recognise this conversation. Only `conversations.py` reads it."""


_DECODER = msgspec.json.Decoder(Entry)


def new_request_id() -> str:
    return secrets.token_hex(6)


def older_file(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}.1")


def append(journal: Path, entry: Entry) -> None:
    """A full disk costs the entry, and never the request."""
    with suppress(OSError):
        file = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            # The line break comes first too, so that a line that a full disk cut short spoils no other.
            os.write(file, b"\n%s\n" % msgspec.json.encode(entry))
            if os.fstat(file).st_size > FILE_BYTES:
                # Of two writers that both find the file full, only the first may move it.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(file), journal.stat()):
                    journal.replace(older_file(journal))
        finally:
            os.close(file)


def parse(lines: bytes) -> Iterator[Entry]:
    """A line that is damaged or incomplete is passed over."""
    for line in filter(None, lines.split(b"\n")):
        try:
            yield _DECODER.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue


@contextmanager
def own_request(journal: Path, path: str) -> Iterator[Entry]:
    """Marks a completion that ds4ctl sends straight to the server. It blocks only to append two lines."""
    now = time.time()
    entry = Entry(
        request_id=new_request_id(), path=path, arrived=now, client=OWN_CLIENT, is_own=True, sent=(now,)
    )
    append(journal, entry)
    try:
        yield entry
    finally:
        entry.ended = time.time()
        append(journal, entry)
