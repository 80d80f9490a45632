"""The `status` document."""

from msgspec import Struct, field

from ds4ctl.api.builds import PatchInfo
from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.findings import Finding
from ds4ctl.api.host import HostReading


class DaemonInfo(Struct, frozen=True):
    pid: int
    version: str
    started_at: float
    activity: str | None = None
    """The latest progress line of a fetch or a build that is under way."""


class ServerFailure(Struct, frozen=True):
    cause: str
    hint: str
    log: tuple[str, ...]


class ModelInfo(Struct, frozen=True):
    path: str
    name: str
    """The file's name."""
    family: str | None = None


def model_label(name: str, preset: str | None) -> str:
    return f"{name}, preset {preset}" if preset else name


def product_name(client: str) -> str:
    """The client without its version."""
    return client.partition("/")[0]


class ServerInfo(Struct, frozen=True):
    state: str
    reason: str
    since: float | None = None
    pid: int | None = None
    started_at: float | None = None
    url: str | None = None
    commit: str | None = None
    backend: str | None = None
    restarts: int | None = None
    healthy: bool | None = None
    pending: list[str] = field(default_factory=list)
    """The settings that wait for a restart."""
    failure: ServerFailure | None = None
    model: ModelInfo | None = None
    ctx: int | None = None
    preset: str | None = None
    network_urls: list[str] = field(default_factory=list)
    """Where clients on other machines connect. Empty if the node listens only on loopback."""


class ProxyInfo(Struct, frozen=True):
    pid: int
    held: int
    """How many completions wait for the server."""
    open: int = 0
    """How many completions run, or wait only for others to end."""
    key_file: str | None = None
    """The file of the key that is asked for now."""


class WaitingRequest(Struct, frozen=True):
    request_id: str
    client: str | None
    arrived_at: float
    reason: str


class ContextFill(Struct, frozen=True):
    tokens: int | None = None
    """The length of the conversation that the server last worked on, with the reply so far."""
    limit: int | None = None


class PinInfo(Struct, frozen=True):
    commit: str | None
    mode: str
    reason: str | None = None
    pinned_by: str | None = None
    """The branch, tag or pull request that the commit was pinned by."""
    patches: tuple[PatchInfo, ...] = ()
    edits: str | None = None
    """A digest of local edits. The patches and the edits are those of the server's build."""
    binary: str | None = None
    """The program that runs, unless that is the build's ds4-server."""


class Totals(Struct):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    stores: int = 0
    disk_hits: int = 0
    live_misses: int = 0
    evictions: int = 0
    live_hits: int = 0
    disk_tokens: int = 0
    stored_bytes: int = 0
    deletions: int = 0


class RunningRequest(Struct):
    """A request that the server has started."""

    started_at: float
    updated_at: float
    prompt_tokens: int
    cached_tokens: int
    source: str
    """Where the cached tokens came from: `live`, `disk`, or `cold` if there are none."""
    file: str | None = None
    load_seconds: float | None = None
    live_tokens: int | None = None
    """On a miss in memory, the length of the conversation that was there."""
    common_tokens: int | None = None
    """On a miss in memory, how far that conversation and this prompt agree."""
    prefilled_tokens: int = 0
    prefill_seconds: float | None = None
    prefill_speed: float | None = None
    phase: str = "prefill"
    output_tokens: int | None = None
    decode_speed: float | None = None
    seconds: float | None = None
    outcome: str | None = None
    """The server's `finish=` word, `aborted`, or `unfinished` if the log shows no end."""
    error: str | None = None
    request_id: str | None = None
    """This and the fields below are known only through the proxy."""
    client: str | None = None
    conversation: str | None = None
    wait_seconds: float | None = None
    client_left: bool = False
    is_cancelled: bool = False
    """Whether the operator ended it. `client_left` is then true as well."""


class Status(Struct, frozen=True, kw_only=True):
    """What is known of one server. A part that the source cannot know is None."""

    daemon: DaemonInfo | None = None
    server: ServerInfo
    context: ContextFill = ContextFill()
    proxy: ProxyInfo | None = None
    pin: PinInfo | None = None
    cache: CacheSummary
    totals: Totals | None = None
    requests: list[RunningRequest] = field(default_factory=list)
    """The requests that the server works on."""
    waiting: list[WaitingRequest] = field(default_factory=list)
    """The requests in the proxy that the server has not begun, in order of arrival."""
    host: HostReading | None = None
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class DaemonStatus(Status, frozen=True, kw_only=True):
    """The status of a server that ds4ctl runs, for which every part is known."""

    daemon: DaemonInfo
    pin: PinInfo
    totals: Totals
    host: HostReading
