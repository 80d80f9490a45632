"""One type for each thing that the server's log can say. A field that a line lacks is None."""

from msgspec import Struct


class Record(Struct):
    time: float
    text: str


class NonServerLine(Record):
    """Another program's line, or model output that the server quoted."""


class OtherLine(Record):
    """A `ds4-server:` line that carries nothing we count, or that we do not know."""


class Engine(Record):
    """A `ds4:` line."""


class Loaded(Record):
    ctx: int | None
    backend: str | None
    prefill_chunk: int | None = None


class CacheBanner(Record):
    dir: str
    budget: int | None
    min_tokens: int | None
    cold_max: int | None
    continued: int | None
    decays_hits: bool


class Batching(Record):
    slots: int


class Listening(Record):
    url: str


class ShuttingDown(Record):
    pass


class Stored(Record):
    tokens: int | None
    reason: str | None
    size: int | None
    seconds: float | None


class StoreFailed(Record):
    skipped: bool
    """The server chose not to write, as opposed to trying and failing."""


class Hit(Record):
    tokens: int | None
    seconds: float | None
    consumed: bool
    file: str | None


class Evicted(Record):
    """The server deleted a checkpoint to stay within its budget."""

    tokens: int | None
    hits: int | None
    size: int | None
    file: str | None


class Dropped(Record):
    """The server deleted a checkpoint that it could not use."""

    how: str
    """`discarded` or `replaced`."""
    reason: str
    file: str | None


class LoadFailed(Record):
    file: str | None
    error: str


class LiveMiss(Record):
    live: int | None
    prompt: int | None
    common: int | None


class ImageMiss(LiveMiss):
    """The prompt's images differ from those in memory, however much text the two share."""


class RequestLine(Record):
    """A line about a request. The log has no request ids, so the span `cached..prompt` identifies it."""

    cached: int
    prompt: int


class PromptStart(RequestLine):
    pass


class PrefillProgress(RequestLine):
    remaining: int
    speed: float | None
    seconds: float | None = None
    """Since the request began, by the server's own clock."""


class PromptDone(RequestLine):
    seconds: float | None


class Decoding(RequestLine):
    """Newer servers print the span of the latest tokens here, so `prompt` is the prompt plus `generated`."""

    generated: int
    speed: float | None
    seconds: float | None = None
    """Since the reply began, by the server's own clock."""


class Undelivered(Record):
    """The client had left when the reply ended. The `finish=` line that follows may not say so."""

    cached: int
    prompt: int


class Finished(RequestLine):
    generated: int | None
    outcome: str
    error: str | None
    seconds: float | None


class Aborted(RequestLine):
    """The request ended early, and no `finish=` line follows."""

    error: str
