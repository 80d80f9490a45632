"""`ds4ctl use` on a running node."""

import pytest

from ds4ctl.config.load import load_config
from ds4ctl.demo.repository import write_model
from tests.support.terminal import on_a_terminal


def named_preset(node):
    return load_config(node.home.config).server.preset


def add_presets(node):
    other = node.folder / "other.gguf"
    write_model(other, seed=1)
    node.set("presets.first.ctx", 50_000)
    node.set("presets.second.model", other)
    node.set("presets.second.ctx", 20_000)
    node.set("server.preset", "first")


def test_a_switch_is_verified_falls_back_and_finds_the_cache_warm(node):
    add_presets(node)
    node.set("proxy.enabled", True)
    node.set("presets.gone.model", node.folder / "gone.gguf")
    node.set("presets.same.ctx", 50_000)
    (node.folder / "crashes").write_text("crash-on-request")
    node.set("presets.broken.env.DS4_SIM_FAULTS", str(node.folder / "crashes"))
    pid = node.up()["pid"]
    node.ask(tokens=2000)

    refusal = node.run("use", "gone", expect=1).stderr
    assert "would not start" in refusal and "config set presets.gone.model FILE" in refusal
    assert node.call("use", preset="same")["server"]["pid"] == pid
    assert named_preset(node) == "same"

    assert node.run("use", "second").stdout == "Serving the preset second (other.gguf).\n"
    server = node.server()
    assert (named_preset(node), server["preset"], server["ctx"]) == ("second", "second", 20_000)
    assert (server["model"]["name"], server["model"]["family"]) == ("other.gguf", "deepseek-v4")
    assert [(e["model"], e["preset"]) for e in node.events("server") if e["state"] == "serving"] == [
        ("model.gguf", "first"),
        ("other.gguf", "second"),
    ]

    assert "back on the preset second (other.gguf)" in node.run("use", "broken", expect=1).stderr
    assert (node.server()["state"], named_preset(node)) == ("serving", "second")

    stats = node.json("cache", "stats")
    [other] = stats["other_dirs"]
    assert (stats["model"], stats["preset"]) == ("other.gguf", "second")
    assert (other["model"], other["used"], other["presets"][0]) == ("model.gguf", True, "first")

    node.call("use", preset="first")
    node.ask(tokens=2000)
    assert node.status()["totals"]["disk_hits"] == 1


@pytest.mark.soak
def test_a_daemon_that_dies_in_a_switch_leaves_the_old_preset_in_force(node):
    add_presets(node)
    (node.folder / "hangs").write_text("hang")
    node.set("presets.second.env.DS4_SIM_FAULTS", str(node.folder / "hangs"))
    node.set_timings(stop_timeout=0.5)
    old = node.up()["pid"]
    command = node.spawn("use", "second")
    trial = node.until_state("serving", other_than=old)["pid"]
    node.kill_daemon()
    assert command.wait() != 0
    assert named_preset(node) == "first"

    node.start_daemon()
    node.until_state("serving", other_than=trial)
    node.ask()


@pytest.mark.soak
def test_use_takes_a_file_a_model_and_default_and_says_what_that_costs(node, monkeypatch):
    models = node.folder / "models"
    write_model(models / "Other Model.gguf", seed=1)
    write_model(models / "qwen.gguf", architecture="qwen4exp")
    node.env["DS4_GGUF_DIR"] = str(models)
    node.set("presets.small.ctx", 50_000)
    pid = node.up()["pid"]
    node.ask(2000)
    assert "does not run on the cpu backend" in node.run("use", "qwen.gguf", expect=1).stderr
    assert "model pull ds4f-q2" in node.run("use", "ds4f-q2", expect=2).stderr
    assert "The presets are small" in node.run("use", "typo", expect=2).stderr
    assert (node.server()["pid"], list(load_config(node.home.config).presets)) == (pid, ["small"])

    assert node.json("use", models / "Other Model.gguf")["name"] == named_preset(node) == "Other-Model"
    assert node.server()["model"]["name"] == "Other Model.gguf"
    assert node.run("use", "default").stdout == "Serving model.gguf.\n"
    assert (named_preset(node), node.server()["preset"]) == (None, None)

    for name, value in node.env.items():
        monkeypatch.setenv(name, value)
    assert "unusable" in on_a_terminal("n\n", "use", "small", expect=4)
    assert node.server()["ctx"] == 100_000
    assert "still assume 100,000" in node.run("use", "small").stderr
