"""index.db keeps the form that 0.1.0 gave it. The JSON file has the tables and a state of that release."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from ds4ctl.cache.event_builder import BuilderState, EventBuilder
from ds4ctl.cache.log_follower import LogPlace
from ds4ctl.ledger.writer import LedgerWriter

RELEASED = json.loads((Path(__file__).parent / "database-0.1.0.json").read_text())


def schema_of(connection):
    def ask(query, *values):
        return connection.execute(query, values).fetchall()

    return {
        table: (
            ask("SELECT * FROM pragma_table_info(?)", table),
            sorted(
                (name, unique, partial, ask("SELECT * FROM pragma_index_xinfo(?)", name))
                for _, name, unique, _, partial in ask("SELECT * FROM pragma_index_list(?)", table)
            ),
        )
        for table in ("state", "files", "events", "timeline")
    }


def test_the_migrations_create_the_released_tables_and_only_add_to_them():
    with closing(sqlite3.connect(":memory:")) as released, closing(LedgerWriter(None)) as writer:
        released.executescript(";".join(RELEASED["schema"]))
        released.execute("ALTER TABLE timeline ADD COLUMN wait_seconds REAL DEFAULT 0")
        assert schema_of(writer.db.conn) == schema_of(released)


def test_a_released_state_is_read_whole_and_saved_under_the_same_keys():
    released = RELEASED["state"]
    builder = EventBuilder.from_state(msgspec.convert(released["chronicle"], BuilderState, str_keys=True))
    saved = json.loads(json.dumps(msgspec.to_builtins(builder.state())))
    del saved["replies"]  # This part was added after that release.
    for request in saved["requests"]["open"]:
        added = ("request_id", "client", "conversation", "wait_seconds", "client_left", "is_cancelled")
        assert not any(request.pop(name) for name in added)
    assert saved == released["chronicle"]
    assert json.loads(msgspec.json.encode(msgspec.convert(released["log"], LogPlace))) == released["log"]
