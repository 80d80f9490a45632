import json
import os
import subprocess
import time

import pytest

from tests.support.checkpoints import MIB, write_checkpoint
from tests.support.command import DS4CTL, ds4ctl, ds4ctl_json

DAY = 86400


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "kv").mkdir()
    return tmp_path / "kv"


def aged(folder, text, days):
    return write_checkpoint(folder, text, created=time.time() - days * DAY)


def pruned(folder, *args):
    return {
        row["name"]: row["reason"] for row in ds4ctl_json("cache", "prune", "--dir", folder, *args)["files"]
    }


def test_prune_by_age_asks_first(folder):
    old, new = aged(folder, "old", 9), aged(folder, "new", 1)
    command = ("cache", "prune", "--dir", folder, "--older-than", "7d")
    assert "Would delete 1" in ds4ctl(*command, "--dry-run").stdout
    assert "--yes" in ds4ctl(*command, input="", expect=2).stderr
    ds4ctl(*command, input="n\n", expect=4)
    assert old.exists()
    ds4ctl(*command, input="y\n")
    assert list(folder.iterdir()) == [new]


def test_what_changes_while_the_question_waits_is_judged_again(folder):
    gone, kept, used = (aged(folder, text, 9) for text in "abc")
    command = [*DS4CTL, "cache", "prune", "--dir", folder, "--older-than", "7d", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as prune:
        assert prune.stderr.read(14) == "Delete 3 files"
        ds4ctl("cache", "keep", "--dir", folder, kept.name[:8])
        aged(folder, "c", 0)
        answer = json.loads(prune.communicate("y\n")[0])
    assert [row["name"] for row in answer["files"]] == [gone.name]
    assert kept.exists() and used.exists()


def test_prune_dead_branches_then_by_size(folder):
    start = f"question<｜Assistant｜>{'x' * 20_000}"
    dead, tip = aged(folder, f"{start}left", 2), aged(folder, f"{start}taken", 1)
    idle = aged(folder, "other<｜Assistant｜>", 30)
    assert pruned(folder, "--dead", "--yes") == {dead.name: "dead-branch"}
    assert pruned(folder, "--max-size", "1MiB", "--yes") == {idle.name: "size"}
    assert list(folder.iterdir()) == [tip]


def test_prune_leaves_what_is_not_the_servers_to_lose(folder, tmp_path):
    agent, kept = aged(folder, "agent", 9), aged(folder, "kept", 9)
    with open(agent, "r+b") as file:
        os.pwrite(file.fileno(), b"\x06", 5)
    ds4ctl("cache", "keep", "--dir", folder, kept.name)
    link, foreign = folder / f"{'a' * 40}.kv", folder / f"{'b' * 40}.kv"
    link.symlink_to(aged(tmp_path, "outside", 9))
    foreign.write_text("Notes of someone's, under a checkpoint's name, and longer than a header.")
    backup, writing = folder / f"{'c' * 40}.kv.bak", folder / f"{'d' * 40}.kv.tmp.{os.getpid()}"
    backup.touch()
    writing.touch()
    before = set(folder.iterdir())
    truncated, abandoned = aged(folder, "truncated", 0), folder / f"{'e' * 40}.kv.tmp.999999999"
    os.truncate(truncated, 100)
    abandoned.touch()
    everything = ("--ignored", "--dead", "--older-than", "1s", "--max-size", "0", "--yes")
    assert pruned(folder, *everything) == {truncated.name: "ignored", abandoned.name: "ignored"}
    for path in (kept, link, foreign, backup, writing):
        ds4ctl("cache", "prune", "--dir", folder, "--yes", path.name, expect=4)
    assert set(folder.iterdir()) == before
    assert pruned(folder, agent.name, "--yes") == {agent.name: "named"}


def test_keep_lists_and_releases(folder):
    path = write_checkpoint(folder, "text")
    assert ds4ctl_json("cache", "keep", "--dir", folder, path.name[:6]) == [{"name": path.name, "size": MIB}]
    assert [(f["kept"], f["name"]) for f in ds4ctl_json("cache", "ls", "--dir", folder)] == [
        (True, path.name)
    ]
    assert ds4ctl_json("cache", "keep", "--dir", folder, "--release", path.name[:6]) == []
    assert list(folder.iterdir()) == [path]


@pytest.mark.parametrize("args", [(), ("--older-than", "soon"), ("--max-size", "-1"), ("nothing",)])
def test_bad_criteria_delete_nothing(folder, args):
    path = aged(folder, "text", 9)
    ds4ctl("cache", "prune", "--dir", folder, "--yes", *args, expect=2)
    assert path.exists()
