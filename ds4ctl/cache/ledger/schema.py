"""The database's tables. A released migration is never edited: a change is a new one below it."""

from sqlite_utils import Database, Migrations

migrations = Migrations("ds4ctl")


@migrations()
def create_index_and_ledger(db: Database) -> None:
    db.execute("CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID")
    db.execute(
        """CREATE TABLE files (
            name TEXT PRIMARY KEY, size INTEGER NOT NULL, modified_ns INTEGER NOT NULL,
            inode INTEGER NOT NULL,
            problem TEXT, version INTEGER, quant_bits INTEGER, reason TEXT, flags INTEGER, model_id INTEGER,
            tokens INTEGER, hits INTEGER, ctx_size INTEGER, payload_abi INTEGER, created_at INTEGER,
            last_used INTEGER, payload_bytes INTEGER, text_bytes INTEGER, text_offset INTEGER
        )"""
    )
    db.execute(
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL,
            file TEXT, tokens INTEGER, size INTEGER, detail TEXT NOT NULL
        )"""
    )
    db.execute("CREATE INDEX events_by_kind ON events (kind)")
    db.execute("CREATE INDEX events_by_file ON events (file) WHERE file IS NOT NULL")
    db.execute("CREATE INDEX unnamed_stores ON events (tokens) WHERE kind = 'store' AND file IS NULL")


@migrations()
def index_requests_by_build(db: Database) -> None:
    db.execute(
        "CREATE INDEX requests_by_build ON events (json_extract(detail, '$.build')) WHERE kind = 'request'"
    )


@migrations()
def create_timeline(db: Database) -> None:
    db.execute(
        """CREATE TABLE timeline (
            step INTEGER, start INTEGER,
            requests INTEGER, hits INTEGER, evictions INTEGER, deletions INTEGER, excursions INTEGER,
            memory_tokens INTEGER, disk_tokens INTEGER, prefilled_tokens INTEGER, timed_tokens INTEGER,
            prefill_seconds REAL, decoded_tokens INTEGER, decode_seconds REAL, load_seconds REAL,
            seconds_lost REAL, peak INTEGER, level INTEGER, budget INTEGER,
            PRIMARY KEY (step, start)
        ) WITHOUT ROWID"""
    )
