"""What the daemon and the proxy tell each other over the proxy's Unix socket.

A proxy outlives an upgrade, so a new field needs a default. Times are seconds since the epoch.
"""

import os
from enum import StrEnum

from msgspec import Struct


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
    slots: int = 1
    is_draining: bool = False
    """Whether the hold only waits for a serving server to be free, so that requests can still pass it."""
    journal: str = os.devnull
    server_log: str | None = None
    cache_dir: str | None = None
    config_file: str | None = None
    key_file: str | None = None
    """That of the daemon's config. One that `config_file` names comes first."""
    key_digest: bytes | None = None
    """No key has this digest. It keeps a retiring proxy of 0.2.0, which knows no `key_file`, shut."""
    listens_on: str = "127.0.0.1"
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    inline_late_system_messages: bool = False
    inline_for_agents: bool = True
    """Whether Codex and Claude Code get that in any case."""
    restore_reasoning: bool = True
    ctx: int = 0
    """That of the loaded model or else of the next launch, or 0 if it is not known."""
    model_list: bytes | None = None
    """An earlier `Report.model_list`, for a proxy that has not seen the server yet."""
    daemon_command: tuple[str, ...] = ()
    """Run when a completion waits for a server that is not there, and no daemon is connected."""
    daemon_environment: dict[bytes, bytes] | None = None
    daemon_pid: int | None = None
    presets: dict[str, int] = {}
    """The context of each preset that a request may ask for by name."""
    preset: str | None = None
    """The one that is loaded, or that a wake would load."""
    failed_presets: dict[str, str] = {}
    """Why each of these could not be loaded a moment ago."""
    load_seconds: float = 0
    stall_seconds: float = 0
    """A server that is silent for this long needs a daemon too. 0 is never."""
    is_server_unverified: bool = False
    """A hold then outlasts the daemon, since the server may be unable to answer."""

    @property
    def address(self) -> tuple[str, int]:
        return self.server_host, self.server_port


class Retire(Struct, frozen=True, tag=True):
    """Close the listening socket, serve every request that was accepted, and exit. SIGTERM does the same."""


class Cancel(Struct, frozen=True, tag=True):
    request_id: str | int


class KeyState(Struct, frozen=True):
    file: str
    is_known: bool
    """If no key has been read, nobody is let in."""
    problem: str = ""
    """Why the file cannot be read now."""
    hint: str = ""


class Pending(Struct, frozen=True):
    """A completion that is held or open."""

    request_id: str | int
    """A retiring proxy of 0.2.0 numbers its requests."""
    path: str
    client: str | None
    arrived: float
    is_held: bool
    """Whether it waits for the server. An open request runs, or waits only for other requests."""
    is_answered: bool
    is_sent: bool = True
    preset: str | None = None
    behind: tuple[str | None, ...] = ()
    """The clients that have left, and whose prefills the server has to stop first."""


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
    is_retiring: bool
    pending: tuple[Pending, ...]
    """In order of arrival."""
    last_use: float | None
    """When a completion last arrived or ended."""
    last_byte: float | None
    """When a client was last sent a part of a completion, which may be a prefill's keep-alive."""
    wanted_preset: str | None = None
    """The preset to load now, for requests that name it."""
    key: KeyState | None = None
    """None if no key is asked for."""
    model_list: bytes | None = None
    """The server's latest answer to GET /v1/models."""

    @property
    def held(self) -> int:
        """A sleeping server has to be woken when this is not 0."""
        return sum(request.is_held for request in self.pending)

    @property
    def open(self) -> int:
        return len(self.pending) - self.held


ToProxy = Orders | Retire | Cancel
