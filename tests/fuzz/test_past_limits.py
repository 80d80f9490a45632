"""The limits that no other test goes past: input at each one is taken, and one more is not."""

import asyncio
import json
import os
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.simulation.workload import MOST_TOKENS, read_workload
from ds4ctl.cache.target import CacheTarget
from ds4ctl.control import client
from ds4ctl.control.messages import Ping
from ds4ctl.daemon import control_server
from ds4ctl.daemon.supervision import probe
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.pin.git import Git
from ds4ctl.pin.patches import patch
from ds4ctl.proxy import keys, reading
from ds4ctl.routing.vllm import index, tokens, wire
from ds4ctl.units import KIB, MIB
from tests.support.checkpoints import stamped
from tests.support.checkpoints import stored as store_line
from tests.support.command import ds4ctl
from tests.support.listeners import control_socket, exchange
from tests.support.repos import commit, head, make_repo
from tests.support.vllm import payload, stored
from tests.support.waiting import until

BLOCK = [1, 2, 3, 4]


@pytest.mark.parametrize("count", ["system", "prompt", "output", "kept", "shared"])
def test_a_workload_count(count):
    turn = {"t": 0, "conversation": "a", "system": 0, "prompt": 1, "output": 1, "kept": 0}
    assert read_workload([json.dumps(turn | {count: MOST_TOKENS})], "it")
    with pytest.raises(BadInput, match=f"{count} is .* up to 10,000,000"):
        read_workload([json.dumps(turn | {count: MOST_TOKENS + 1})], "it")


def decoded(*events):
    return [wire.event(raw) for raw in wire.batch(payload(*events)).events]


@pytest.mark.parametrize(
    ("limit", "read"),
    [
        (wire.MAX_ITEMS, lambda count: wire.batch(payload(*[None] * count))),
        (wire.MAX_ITEMS, lambda count: decoded(stored(BLOCK, block_hashes=[1] * count))),
        (wire.MAX_TOKENS, lambda count: decoded(stored(BLOCK, token_ids=[1] * count))),
        (wire.MAX_GROUPS, lambda count: decoded(stored(BLOCK, group=count - 1))),
        (index.MAX_TIERS, lambda count: indexed(*(stored(BLOCK, medium=f"tier{n}") for n in range(count)))),
    ],
    ids=["events", "blocks", "tokens", "groups", "tiers"],
)
def test_vllm_events(limit, read):
    assert read(limit) is not None
    with pytest.raises(wire.Malformed):
        read(limit + 1)


def indexed(*events):
    blocks = index.BlockIndex()
    for event in decoded(*events):
        list(blocks.applying(event))
    return blocks


def test_vllm_adapters():
    names = [f"adapter{n}" for n in range(index.MAX_ADAPTERS + 1)]
    blocks = indexed(*(stored(BLOCK, salt=name, lora_name=name, extra_keys=[[name]]) for name in names))
    last, further = (any(blocks.matching([*BLOCK, 5], name, None)) for name in names[-2:])
    assert (last, further) == (True, False)


def test_a_reply_from_tokenize():
    async def ask(size):
        async def answer(reader, writer):
            await reader.readuntil(b"}")
            with closing(writer), suppress(ConnectionError):
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + b'{"tokens": [7]}'.ljust(size))
                await writer.drain()

        async with await asyncio.start_server(answer, "127.0.0.1") as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            return await tokens.tokens_of(url, {"prompt": "x"}, "/v1/completions", 60)

    assert asyncio.run(ask(tokens.MAX_REPLY)) == [7]
    with pytest.raises(tokens.NoTokens, match="too large"):
        asyncio.run(ask(tokens.MAX_REPLY + 1))


class Talkative:
    """An operation that reports far more than the daemon may hold for a client."""

    def __init__(self):
        self.listeners, self.finished = set(), threading.Event()

    async def ping(self):
        for report in [*self.listeners] * 20_000:
            report("x" * KIB)
        self.finished.set()
        return 7


def beside_control_server(home, operations, work):
    async def serve():
        server = control_server.ControlServer(home.socket, operations, operations.listeners)
        await server.open()
        try:
            return await asyncio.to_thread(work)
        finally:
            await server.close()

    return asyncio.run(serve())


def test_a_control_client_that_falls_behind_misses_progress_and_gets_its_result(tmp_path, monkeypatch):
    home, operations, heard = Home(tmp_path), Talkative(), []

    def hear(line):
        operations.finished.wait()
        heard.append(line)

    assert beside_control_server(home, operations, lambda: client.call(home, Ping(), hear)) == 7
    assert 0.9 * MIB < len(heard) * KIB < 3 * MIB


def test_a_control_request_that_is_never_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(control_server, "_REQUEST_SECONDS", 0.2)
    home = Home(tmp_path)
    reply = beside_control_server(home, Talkative(), lambda: exchange(control_socket(home), b'{"operation":'))
    assert json.loads(reply)["error"]["code"] == BadInput.exit_code


def test_events_that_wait_for_a_locked_database(tmp_path, monkeypatch):
    monkeypatch.setattr("ds4ctl.ledger.store.MOST_UNSAVED", 3)
    database, log = tmp_path / "index.db", tmp_path / "server.log"
    log.touch()
    indexer = Indexer(database, lambda: [log], CacheTarget(tmp_path / "kv"))
    indexer.save()
    with closing(sqlite3.connect(database)) as other:
        other.execute("BEGIN IMMEDIATE")
        log.write_text(stamped(*(store_line(tokens=1000 + n) for n in range(5))))
        until(indexer.read_log)
        indexer.save()
        assert "locked" in indexer.problem
    indexer.close()
    with closing(Indexer(database, lambda: [log], CacheTarget(tmp_path / "kv"))) as reopened:
        assert [event.tokens for event in reopened.history.events(kinds=["store"])] == [1002, 1003, 1004]
        assert reopened.snapshot().totals.stores == 5


def test_a_key_file(tmp_path):
    (file := tmp_path / "key").write_text("k" * keys.LARGEST_KEY_FILE)
    assert len(keys.read_key(file)) == 4 * KIB
    file.write_text("k" * (keys.LARGEST_KEY_FILE + 1))
    with pytest.raises(BadInput, match="over 4 KiB"):
        keys.read_key(file)


def test_a_reply_to_a_probe_that_never_ends():
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        with closing(writer), suppress(ConnectionError):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(probe.LONGEST_REPLY + 1))
            await reader.read()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1") as server, asyncio.timeout(60):
            flags = ServerFlags.read(["--port", str(server.sockets[0].getsockname()[1])], Path())
            return await probe.request(flags, "/v1/models")

    assert asyncio.run(ask()) == (200, bytes(MIB))


def test_the_messages_that_are_digested():
    def digest(count):
        body = json.dumps({"messages": [{"role": "user", "content": "x"}] * count}).encode()
        return reading.read("/v1/chat/completions", body)

    assert digest(reading.MOST_MESSAGES) is not None
    assert digest(reading.MOST_MESSAGES + 1) is None


@pytest.mark.parametrize(
    ("limit", "files", "refusal"),
    [
        ("MOST_FILES", lambda count: {f"new{n}": "x" for n in range(count)}, "more than 3 files"),
        ("MOST_CONTENT_BYTES", lambda count: {"new": "x" * count}, "the limit for a patch"),
    ],
)
def test_what_a_patch_changes(tmp_path, monkeypatch, limit, files, refusal):
    monkeypatch.setattr(patch, limit, 3)
    repo = make_repo(tmp_path / "repo")
    git, base = Git(repo, Job(), os.environ), head(repo)
    assert patch.read_changes(git, base, commit(repo, "At the limit", files(3)), "it")
    with pytest.raises(BadInput, match=refusal):
        patch.read_changes(git, base, commit(repo, "Past it", files(4)), "it")


def test_a_name_to_pull():
    assert "over 1,024 characters" in ds4ctl("model", "pull", "x" * 1025, expect=2).stderr
