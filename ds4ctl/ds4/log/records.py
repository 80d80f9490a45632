"""One type for each thing that the server's log can say. A field that a line lacks is None."""

from dataclasses import dataclass


@dataclass(slots=True)
class Record:
    time: float
    text: str


@dataclass(slots=True)
class NonServerLine(Record):
    """Another program's line, or model output that the server quoted."""


@dataclass(slots=True)
class OtherLine(Record):
    """A `ds4-server:` line that carries nothing we count, or that we do not know."""


@dataclass(slots=True)
class Engine(Record):
    """A `ds4:` line."""


@dataclass(slots=True)
class Loaded(Record):
    ctx: int | None
    backend: str | None
    prefill_chunk: int | None = None


@dataclass(slots=True)
class CacheBanner(Record):
    dir: str
    budget: int | None
    min_tokens: int | None
    cold_max: int | None
    continued: int | None
    decays_hits: bool


@dataclass(slots=True)
class Batching(Record):
    slots: int


@dataclass(slots=True)
class Listening(Record):
    url: str


@dataclass(slots=True)
class ShuttingDown(Record):
    pass


@dataclass(slots=True)
class Stored(Record):
    tokens: int | None
    reason: str | None
    size: int | None
    seconds: float | None


@dataclass(slots=True)
class StoreFailed(Record):
    skipped: bool
    """The server chose not to write, as opposed to trying and failing."""


@dataclass(slots=True)
class Hit(Record):
    tokens: int | None
    seconds: float | None
    consumed: bool
    file: str | None


@dataclass(slots=True)
class Evicted(Record):
    """The server deleted a checkpoint to stay within its budget."""

    tokens: int | None
    hits: int | None
    size: int | None
    file: str | None


@dataclass(slots=True)
class Dropped(Record):
    """The server deleted a checkpoint that it could not use."""

    how: str
    """`discarded` or `replaced`."""
    reason: str
    file: str | None


@dataclass(slots=True)
class LoadFailed(Record):
    file: str | None
    error: str


@dataclass(slots=True)
class LiveMiss(Record):
    live: int | None
    prompt: int | None
    common: int | None


@dataclass(slots=True)
class ImageMiss(LiveMiss):
    """The prompt's images differ from those in memory, however much text the two share."""


@dataclass(slots=True)
class RequestLine(Record):
    """A line about a request. The log has no request ids, so the span `cached..prompt` identifies it."""

    cached: int
    prompt: int


@dataclass(slots=True)
class PromptStart(RequestLine):
    pass


@dataclass(slots=True)
class PrefillProgress(RequestLine):
    remaining: int
    speed: float | None
    seconds: float | None = None
    """Since the request began, by the server's own clock."""


@dataclass(slots=True)
class PromptDone(RequestLine):
    seconds: float | None


@dataclass(slots=True)
class Decoding(RequestLine):
    """Newer servers print the span of the latest tokens here, so `prompt` is the prompt plus `generated`."""

    generated: int
    speed: float | None
    seconds: float | None = None
    """Since the reply began, by the server's own clock."""


@dataclass(slots=True)
class Undelivered(Record):
    """The client had left when the reply ended. The `finish=` line that follows may not say so."""

    cached: int
    prompt: int


@dataclass(slots=True)
class Finished(RequestLine):
    generated: int | None
    outcome: str
    error: str | None
    seconds: float | None


@dataclass(slots=True)
class Aborted(RequestLine):
    """The request ended early, and no `finish=` line follows."""

    error: str
