"""Inputs that once got past a parser, to end in a traceback or a spike of memory."""

import json
import os
import tracemalloc

import pytest

from ds4ctl.build.history import BuildHistory
from ds4ctl.ds4 import kv, payload
from ds4ctl.files import LARGEST_JSON_FILE
from ds4ctl.server.state_file import SavedState
from tests.support.checkpoints import write_checkpoint
from tests.support.parsers import node_record


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (["restarts"], None),
        (["restarts"], float("nan")),
        (["run", "log"], 0),
        (["run", "log"], "\0"),
        (["run", "identity", "pid"], "self"),
        (["launch", "weights"], [1]),
        (["launch", "settings"], {}),
        (["launch", "settings", "server.port"], [None]),
        (["launch", "env"], []),
        (["launch", "build", "dir"], "\ud800"),
    ],
)
def test_a_record_with_one_wrong_field_is_damaged(tmp_path, place, value):
    holder = saved = json.loads(node_record(tmp_path).samples[0])
    path = tmp_path / "node.json"
    assert SavedState.load(path).problem is None
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    path.write_text(json.dumps(saved))
    record = SavedState.load(path)
    assert "damaged" in record.problem
    assert record.run is None


@pytest.mark.parametrize("field", [{"cache_owners": {"/kv": 1}}, {"replaced": {"a": []}}, {"confirmed": [0]}])
def test_a_book_with_one_wrong_entry_is_blank(tmp_path, field):
    (path := tmp_path / "builds.json").write_text(json.dumps({"current": "a", **field}))
    assert BuildHistory.read(path) == BuildHistory()


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("[" * 100_000),
        lambda path: path.write_text('{"current": "a"}'.ljust(LARGEST_JSON_FILE + 1)),
        os.mkfifo,
    ],
    ids=["deep", "large", "fifo"],
)
def test_a_state_file_past_the_limits(tmp_path, make):
    make(path := tmp_path / "state.json")
    assert "damaged" in SavedState.load(path).problem
    assert BuildHistory.read(path) == BuildHistory()


def test_a_header_that_claims_millions_of_tokens_costs_no_memory(tmp_path):
    path = write_checkpoint(tmp_path, "text", tokens=2**26, size=2000).rename(tmp_path / f"{'0' * 40}.kv")
    file = kv.inspect(str(tmp_path), path.name, path.stat())
    tracemalloc.start()
    try:
        assert payload.verify(tmp_path, file) == "text-does-not-match-name"
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
