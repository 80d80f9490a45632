"""`bench` with real processes. test_bench_decisions.py has its statistics and its plan."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ds4ctl.demo.repository import add_commit
from tests.support.proxied import fetch
from tests.support.waiting import until


def checkpoints(node):
    return {str(path.relative_to(node.home.caches)) for path in node.home.caches.rglob("*.kv")}


def commits_that_served(node):
    builds = {build["id"]: build["commit"] for build in node.json("builds")}
    return [builds[event["build"]] for event in node.events("request") if not event["is_verification"]]


@pytest.fixture
def slower(node):
    """A node that runs a much slower commit than its previous one, with a conversation in memory."""
    node.env |= {"DS4_SIM_PREFILL_TPS": "500000", "DS4_SIM_DECODE_TPS": "10000"}
    node.env |= {"DS4_SIM_SLOWER": "0.1", "DS4_SIM_NOISE": "0.05"}
    node.up()
    commit = add_commit(node.repo, "Slow down", fault="slower")
    node.run("update", "--skip-answer-check")
    node.ask(tokens=1200)
    return commit


def ask_while_the_other_runs(node):
    def runs():
        server = node.server()
        return (server["state"], server["commit"]) == ("serving", node.first_commit)

    until(runs, "the previous build to run", 120)
    return ThreadPoolExecutor(1).submit(node.ask, 100, 1)


def test_a_slower_build_is_found_and_remembered_at_no_cost_to_clients(node, slower):
    before = checkpoints(node)
    bench = node.spawn("bench", "--against", "previous", "--json")
    ask_while_the_other_runs(node).result(120)
    assert bench.poll() is None
    output, progress = bench.communicate(timeout=120)
    result = json.loads(output)
    ours, theirs = result["rows"]
    assert result["verdict"] == "slower" and ours["decode_speed"] < theirs["decode_speed"]
    assert all(1200 <= depth < 1300 for depth in result["depths"]) and result["minutes_saved_a_day"]
    assert f"{result['loads']} loads" in progress
    assert node.server()["commit"] == node.pin == slower
    assert commits_that_served(node) == [slower, slower]
    # The one new checkpoint is the conversation that was in memory.
    assert before < checkpoints(node) and len(checkpoints(node)) == len(before) + 1
    assert node.json("builds")[0]["decode_speed"] == ours["decode_speed"]
    node.run("rollback")
    assert "slower than" in node.json("update", "--check")["commits"][0]["slow"]


@pytest.mark.soak
@pytest.mark.parametrize("ending", ["ctrl-c", "killed", "replaced"])
@pytest.mark.parametrize("side", ["ours", "theirs"])
def test_it_ends_on_what_ran_before(node, slower, ending, side):
    node.ask(tokens=100, seed=2)
    before = checkpoints(node)
    bench = node.spawn("bench", "--against", "previous")
    if side == "theirs":
        until(lambda: node.server()["commit"] == node.first_commit, "the previous build to run", 120)
    node.set_faults("slow-decode")
    until(lambda: any(r["prompt_tokens"] > 1000 for r in node.status()["requests"]), "a long prompt", 120)
    client = ThreadPoolExecutor(1).submit(node.ask, 100, 1)
    until(lambda: node.status()["waiting"])
    if ending == "ctrl-c":
        bench.send_signal(signal.SIGINT)
    elif ending == "killed":
        node.kill_daemon()
    else:
        node.run("restart", "--daemon")
    client.result(120)
    assert bench.wait(60) != 0
    assert node.server()["commit"] == node.pin == slower
    assert set(commits_that_served(node)) == {slower}
    assert checkpoints(node) == before


@pytest.mark.soak
def test_a_rollback_waits_for_the_comparison(node, slower):
    bench = node.spawn("bench", "--against", "previous", "--json")
    until(lambda: node.server()["commit"] == node.first_commit, "the previous build to run", 120)
    assert "Waiting for" in node.run("rollback").stderr
    result = json.loads(bench.communicate(timeout=120)[0])
    assert (result["verdict"], result["loads"]) == ("slower", 16)
    assert node.server()["commit"] == node.pin == node.first_commit


@pytest.mark.soak
def test_alone_against_a_preset_and_with_nothing_to_compare(node):
    node.set("presets.small.ctx", 4096)
    pid = node.up()["pid"]
    result = node.json("bench")
    assert (result["verdict"], result["loads"], node.server()["pid"]) == (None, 0, pid)
    assert result["rows"][0]["prefill_speed"] and not checkpoints(node)
    assert "no previous build" in node.run("bench", "--against", "previous", expect=1).stderr
    assert "small" in node.run("bench", "--against", "smal", expect=2).stderr
    assert "--budget" in node.run("bench", "--budget", "soon", expect=2).stderr
    result = node.json("bench", "--against", "small")
    assert ([row["name"] for row in result["rows"]], result["loads"]) == (["default", "small"], 16)
    assert max(result["depths"]) < 4096 and node.server()["preset"] is None


def test_greetings_leave_no_checkpoint_however_low_the_minimum(node):
    node.set("server.args", ["--kv-cache-min-tokens", "2"])
    node.up()
    node.set("server.ctx", 9000)
    node.call("restart")
    node.run("bench")
    node.ask(tokens=100)
    (ours,) = [store["file"] for store in node.events("store") if store["tokens"] > 32 and store["file"]]
    until(lambda: {path.name for path in node.home.caches.rglob("*.kv")} == {ours})


@pytest.mark.soak
@pytest.mark.parametrize("name", ["small", "third"])
def test_a_request_for_a_preset_gets_that_preset_during_a_comparison(node, name):
    contexts = {"small": 4096, "third": 3000}
    for preset, ctx in contexts.items():
        node.set(f"presets.{preset}.ctx", ctx)
    node.up()
    bench = node.spawn("bench", "--against", "small", "--json")
    until(lambda: node.server()["preset"] == "small", "the other launch to run", 120)
    body = json.dumps({"model": name, "messages": [{"role": "user", "content": "word " * 9000}]})
    assert json.loads(fetch(node.port, "/v1/chat/completions", body)[1])["error"]["n_ctx"] == contexts[name]
    output, progress = bench.communicate(timeout=120)
    assert bench.returncode == 0, progress
    assert [row["name"] for row in json.loads(output)["rows"]] == ["default", "small"]
