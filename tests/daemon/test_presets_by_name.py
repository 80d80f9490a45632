"""Requests that name a preset. tests/proxy/test_queue.py has the order in which they are served."""

import json

import pytest

from ds4ctl.demo.repository import add_commit, write_model
from tests.support.proxied import fetch, in_background, reload_with
from tests.support.waiting import until


def ask_for(node, model):
    """The prompt is too long for any preset, so the refusal shows whose context answered."""
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "word " * 2000}]})
    status, reply = fetch(node.port, "/v1/chat/completions", body)
    error = json.loads(reply)["error"]
    return error["n_ctx"] if status == 400 else error["message"]


def test_requests_get_the_preset_that_they_name_and_the_config_stays(node):
    write_model(other := node.folder / "other.gguf", seed=1)
    node.set("server.ctx", 400)
    node.set("presets.a.ctx", 500)
    node.set("presets.b.ctx", 600)
    node.set("presets.b.model", other)
    node.set("presets.gone.model", node.folder / "gone.gguf")
    node.up()
    config = node.home.config.read_bytes()
    assert {"a", "b"} <= {model["id"] for model in json.loads(fetch(node.port, "/v1/models")[1])["data"]}
    assert ask_for(node, "A") == 400

    node.set_faults("hold-load")
    asks = [in_background(ask_for, node, name) for name in "ab" * 6]
    until(lambda: len(node.status()["waiting"]) == 12, "all to wait")
    node.set_faults()
    assert [ask.result() for ask in asks] == [500, 600] * 6
    assert len(node.logs()) == 3
    loaded = node.server()
    assert ask_for(node, "any other name") == loaded["ctx"] == {"a": 500, "b": 600}[loaded["preset"]]

    assert [preset["name"] for preset in node.json("use") if preset["in_use"]] == [loaded["preset"]]
    assert "gone.gguf does not exist" in ask_for(node, "gone")
    assert node.server()["pid"] == loaded["pid"]
    assert node.home.config.read_bytes() == config

    reload_with(node, proxy__idle_unload_seconds=0.2)
    node.until_state("sleeping")
    assert node.server()["preset"] is None
    assert (ask_for(node, "b"), len(node.logs())) == (600, 4)


@pytest.mark.soak
def test_a_preset_that_a_request_loaded_outlasts_the_daemon_and_hides_no_bad_change(node):
    def load_other():
        body = json.dumps({"model": "other", "messages": [{"role": "user", "content": "Hi"}]})
        return fetch(node.port, "/v1/chat/completions", body)

    write_model(other := node.folder / "other.gguf", seed=1)
    node.set("presets.other.model", other)
    node.up()
    assert load_other()[0] == 200
    pid = node.server()["pid"]
    node.run("restart", "--daemon")
    assert (node.server()["pid"], node.server()["preset"], node.server()["pending"]) == (pid, "other", [])

    add_commit(node.repo, "Writes nonsense", fault="nonsense")
    node.run("update", expect=1)
    assert "bad" in [build["verdict"] for build in node.json("builds")]

    assert load_other()[0] == 200
    assert "would not start" in node.run("config", "set", "server.args", "--bogus", expect=2).stderr
    until(lambda: node.server()["preset"] is None and node.server()["healthy"], "the last good setup")
    status, reply = load_other()
    assert status == 503 and "server.args" in reply
