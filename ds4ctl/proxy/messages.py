"""What the daemon and the proxy tell each other over the proxy's Unix socket.

A proxy outlives an upgrade, so a new field needs a default. Times are seconds since the epoch.
"""

from enum import StrEnum

from msgspec import Struct

from ds4ctl.proxy.journal import ErrorKind


class Mode(StrEnum):
    FORWARD = "forward"
    """Requests go to the server, and wait while its port refuses connections."""
    HOLD = "hold"
    """New requests wait, and open ones finish. With no daemon, a verified server gets them after all."""
    SLEEPING = "sleeping"
    """No server runs. Completions wait, and the proxy answers everything else itself."""
    REFUSE = "refuse"
    """New and held requests get an error, and open ones finish."""


class Orders(Struct, frozen=True, kw_only=True, tag=True):
    """Everything that the proxy needs to know. Each one replaces the one before."""

    serial: int
    """Comes back in `Report.serial`."""
    mode: Mode
    server_port: int
    server_host: str = "127.0.0.1"
    """An IPv4 address. It differs only for a proxy that retires in favour of the server itself."""
    cause: str = ""
    """A full sentence for the client that is refused or waits in vain, such as "The server is stopped."."""
    next_step: str = ""
    hold_seconds: float = 900
    key_digest: bytes | None = None
    """From `keys.digest`. None lets everyone in."""
    inline_late_system_messages: bool = False
    model_list: bytes | None = None
    """An earlier `ModelList.body`, for a proxy that has not seen the server yet."""
    daemon_command: tuple[str, ...] = ()
    """Run when a completion waits for a server that is not there, and no daemon is connected."""
    is_server_unverified: bool = False
    """A hold then outlasts the daemon, since the server may be unable to answer."""


class Retire(Struct, frozen=True, tag=True):
    """Close the listening socket, serve every request that was accepted, and exit. SIGTERM does the same."""


class BodyWanted(Struct, frozen=True, tag=True):
    request_id: int


class Pending(Struct, frozen=True):
    """A completion that is held or open."""

    request_id: int
    path: str
    client: str | None
    arrived: float
    body_bytes: int
    is_held: bool
    is_answered: bool
    """Whether the server has sent a byte. It sends none while the request is in its own queue."""


class Report(Struct, frozen=True, kw_only=True, tag=True):
    """Sent on connecting, after each `Orders`, when `pending` changes, and each second while bytes flow.

    If `serial` names orders that do not forward and `open` is 0, the server is drained: nothing more
    reaches it until other orders come or the daemon goes away.
    """

    pid: int
    version: str
    serial: int | None
    """That of the last orders from this connection. None before the first."""
    mode: Mode | None
    server_port: int | None
    is_retiring: bool
    pending: tuple[Pending, ...]
    """In order of arrival."""
    last_use: float | None
    """When a completion last arrived or ended."""
    last_byte: float | None
    """When a client was last sent a part of a completion, which may be a prefill's keep-alive."""

    @property
    def held(self) -> int:
        """A sleeping server has to be woken when this is not 0."""
        return sum(request.is_held for request in self.pending)

    @property
    def open(self) -> int:
        return len(self.pending) - self.held


class Finished(Struct, frozen=True, kw_only=True, tag=True):
    """One for each completion, however it ended. The last 1,000 are kept while no daemon is connected."""

    request_id: int
    path: str
    client: str | None
    """The first word of User-Agent, such as claude-cli/2.1.358."""
    arrived: float
    held_seconds: float
    forwarded: float | None
    """When it last went to the server."""
    ended: float
    status: int | None
    """None if the client got no answer."""
    error: ErrorKind | None = None
    """The server's own message is left out, because it can quote the prompt."""
    prompt_tokens: int | None = None
    context_tokens: int | None = None
    """This and `prompt_tokens` are known when the context is full."""
    was_resent: bool = False


class ModelList(Struct, frozen=True, tag=True):
    """The server's answer to GET /v1/models. Sent on connecting, and when it changes."""

    body: bytes


class Body(Struct, frozen=True, tag=True):
    """The answer to `BodyWanted`. It holds prompt text, so it must stay in memory."""

    request_id: int
    body: bytes | None
    """As the server gets it. None once the server has begun to answer, or the request has ended."""


ToProxy = Orders | Retire | BodyWanted
FromProxy = Report | Finished | ModelList | Body
