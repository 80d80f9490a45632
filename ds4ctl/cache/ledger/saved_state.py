"""Where the indexer left off, as the `state` table keeps it. The names here are stored, so they must stay."""

from msgspec import Struct, field

from ds4ctl.cache.ledger.event_builder import BuilderState
from ds4ctl.ds4.log.parser import Quote
from ds4ctl.ds4.log.reader import Position


class LogPlace(Struct):
    path: str
    position: Position
    quote: Quote | None = None


class IndexerState(Struct):
    """Each field is one row of the table, unless it is None."""

    builder: BuilderState | None = field(default=None, name="chronicle")
    directory: str | None = None
    """The cache directory that the `files` table lists."""
    log: LogPlace | None = None
