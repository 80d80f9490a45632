"""The daemon beside the simulated server's late era."""

import json
import urllib.error
import urllib.request

import pytest

from ds4ctl.demo.repository import write_model
from tests.support.captures import DATA
from tests.support.node import Node
from tests.support.soak import variants
from tests.support.waiting import until

pytestmark = pytest.mark.slow
TOOLS = DATA / "late/requests/tools.json"


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path, era="late")
    yield node
    node.close()


def post(url, body):
    with urllib.request.urlopen(f"{url}/v1/chat/completions", body, timeout=60) as reply:
        return reply.read()


@pytest.mark.soak
def test_a_refusal_fails_and_a_silent_sweep_does_not(node, tmp_path):
    write_model(model := tmp_path / "v41.gguf", architecture="deepseek41")
    node.set("server.model", model)
    node.set("server.stall_seconds", 2)
    node.set("server.env", {"DS4_SIM_PREFILL_TPS": "200", "DS4_SIM_KEEP_ALIVE_SECONDS": "0.1"})
    assert "V4.1 requires Metal" in node.run("up", expect=1).stderr
    assert node.until_state("failed")["failure"]["cause"] == "refused"

    node.set("build.backend", "cuda")
    node.run("start")
    server = node.server()
    body = json.dumps(
        {"stream": True, "max_tokens": 1, "messages": [{"role": "user", "content": "x" * 4000}]}
    )
    reply = post(server["url"], body.encode())
    assert reply.startswith(b": prefill") and reply.endswith(b"[DONE]\n\n")
    assert node.server()["pid"] == server["pid"]
    [rank] = node.json("route", TOOLS)
    assert rank["estimate"] and "cannot render" in rank["explanation"]


@pytest.mark.parametrize("proxy", variants(True, False))
def test_bytes_through_the_proxy_are_progress_where_the_kernel_counts_none(node, proxy):
    node.env |= {"PYTHONPATH": str(DATA.parent / "support/mac"), "DS4CTL_TEST_QUIRKS": "no-socket-counters"}
    write_model(node.model, architecture="deepseek41")
    node.set("build.backend", "cuda")
    node.set("proxy.enabled", proxy)
    node.set("server.stall_seconds", 2)
    node.set("server.env", {"DS4_SIM_PREFILL_TPS": "200", "DS4_SIM_KEEP_ALIVE_SECONDS": "0.1"})
    server = node.up()
    body = {"stream": True, "max_tokens": 1, "messages": [{"role": "user", "content": "x" * 4000}]}
    is_whole = post(server["url"], json.dumps(body).encode()).endswith(b"[DONE]\n\n")
    # Without the proxy nothing tells this sweep from a hang, which shows that the log was silent.
    has_stalled = any("stalled" in event["reason"] for event in node.events("server"))
    assert (is_whole, has_stalled) == (proxy, not proxy)


def test_routing_reads_the_late_preamble(node):
    node.set("server.args", ["--kv-cache-min-tokens", "16"])
    post(node.up()["url"], TOOLS.read_bytes())
    until(lambda: node.json("route", TOOLS)[0]["reusable_tokens"] >= 16)
