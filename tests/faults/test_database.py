"""index.db is damaged, locked or from a newer release."""

import random
import sqlite3
from contextlib import closing

import pytest

from tests.support.node import is_alive
from tests.support.soak import SEED, variants
from tests.support.waiting import until

PAGE = 4096


def leave_server(node):
    daemon = node.call("ping")
    node.call("detach")
    until(lambda: not is_alive(daemon))


@pytest.mark.parametrize("part", variants("header", "tables"))
def test_a_corrupt_database_is_set_aside_and_rebuilt(node, drill, part):
    pid = drill.up()
    leave_server(node)
    whole, spared = node.home.database.read_bytes(), PAGE * (part == "tables")
    node.home.database.write_bytes(whole[:spared] + random.Random(SEED).randbytes(len(whole) - spared))
    drill.ask()
    node.up()
    (notice,) = node.events("notice")
    (aside,) = node.home.state.glob("index.db.damaged-*[0-9]")
    assert str(aside) in notice["message"]
    drill.check(notice["message"], "was damaged", pid)
    assert node.status()["cache"]["entries"] == len(list(drill.cache.glob("*.kv"))) > 0


def test_a_database_that_is_locked_while_in_use(node, drill):
    pid = drill.up()
    with closing(sqlite3.connect(node.home.database)) as other:
        other.execute("BEGIN IMMEDIATE")
        drill.ask(2)
        message = drill.warning("index.db")
    drill.check(message, "locked", pid)


@pytest.mark.soak
def test_a_database_that_is_locked_at_start_is_caught_up_by_the_next_daemon(node, drill):
    drill.up()
    node.call("down")
    until(lambda: not node.processes())
    # What the logs no longer hold can come only from the database.
    (node.home.logs / "server-00000001.log").unlink()
    with closing(sqlite3.connect(node.home.database)) as other:
        other.execute("PRAGMA locking_mode = EXCLUSIVE")
        other.execute("BEGIN EXCLUSIVE")
        pid = node.up()["pid"]
        drill.ask(2)
        message = drill.warning("index.db")
    leave_server(node)
    node.up()
    drill.until_no_warning("index.db")
    drill.check(message, "locked", pid)


def test_a_database_from_a_newer_release_is_left_alone(node, drill):
    pid = drill.up()
    leave_server(node)
    with closing(sqlite3.connect(node.home.database)) as other, other:
        other.execute(
            "INSERT INTO _sqlite_migrations (migration_set, name, applied_at) VALUES ('ds4ctl', 'later', '')"
        )
    drill.protect(node.home.database)
    node.up()
    drill.check(drill.warning("index.db"), "from a newer ds4ctl", pid, ledger_from=None)
