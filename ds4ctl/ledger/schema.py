"""The database's tables. What a released migration creates never changes: a change is a new migration.

The table API of sqlite-utils has no `WITHOUT ROWID`, and no partial or expression index, so those are SQL.
"""

from sqlite_utils import Database, Migrations

migrations = Migrations("ds4ctl")


@migrations()
def create_index_and_ledger(db: Database) -> None:
    db.execute("CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID")
    db.table("files").create(
        {
            "name": str,
            "size": int,
            "modified_ns": int,
            "inode": int,
            "problem": str,
            "version": int,
            "quant_bits": int,
            "reason": str,
            "flags": int,
            "model_id": int,
            "tokens": int,
            "hits": int,
            "ctx_size": int,
            "payload_abi": int,
            "created_at": int,
            "last_used": int,
            "payload_bytes": int,
            "text_bytes": int,
            "text_offset": int,
        },
        pk="name",
        not_null={"size", "modified_ns", "inode"},
    )
    events = db.table("events").create(
        {"id": int, "time": float, "kind": str, "file": str, "tokens": int, "size": int, "detail": str},
        pk="id",
        not_null={"time", "kind", "detail"},
    )
    events.create_index(["kind"], "events_by_kind")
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


@migrations()
def add_usage_and_waits(db: Database) -> None:
    db.table("usage").create({"block": int, "sums": str}, pk="block")
    db.execute("ALTER TABLE timeline ADD COLUMN wait_seconds REAL DEFAULT 0")
