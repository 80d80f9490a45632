"""A cache directory: its summary in `status`, and its listing in the `cache` commands."""

from msgspec import Struct


class Excursion(Struct, frozen=True):
    """A time during which the cache is over its budget."""

    start: float
    end: float | None
    peak_bytes: int
    budget_bytes: int
    cause: str


class CacheSummary(Struct, frozen=True):
    """The counts are None where the standalone dashboard has no directory or no log to take them from."""

    dir: str | None = None
    entries: int | None = None
    bytes: int | None = None
    """With `entries`, what the server counts against its budget. The server never removes the rest."""
    ignored_files: int | None = None
    ignored_bytes: int | None = None
    budget_bytes: int | None = None
    policy: str = "server"
    over_budget: bool = False
    excursions: int | None = None
    excursion: Excursion | None = None
    """The excursion that has not ended yet."""


class CacheEntry(Struct, frozen=True):
    """Anything found in a cache directory. The fields from its header are None if it has no header."""

    name: str
    size: int
    valid: bool
    counted: bool
    """Whether the server counts the file against its budget."""
    problem: str | None = None
    tokens: int | None = None
    hits: int | None = None
    reason: str | None = None
    created_at: int | None = None
    last_used: int | None = None
    version: int | None = None
    quant_bits: int | None = None
    model_id: int | None = None
    ctx_size: int | None = None
    payload_abi: int | None = None
    payload_bytes: int | None = None
    text_bytes: int | None = None
    role: str | None = None
    parent: str | None = None
    """The checkpoint whose text this checkpoint extends."""
    kept: bool = False
    # `int | float` keeps a whole number whole in the JSON.
    guarded_until: int | float | None = None
    victim_rank: int | None = None
    """The file's place in the order of deletion, from 1."""


class CacheListing(Struct, frozen=True):
    """Every file of a directory, with the same counts as in `CacheSummary`."""

    dir: str
    entries: int
    bytes: int
    ignored_files: int
    ignored_bytes: int
    budget_bytes: int | None
    policy: str
    files: list[CacheEntry]


class OtherCache(Struct, frozen=True):
    """A cache directory of this node that the server is not using."""

    dir: str
    size: int
    used: bool
    """Whether a kept build would use the directory with the configured model, or with a preset."""
    model: str | None = None
    """The name of the file whose weights made the checkpoints."""
    presets: tuple[str, ...] = ()
