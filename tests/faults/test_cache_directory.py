"""Things in the cache directory that no server put there, under a budget that makes the governor delete."""

import os
import struct

import psutil
import pytest

from ds4ctl.units import GIB, MIB
from tests.support.checkpoints import write_checkpoint
from tests.support.drill import OBEYING_MODES, confined
from tests.support.waiting import until

TEXT_LENGTH_AT = 48


def claim_text(path, length):
    with open(path, "r+b") as file:
        file.seek(TEXT_LENGTH_AT)
        file.write(struct.pack("<I", length))
    return path


@pytest.mark.soak
@confined(OBEYING_MODES, "setpriv, to give up root's right to read anything")
def test_odd_entries_are_named_and_never_followed_or_deleted(node, drill, tmp_path):
    for key, value in {"budget": "1 GiB", "guard_seconds": "0", "policy": "server"}.items():
        node.set(f"cache.{key}", value)
    pid, cache = drill.up(), drill.cache
    daemon = psutil.Process(node.call("ping"))
    memory = daemon.memory_info().rss
    outside = write_checkpoint(tmp_path, "a checkpoint that lives elsewhere", created=1)
    (link := cache / outside.name).symlink_to(outside)
    (loop := cache / f"{'1' * 40}.kv").symlink_to(loop)
    (unreadable := write_checkpoint(cache, "unreadable", created=1)).chmod(0)
    short = claim_text(write_checkpoint(cache, "claims a text that it lacks", created=1), 4 * GIB - 1)
    huge = claim_text(write_checkpoint(cache, "claims a text that it has", created=1), 4 * GIB - 1)
    os.truncate(huge, 4 * GIB + MIB)
    os.mkfifo(fifo := cache / f"{'2' * 40}.kv")
    drill.protect(outside, link, loop, unreadable, fifo)

    problems = {entry["name"]: entry["problem"] for entry in node.json("cache", "verify")["problems"]}
    assert problems == {
        "notes.txt": "foreign",
        link.name: "link",
        loop.name: "link",
        unreadable.name: "unreadable",
        short.name: "truncated",
        huge.name: "text-too-long",
        fifo.name: "special",
    }
    message = node.run("cache", "show", huge.name, "--show-text", expect=1).stderr
    node.set("cache.policy", "lineage")
    node.call("reload")
    until(lambda: not huge.exists(), "the governor to get back within its budget")
    assert [event["file"] for event in node.events("deletion")] == [huge.name]
    assert daemon.memory_info().rss - memory < 25 * MIB
    drill.check(message, "bytes of text; the limit is", pid)
