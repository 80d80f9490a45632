import asyncio
import os
import time
from contextlib import aclosing

import pytest

from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.server.logs import run_logs
from ds4ctl.tui.feeds.standalone import StandaloneFeed
from tests.support import guard_scenario
from tests.support.checkpoints import MIB, write_checkpoint
from tests.support.node import Node
from tests.support.proxied import in_background
from tests.support.soak import variants
from tests.support.waiting import until


def start(node, **settings):
    cache = node.folder / "kv"
    cache.mkdir(exist_ok=True)
    for key, value in {"dir": str(cache), "budget": "256MiB", "guard_seconds": 0, **settings}.items():
        node.set(f"cache.{key}", value)
    node.up()
    return cache


def files(node):
    """A job runs after a round of the recording, so after two the governor has seen all that went before."""
    node.call("cache")
    return {file["name"]: file for file in node.call("cache")["files"]}


def events(node, kind):
    with open_ledger(node.home.database) as history:
        return history.events(kinds=[kind])


def keep_a_first_question(node, tokens=600):
    node.ask(tokens, seed="kept")
    (name,) = files(node)
    node.run("cache", "keep", name)
    return name


@pytest.mark.parametrize(
    ("policy", "overdraft", "back_to_back", "hits"),
    variants(("lineage", "0", False, 20), ("server", "0", True, 0), ("lineage", "1GiB", True, 20)),
)
def test_the_guard_scenario(node, policy, overdraft, back_to_back, hits):
    guard_scenario.prepare(node, policy, overdraft)
    node.up()
    files(node)
    assert guard_scenario.follow_up_hits(node.url, lambda: back_to_back or files(node)) == hits
    files(node)
    totals = node.status()["totals"]
    assert (bool(totals["evictions"]), bool(totals["deletions"])) == (policy == "server", policy == "lineage")
    assert len(events(node, "deletion")) == totals["deletions"]


def test_fresh_files_outstay_the_budget_until_the_timer_ends_it(node):
    start(node, budget="100MiB", overdraft="1GiB", guard_seconds=6)
    for seed in range(3):
        node.ask(1500, seed)
    created = {name: file["created_at"] for name, file in files(node).items()}
    (excursion,) = until(lambda: events(node, "excursion"), "the excursion to end")
    assert excursion.cause == "guard" and excursion.peak_bytes > 200 * MIB
    assert all(event.time >= created[event.file] + 6 for event in events(node, "deletion"))
    status = node.status()
    assert (status["cache"]["over_budget"], status["cache"]["excursions"]) == (False, 1)
    assert (status["totals"]["requests"], status["totals"]["evictions"]) == (3, 0)


def test_the_live_conversation_keeps_its_checkpoint_though_it_is_never_hit(node):
    cache = start(node, budget="512MiB")
    talk = Conversation(node.url)
    talk.say(filler(2500), max_tokens=5)
    ((name, file),) = files(node).items()
    for number in range(20):
        write_checkpoint(cache, f"other {number}", 2048, file["size"], created=time.time() - 600)
        assert talk.say("Go on", max_tokens=5).cached_tokens > 2500
    until(lambda: len(events(node, "deletion")) > 10, "the other files to go")
    assert (files(node)[name]["role"], files(node)[name]["hits"]) == ("live", 0)
    talk.messages[1]["content"] = "An edited reply"
    assert talk.say("And now?").cached_tokens == 2048


def test_a_shared_system_prompt_outlasts_its_conversations_and_does_not_merge_them(node):
    start(node, budget="1280MiB")
    system = filler(8000, "system")
    for number in range(12):
        reply = Conversation(node.url, system).say(filler(300, number), max_tokens=5)
        assert reply.cached_tokens == (8001 if number else 0)
        listed = files(node)
    roles = sorted(file["role"] for file in listed.values())
    assert set(roles) == {"live", "tip"} and roles.count("tip") >= 3
    assert events(node, "deletion") and not events(node, "eviction")


def test_the_file_of_a_request_that_queues_behind_the_proxy_outlasts_newer_ones(node):
    node.set("proxy.enabled", True)
    cache = start(node)
    talk = Conversation(node.url)
    talk.say(filler(1000), max_tokens=5)
    node.ask(10)
    # The prompt's checkpoint lacks only five tokens of the reply's, and still matches if that is rewritten.
    (needed,) = (name for name, file in files(node).items() if file["tokens"] == 1004)
    node.set_faults("hold")
    ahead = in_background(node.ask, 10, seed=2)
    until(lambda: node.status()["requests"], "the first request to start")
    queued = in_background(talk.say, "Go on")

    def is_spared():
        return files(node)[needed]["victim_rank"] == len(files(node))

    write_checkpoint(cache, "newer<｜Assistant｜>", 1500, 40 * MIB, hits=1)
    until(is_spared, "the governor to learn of the queue")
    for number in range(10):
        write_checkpoint(cache, f"{number}<｜Assistant｜>", 1500, 40 * MIB, hits=1)
    until(lambda: events(node, "deletion"), "the other files to go")
    node.set_faults()
    assert ahead.result() and queued.result().cached_tokens >= 1004


def test_a_small_cache_is_not_emptied(node):
    start(node, budget="64MiB")
    for seed in range(4):
        node.ask(1000, seed)
        assert files(node)


def test_a_kept_file_is_spared_and_returns_after_an_eviction_that_no_daemon_saw(node):
    cache = start(node)
    name = keep_a_first_question(node)
    for number in range(6):
        write_checkpoint(cache, f"{number}<｜Assistant｜>", 30_000, 40 * MIB, hits=1)
    until(lambda: events(node, "deletion"), "other files to go")
    assert files(node)[name]["kept"] and not events(node, "restored")
    node.kill_daemon()
    for seed in range(5):
        node.ask(1500, seed)
    assert not (cache / name).exists()
    node.start_daemon()
    (restored,) = until(lambda: events(node, "restored"), "it to be put back")
    assert (restored.file, restored.reason) == (name, "eviction")
    assert node.status()["cache"]["bytes"] <= 256 * MIB
    assert node.ask(600, seed="kept").cached_tokens == 604


@pytest.fixture
def consuming(isolated, tmp_path):
    node = Node(tmp_path, era="decay")
    node.set("server.args", ["--kv-cache-cold-max-tokens", "512"])
    yield node
    node.close()


@pytest.mark.parametrize("killed", [False, True])
def test_a_kept_file_returns_after_a_hit_consumed_it(consuming, killed):
    node, talk = consuming, Conversation(consuming.url)
    cache = start(node)
    talk.say(filler(1000), max_tokens=5)
    node.ask(10)
    (name,) = files(node)
    node.run("cache", "keep", name)
    if killed:
        node.kill_daemon()
    assert talk.say("Go on").cached_tokens == 1009
    if killed:
        assert not (cache / name).exists()
        node.start_daemon()
    (restored,) = until(lambda: events(node, "restored"), "it to be put back")
    assert restored.reason == "consumed" and (cache / name).exists()


@pytest.mark.parametrize("killed", variants(True, False))
@pytest.mark.parametrize("fate", variants("discarded", "replaced", "could not load"))
def test_a_file_that_the_server_rejects_is_released(node, fate, killed):
    cache = start(node)
    name = keep_a_first_question(node)
    text_bytes = files(node)[name]["text_bytes"]
    node.ask(10)
    if killed:
        node.kill_daemon()
    if fate == "discarded":
        node.set_faults("prefill-fails")
        with pytest.raises(OSError, match="500"):
            node.ask(600, seed="kept")
    else:
        with open(cache / name, "r+b") as file:
            # Another model's id, or a broken payload.
            os.pwrite(file.fileno(), b"\x01", 7 if fate == "replaced" else 52 + text_bytes)
        assert not node.ask(600, seed="kept").cached_tokens
    if killed:
        node.start_daemon()
    (released,) = until(lambda: events(node, "released"), "it to be released")
    assert released.file == name and fate in released.reason
    assert not any(file["kept"] for file in files(node).values()) and not events(node, "restored")
    assert (cache / name).exists() == (fate != "discarded")


def test_no_more_than_half_is_kept_and_a_prune_is_in_the_ledger(node):
    cache = start(node, policy="server")
    first, second = (write_checkpoint(cache, text, size=100 * MIB).name for text in "ab")
    node.run("cache", "keep", first)
    assert "more than half" in node.run("cache", "keep", second, expect=4).stderr
    assert node.json("cache", "prune", "--max-size", "0", "--yes")["bytes"] == 100 * MIB
    (deletion,) = events(node, "deletion")
    assert (deletion.file, deletion.by, deletion.reason) == (second, "operator", "size")


def test_the_policy_can_be_changed_while_the_server_runs(node):
    cache = start(node, policy="server")
    for number in range(10):
        write_checkpoint(cache, str(number), size=50 * MIB, created=1000 + number)
    assert len(files(node)) == 10
    node.run("config", "set", "cache.policy", "lineage")
    until(lambda: len(files(node)) == 4, "the governor to begin")
    assert min(file["created_at"] for file in files(node).values()) == 1006


def test_watching_deletes_nothing(node):
    cache = start(node)
    node.kill_daemon()
    paths = [write_checkpoint(cache, str(number), size=50 * MIB, created=1000) for number in range(10)]

    async def watch():
        source = StandaloneFeed(cache, run_logs(node.home.logs)[-1])
        async with aclosing(source.follow()) as reports:
            async for report in reports:
                if report.status.cache.over_budget:
                    return

    asyncio.run(asyncio.wait_for(watch(), 30))
    assert all(path.exists() for path in paths)
