"""A changed setting is refused or taken back. test_loop.py has every kind of change and fault."""

import pytest

from ds4ctl.config.load import load_config
from ds4ctl.demo.repository import add_commit
from ds4ctl.errors import BadInput
from ds4ctl.server.last_good_config import config_for_start, keep_copy
from ds4ctl.server.setup import Setup
from tests.support.model_node import build
from tests.support.proxied import ask_and_be_held, fetch, reload_with, until_draining
from tests.support.waiting import until


def fail_with(node, fault):
    """Returns the settings with which the server has this fault."""
    (node.folder / fault).write_text(fault)
    return {"server__env": {"DS4_SIM_FAULTS": str(node.folder / fault)}}


def warnings(node):
    return "\n".join(node.status()["warnings"])


def reboot(node):
    pids = [node.call("ping"), node.status()["proxy"]["pid"], *node.server_pids()]
    for pid in pids:
        node.kill(pid)


def test_a_setting_that_fails_is_taken_back_with_a_request_held_and_stays_so_after_a_reboot(node):
    node.up()
    node.set_faults("hold")
    running = node.ask_in_background()
    reload_with(node, **fail_with(node, "error-on-request"))
    until_draining(node)
    held = ask_and_be_held(node)
    node.set_faults()
    assert running.result().text and held.result().text
    assert "server.env" in until(lambda: warnings(node)) and "HTTP 500" in warnings(node)
    assert (node.server()["healthy"], len(node.logs())) == (True, 3)
    (failed,) = [check for check in node.json("doctor")["checks"] if not check["ok"]]
    assert "taken back" in failed["detail"] and "server.env" in failed["detail"]

    (node.folder / "key").write_text("k" * 32)
    node.set("proxy.api_key_file", node.folder / "key")
    reboot(node)
    assert "HTTP 500" in node.run("up").stderr
    assert (fetch(node.port, "/v1/models")[0], len(node.logs())) == (401, 4)

    node.set("server.env", {})
    node.call("reload")
    until(lambda: "HTTP 500" not in warnings(node))
    assert len(node.logs()) == 4


@pytest.mark.soak
def test_a_wake_survives_settings_that_fail_a_misspelt_key_and_a_dead_daemon(node):
    node.set_timings(disk_timeout=1)
    node.up()
    reload_with(node, proxy__idle_unload_seconds=0.2)
    node.until_state("sleeping")
    moved = node.model.rename(node.folder / "moved.gguf")
    until(lambda: "could not wake" in warnings(node) and not node.server()["healthy"])
    moved.rename(node.model)
    until(lambda: node.server()["healthy"])

    reload_with(node, **fail_with(node, "crash-on-start"))
    assert node.ask().text
    assert "SIGABRT" in until(lambda: warnings(node))

    node.until_state("sleeping")
    node.home.config.write_text(node.home.config.read_text() + "[cache]\nbudgett = 1\n")
    node.kill_daemon()
    assert node.ask(seed=1).text


def test_after_a_reboot_a_model_that_is_missing_gives_way_to_the_one_that_worked(node):
    node.up()
    node.run("config", "set", "server.model", "typo.gguf", expect=2)
    reboot(node)
    assert "typo.gguf does not exist" in node.run("up").stderr
    assert node.server()["model"]["name"] == "model.gguf"


def test_a_config_that_cannot_be_written_stops_nothing(node):
    node.set("presets.small.ctx", 50_000)
    pid = node.up()["pid"]
    add_commit(node.repo, "Second")
    # Unlike a folder's permissions, a name with no room for a temporary file's also stops root.
    elsewhere = node.home.config.rename(node.folder / ("c" * 250))
    node.home.config.symlink_to(elsewhere)
    for command in (["update"], ["use", "small"]):
        assert "Cannot write" in node.run(*command, expect=1).stderr
    assert (node.server()["pid"], node.pin, len(node.logs())) == (pid, node.first_commit, 1)
    node.call("stop")
    node.run("build")


def test_restart_now_cuts_a_reply(node):
    node.set_timings(stop_timeout=0.5)
    pid = node.up()["pid"]
    node.set_faults("hang")
    node.ask_in_background()
    assert node.json("restart", "--now")["server"]["pid"] != pid


GOOD = '[server]\nmodel = "m.gguf"\nhost = "0.0.0.0"\nargs = ["--host", "0.0.0.0", "-t", "4"]\n'


def test_going_back_keeps_the_new_address(node):
    node.home.config.write_text(GOOD)
    old = Setup.of(load_config(node.home.config), build("old"))
    node.home.config.write_text('[server]\nmodel = "other.gguf"\nargs = ["--port", "9"]\n')
    server = old.on(load_config(node.home.config)).server
    assert (server.model.name, server.host, server.args) == (
        "m.gguf",
        "127.0.0.1",
        ("-t", "4", "--port", "9"),
    )


@pytest.mark.parametrize(
    ("edit", "starts"),
    [
        ('ctxx = 1\n[proxy]\napi_key_file = "key"\n', True),
        ('[proxy]\napi_key_fle = "key"\n', False),
        ('[proxi]\napi_key_file = "key"\n', False),
        ('api_key_file = "key"\n', False),
        ('[proxy\napi_key_file = "key"\n', False),
    ],
)
def test_the_last_good_config_never_drops_a_key(node, edit, starts):
    node.home.config.write_text(GOOD)
    keep_copy(node.home, load_config(node.home.config))
    node.home.config.write_text(GOOD + edit)
    if starts:
        assert config_for_start(node.home)[0].proxy.api_key_file.name == "key"
    with pytest.raises(BadInput):
        config_for_start(node.home, is_attended=starts)
