import json
import time

import pytest

from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.server.logs import run_logs
from tests.support.command import ds4ctl, ds4ctl_json
from tests.support.gateway import Cluster, post
from tests.support.sshd import running_sshd
from tests.support.vllm import StandInVllm
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, "far") as made:
        made.up()
        made.until_healthy()
        yield made


def route(node, request):
    return ds4ctl_json("route", "-", input=json.dumps(request), env=node.env)


def test_route_finds_a_checkpoint_with_and_without_daemons(cluster):
    local, far = cluster.nodes.values()
    talk = Conversation(far.url)
    talk.say("a secret " + filler(2000))
    far.ask(seed=1)
    # Longer than a line of the control socket.
    messages = [*talk.messages, {"role": "user", "content": "Go on"}]
    request = {"model": "deepseek-chat", "messages": messages, "user": "x" * 1_200_000}

    best = until(lambda: (first := route(local, request)[0])["reusable_tokens"] and first)
    assert (best["name"], best["estimate"], best["healthy"]) == ("far", False, True)
    assert "checkpoint" in best["explanation"]
    assert "secret" not in far.run("warmth").stdout
    assert route(local, request)[0] == best, "a dry run counts as no load"

    local.kill_daemon()
    assert route(local, request)[0] == best
    far.kill_daemon()
    text = ds4ctl("route", "-", input=json.dumps(request), env=local.env).stdout.splitlines()
    assert text[1].split()[:2] == ["far", f"{best['reusable_tokens']:,}"]
    assert "daemon is not running" in text[1]
    assert talk.say("Go on").cached_tokens == best["reusable_tokens"]


@pytest.mark.soak
def test_nodes_come_and_go(cluster, tmp_path):
    local, far = cluster.nodes.values()
    far.kill_daemon()
    until(lambda: cluster.health()["far"] is None)
    far.start_daemon()
    cluster.until_healthy()
    with StandInVllm() as vllm:
        local.set("nodes.gone.home", str(tmp_path / "nowhere"))
        local.set("nodes.gpu.vllm_events", vllm.settings().vllm_events)
        local.set("nodes.gpu.url", vllm.settings().url)
        local.call("reload")
        until(lambda: local.call("vllm")["gpu"]["connected"])
        ranks = route(local, {"messages": [{"role": "user", "content": "Hello"}]})
    assert {rank["name"]: rank["healthy"] for rank in ranks[:3]} == dict.fromkeys(
        ["local", "far", "gpu"], True
    )
    assert ranks[3]["name"] == "gone"
    assert "unreachable" in ranks[3]["explanation"]
    local.call("down")
    until(lambda: not local.processes(), "the streams to end with the daemon")


@pytest.mark.soak
def test_a_node_is_followed_over_ssh(tmp_path):
    with Cluster(tmp_path / "nodes", "far") as cluster, running_sshd(tmp_path / "ssh") as sshd:
        local, far = cluster.nodes.values()
        local.env["PATH"] = f"{sshd.bin}:{local.env['PATH']}"
        for name in ("far", "refusing"):
            local.set(f"nodes.{name}.ssh", name)
        cluster.up()
        until(lambda: cluster.health() == {"local": True, "far": True, "refusing": None})
        far.call("stop")
        until(lambda: cluster.health()["far"] is False)
        assert (sshd.folder / "sshd.log").read_text().count("Accepted publickey") == 1


@pytest.mark.soak
def test_the_scorer_learns_of_a_tool_call_from_the_log(cluster):
    far, scorer = cluster.nodes["far"], f"http://{cluster.listens['local']}"
    far.ask()
    result = {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1"}]}]}
    assert post(scorer, result, "/route") == (200, b"local\n")
    with run_logs(far.home.logs)[-1].open("a") as log:
        stamp = time.strftime("%m%d %H:%M:%S", time.gmtime())
        log.write(f"{stamp} ds4-server: tool calls ctx=0..9:9 n=1 raw_dsml=1 ids=[toolu_1] names=[read]\n")
    until(lambda: route(cluster.local, result)[0]["name"] == "far")
    assert post(scorer, result, "/route") == (200, b"far\n")
    assert post(scorer, b"/v1/messages many", "/route")[0] == 400


def test_a_lone_node_ranks_itself_and_bad_input_is_explained(node):
    assert [rank["name"] for rank in route(node, {"messages": []})] == ["local"]
    assert "not valid JSON" in ds4ctl("route", "-", input='{"messages": [', env=node.env, expect=2).stderr
    assert "Cannot read" in node.run("route", "absent.json", expect=2).stderr


def test_a_daemon_with_no_nodes_follows_none(node):
    node.up()
    assert node.call("vllm") == {}
