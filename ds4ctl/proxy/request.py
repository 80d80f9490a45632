"""One request, as far as the proxy looks into it."""

import re
import time
from collections.abc import Sequence
from urllib.parse import unquote
from zlib import crc32

import h11

from ds4ctl.proxy.journal import Entry, new_request_id
from ds4ctl.proxy.keys import KEY_HEADERS
from ds4ctl.proxy.messages import Pending
from ds4ctl.proxy.queue import Turn
from ds4ctl.proxy.reading import LIST_NAMES, MESSAGES_PATH

COMPLETION_PATHS = (*LIST_NAMES, "/v1/completions")
MODELS_PATH = "/v1/models"
_HEALTH_PATHS = ("/health", "/healthz", "/v1/health")
_SESSION_HEADERS = (b"x-claude-code-session-id", b"session-id", b"x-session-id")
_CLIENT = re.compile(rb"[\w.+/@-]{1,64}")
# These describe one connection, and not the request or the reply.
CONNECTION_HEADERS = (
    b"connection",
    b"content-length",
    b"expect",
    b"keep-alive",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
)


Headers = Sequence[tuple[bytes, bytes]]


def encode_head(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"Connection: close", b"", b""])


class ClientRequest:
    def __init__(self, head: h11.Request) -> None:
        self.head = head
        self.body: list[bytes] = []
        """Its pieces, until the server begins to answer."""
        self.body_bytes = 0
        self.headers = dict(self.head.headers)
        self.method = self.head.method.decode()
        self.path = self.head.target.partition(b"?")[0].decode("latin-1")
        self.is_completion = self.method == "POST" and self.path in COMPLETION_PATHS
        self.is_health_check = self.method in ("GET", "HEAD") and self.path in _HEALTH_PATHS
        named = _CLIENT.match(self.headers.get(b"user-agent", b""))
        client = named[0].decode() if named else None
        self.session = crc32(b"".join(self.headers.get(name, b"") for name in _SESSION_HEADERS))
        """0 if the client names no session."""
        self.turn = Turn(client)
        self.entry = Entry(request_id=new_request_id(), path=self.path, arrived=time.time(), client=client)

    def header(self, name: bytes) -> str | None:
        return self.headers[name].decode("latin-1") if name in self.headers else None

    @property
    def stated_length(self) -> int | None:
        """None for a chunked body."""
        if b"transfer-encoding" in self.headers:
            return None
        return int(self.headers.get(b"content-length", 0))

    @property
    def model_asked_for(self) -> str | None:
        """Empty if it asks for the list of models, and None if it asks about none."""
        if self.method in ("GET", "HEAD") and f"{self.path}/".startswith(f"{MODELS_PATH}/"):
            return unquote(self.path.removeprefix(MODELS_PATH).removeprefix("/"))
        return None

    @property
    def is_anthropic(self) -> bool:
        return self.path.startswith(MESSAGES_PATH) or (
            not self.is_completion and b"anthropic-version" in self.headers
        )

    def head_for_server(self, *, without_keys: bool) -> bytes:
        """It states the body's length, because ds4 reads no chunks."""
        dropped = CONNECTION_HEADERS + KEY_HEADERS if without_keys else CONNECTION_HEADERS
        headers = [header for header in self.head.headers.raw_items() if header[0].lower() not in dropped]
        if b"host" not in self.headers:
            headers.append((b"Host", b"127.0.0.1"))
        if self.body_bytes or b"content-length" in self.headers:
            headers.append((b"Content-Length", b"%d" % self.body_bytes))
        # ds4 knows no HEAD.
        method = b"GET" if self.method == "HEAD" else self.head.method
        return encode_head(b"%s %s HTTP/1.1" % (method, self.head.target), headers)

    def entry_so_far(self) -> Entry:
        entry, turn = self.entry, self.turn
        entry.body_bytes = self.body_bytes
        entry.queued_seconds, entry.held_seconds = round(turn.queued_seconds, 3), round(turn.held_seconds, 3)
        entry.behind = tuple(client for client, _ in (+turn.behind).most_common(3))
        return entry

    def as_pending(self, is_held: bool, behind: tuple[str | None, ...]) -> Pending:
        entry = self.entry
        return Pending(
            entry.request_id,
            self.path,
            entry.client,
            entry.arrived,
            is_held=is_held,
            is_answered=entry.answered is not None,
            is_sent=self.turn.is_sent,
            preset=self.turn.preset,
            behind=behind,
        )
