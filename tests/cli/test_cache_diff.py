import shutil
from pathlib import Path

import pytest

from ds4ctl.cli.cache_diff import print_miss
from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.home import Home
from ds4ctl.queries.recent_misses import explain_recent_misses
from tests.support.checkpoints import write_checkpoint
from tests.support.command import ds4ctl, ds4ctl_json
from tests.support.waiting import until

OPENING = "<｜begin▁of▁sentence｜>Be brief. It is 10:1"


@pytest.fixture
def pair(tmp_path):
    (tmp_path / "kv").mkdir()
    texts = (f"{OPENING}{minute}.\x1b]0;title\x07<｜User｜>Hello" for minute in (1, 2))
    return [write_checkpoint(tmp_path / "kv", text) for text in texts]


def test_names_prefixes_paths_and_copies_give_the_same_answer(pair, tmp_path):
    a, b = pair
    copy = shutil.copy(b, tmp_path / "saved.kv")
    for arguments in (
        (a.name[:8], b.name, "--dir", a.parent),
        (a, copy),
        (a.parent / a.name[:8], "saved.kv"),
    ):
        found = ds4ctl_json("cache", "diff", *arguments, cwd=tmp_path)
        assert (found["a"], found["cause"], found["offset"]) == (a.name, "timestamp", len(OPENING.encode()))


def test_the_context_is_shown_without_escapes(pair):
    shown = ds4ctl("cache", "diff", *pair).stdout
    assert 'It is 10:1"' in shown and '"2.' in shown and "timestamp" in shown
    assert "\x1b" not in shown and "\x07" not in shown
    assert "identical" in ds4ctl("cache", "diff", pair[0], pair[0]).stdout


def test_bad_files_are_refused(pair, tmp_path):
    a, b = pair
    assert "starts with 'zz'" in ds4ctl("cache", "diff", a, "zz", "--dir", a.parent, expect=2).stderr
    assert "Cannot read" in ds4ctl("cache", "diff", a, tmp_path, expect=2).stderr
    b.write_bytes(b.read_bytes()[:60])
    assert "truncated" in ds4ctl("cache", "diff", a, b, expect=2).stderr


def test_a_home_without_history_has_no_misses(tmp_path):
    assert explain_recent_misses(Home(tmp_path / "home")) == []


def test_a_timestamped_conversation_is_explained_until_its_files_go(node, capsys):
    node.up()
    talk = Conversation(node.url, "-")
    for count, minute in enumerate((11, 12, 13), 1):
        talk.messages[0]["content"] = f"{filler(100)}\nNow: 2026-05-21 10:{minute}\n{filler(1200, 1)}"
        talk.say(filler(50, minute), max_tokens=5)
        # Files of one size are told apart by their times, and the simulated server can outrun that clock.
        until(lambda count=count: len(node.events("request")) == count, "the request to be recorded")
    until(lambda: all(event["file"] for event in node.events("store")), "the stores to be matched")

    misses = node.json("doctor", "--show-text")["misses"]
    assert [(miss["cause"], miss["a_after"][0], miss["b_after"][0]) for miss in misses] == [
        ("timestamp", "2", "3"),
        ("timestamp", "1", "2"),
    ]
    print_miss(explain_recent_misses(node.home)[0])
    assert "tokens not cached" in capsys.readouterr().out
    assert node.json("cache", "diff", misses[0]["a"][:10], misses[0]["b"][:10])["cause"] == "timestamp"

    for path in Path(node.status()["cache"]["dir"]).glob("*.kv"):
        path.unlink()
    print_miss(explain_recent_misses(node.home)[0])
    assert "gone from the disk" in capsys.readouterr().out
