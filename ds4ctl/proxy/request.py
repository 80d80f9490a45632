"""One request, as far as the proxy looks into it."""

import re
import time
from dataclasses import dataclass, field

import h11

from ds4ctl.proxy.keys import KEY_HEADERS
from ds4ctl.proxy.messages import Pending

CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETION_PATHS = (CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH, "/v1/completions")
_HEALTH_PATHS = ("/health", "/healthz", "/v1/health")
_CLIENT = re.compile(rb"[\w.+/@-]{1,64}")
# These describe the client's connection, and not the request.
_CONNECTION_HEADERS = (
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


@dataclass(eq=False)
class Request:
    request_id: int
    head: h11.Request = field(repr=False)
    body: bytearray = field(default_factory=bytearray, repr=False)
    body_bytes: int = 0
    arrived: float = field(default_factory=time.time)
    held_seconds: float = 0
    forwarded: float | None = None
    is_open: bool = False
    is_answered: bool = False
    was_resent: bool = False

    def __post_init__(self) -> None:
        self.headers = dict(self.head.headers)
        self.method = self.head.method.decode()
        self.path = self.head.target.partition(b"?")[0].decode("latin-1")
        self.is_completion = self.method == "POST" and self.path in COMPLETION_PATHS
        self.is_health_check = self.method in ("GET", "HEAD") and self.path in _HEALTH_PATHS
        named = _CLIENT.match(self.headers.get(b"user-agent", b""))
        self.client = named[0].decode() if named else None

    @property
    def stated_length(self) -> int | None:
        """None for a chunked body."""
        if b"transfer-encoding" in self.headers:
            return None
        return int(self.headers.get(b"content-length", 0))

    @property
    def is_anthropic(self) -> bool:
        return self.path.startswith(MESSAGES_PATH) or (
            not self.is_completion and b"anthropic-version" in self.headers
        )

    def head_for_server(self, *, without_keys: bool) -> h11.Request:
        """It states the body's length, because ds4 reads no chunks."""
        dropped = _CONNECTION_HEADERS + KEY_HEADERS if without_keys else _CONNECTION_HEADERS
        headers = [header for header in self.head.headers.raw_items() if header[0].lower() not in dropped]
        if b"host" not in self.headers:
            headers.append((b"Host", b"127.0.0.1"))
        if self.body or b"content-length" in self.headers:
            headers.append((b"Content-Length", b"%d" % len(self.body)))
        headers.append((b"Connection", b"close"))
        return h11.Request(method=self.head.method, target=self.head.target, headers=headers)

    def as_pending(self) -> Pending:
        return Pending(
            self.request_id,
            self.path,
            self.client,
            self.arrived,
            self.body_bytes,
            is_held=not self.is_open,
            is_answered=self.is_answered,
        )
