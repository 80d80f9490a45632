"""The questions that a new build is asked, and what becomes of the cache meanwhile."""

import asyncio
import json
import re

import psutil
import pytest

from ds4ctl.daemon.updates.questions import PREFILL_SECONDS, Question, Reply, affordable_tokens, ask_all
from ds4ctl.demo.repository import add_commit
from ds4ctl.demo.traffic import Conversation, filler
from tests.support.proxied import in_background
from tests.support.waiting import until


def cache(node):
    """Each checkpoint's path in its cache directory. There is always at least one."""
    names = {
        "/".join(path.relative_to(node.home.caches).parts[1:]) for path in node.home.caches.rglob("*.kv")
    }
    assert names
    return names


def verdict(node, commit):
    return next(build["verdict"] for build in node.json("builds") if build["commit"] == commit)


def test_wrong_builds_are_taken_back_and_a_full_cache_loses_and_gains_nothing(node):
    node.set("cache.budget", "128MiB")
    node.set("cache.policy", "server")
    node.up()
    for seed in range(4):
        talk = Conversation(node.url)
        talk.say(filler(1500, seed), max_tokens=5)
    node.call("restart")
    before = cache(node)
    assert len(before) > 1
    nonsense = add_commit(node.repo, "Write nonsense", fault="nonsense")
    refusal = node.run("update", expect=1).stderr
    assert f"twice it failed to {Question.RECALL}, and to {Question.TOOL}" in refusal
    restore = add_commit(node.repo, "Break the restore", fault="bad-restore")
    assert f"twice it failed to {Question.RESTORE}\n" in node.run("update", expect=1).stderr
    assert (verdict(node, nonsense), verdict(node, restore)) == ("bad", "bad")
    assert (node.server()["commit"], cache(node)) == (node.first_commit, before)

    good = add_commit(node.repo, "Mend it")
    assert "Checking the answers" in node.run("update").stderr
    assert "kv cache hit" in node.logs()[-1] and "prefill chunk 4096/" in node.logs()[-1]
    node.call("restart")
    assert (verdict(node, good), cache(node)) == ("verified", before)
    assert talk.say("Go on.").cached_tokens and node.status()["cache"]["entries"]
    node.run("pin", nonsense, "--skip-answer-check")


@pytest.mark.soak
def test_a_model_that_fails_with_the_old_build_too_blocks_nothing(node):
    node.set_faults("nonsense")
    node.up()
    for loads in (4, 5):
        newer = add_commit(node.repo, "Newer")
        node.run("update")
        assert (node.server()["commit"], len(node.logs())) == (newer, loads)


@pytest.mark.soak
def test_a_daemon_that_dies_in_the_check_costs_no_checkpoint(node):
    node.env["DS4_SIM_DECODE_TPS"] = "10"
    node.up()
    node.ask(1500)
    node.call("restart")
    before = cache(node)
    add_commit(node.repo, "Newer")
    node.spawn("update")
    until(lambda: len(node.logs()) == 3 and "reason=cold" in node.logs()[-1])
    node.kill_daemon()
    assert node.up()["commit"] == node.pin == node.first_commit
    assert cache(node) == before


@pytest.mark.soak
def test_what_a_bad_build_saved_for_a_client_is_set_aside(node):
    node.set("proxy.enabled", False)
    node.up()
    add_commit(node.repo, "Write nonsense", fault="nonsense")
    node.set_faults("hold")
    update = node.spawn("update")
    until(lambda: len(node.logs()) == 2 and "prompt start" in node.logs()[1], timeout=60)
    reply = in_background(node.ask, 1500)
    until(lambda: len(psutil.Process(node.server()["pid"]).net_connections()) > 2, "the client to connect")
    node.set_faults()
    assert reply.result().text and update.wait() == 1
    assert all("/" in name for name in cache(node))
    assert node.json("cache", "stats")["other_dirs"]


@pytest.mark.soak
def test_a_rollback_leaves_no_checkpoint_that_its_build_cannot_load(node):
    node.up()
    node.ask(1500, seed=1)
    add_commit(node.repo, "Change the payload", fault="new-payload")
    node.run("update")
    node.ask(1500, seed=2)
    node.run("rollback")
    assert [bool(node.ask(1500, seed).cached_tokens) for seed in (1, 2)] == [True, False]
    assert "load failed" not in node.logs()[-1]
    node.run("rollback")
    assert not any("/" in name for name in cache(node))


@pytest.mark.parametrize(
    ("overhead", "speed", "least", "most"),
    [(0.2, 400, 4352, 4352), (0.2, 100, 1200, 2000), (0, 10, 150, 200), (3, 80, 150, 1600), (0, 0.3, 0, 0)],
)
def test_the_prompt_is_as_long_as_the_machine_can_prefill_in_its_time(overhead, speed, least, most):
    now = 0

    async def ask(body):
        nonlocal now
        now += overhead + (len(body["messages"][0]["content"].split()) + 5) / speed
        return Reply()

    assert least <= asyncio.run(affordable_tokens(ask, 4352, lambda: now)) <= most
    assert now <= PREFILL_SECONDS * 1.1


@pytest.mark.parametrize("wording", ["{}", "Sure! It is **{}**.", "{}?"])
def test_only_the_word_counts_and_a_reply_gives_no_later_one_away(wording):
    async def ask(body):
        word = re.search(r"first secret word is (\w+)", body["messages"][0]["content"])
        return Reply(wording.format(word[1].title()) if word else "", ("get_weather",))

    assert asyncio.run(ask_all(ask, 600, 1)) == {
        Question.RECALL: True,
        Question.TOOL: True,
        Question.RESTORE: False,
    }


@pytest.mark.parametrize("arguments", ["{", "1", None])
def test_a_call_whose_arguments_cannot_be_read_is_none(arguments):
    message = {"tool_calls": [{"function": {"name": "get_weather", "arguments": arguments}}]}
    assert Reply.read(json.dumps({"choices": [{"message": message}]}).encode()).calls == ()
