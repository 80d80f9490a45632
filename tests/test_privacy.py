"""No other user can read a prompt, and no output shows a password."""

import json
import os
import random
import stat

import pytest

from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.service.definition import define
from ds4ctl.text import without_passwords
from tests.support.checkpoints import write_checkpoint
from tests.support.command import ds4ctl
from tests.support.ports import free_port


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(*paths):
    return [path for path in paths if not path.is_symlink() and stat.S_IMODE(path.stat().st_mode) & 0o077]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://me:pw@host/x.", "see https://***@host/x."),
        ("https://ghp_token@host/x", "https://***@host/x"),
        ("socks5://:pw@[::1]:1080", "socks5://***@[::1]:1080"),
        ("http://me:two words@host", "http://***@host"),
        ("HTTP_PROXY=me:pw@host:3128", "HTTP_PROXY=***@host:3128"),
        ("http://host/x?a=1&access_token=pw&b=2", "http://host/x?a=1&access_token=***&b=2"),
    ],
)
def test_credentials_are_hidden(text, shown):
    assert without_passwords(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "git@host:me/ds4.git",
        "ssh://git@host:22/ds4",
        "http://127.0.0.1:8000/v1 asked by me@host",
        "http://host:8000/@scope/name",
        '{"url":"http://host:8000","patch":"pr/7@abc123"}',
    ],
)
def test_an_address_without_a_password_is_unchanged(text):
    assert without_passwords(text) == text


def test_any_password_is_hidden_and_json_stays_valid():
    chance = random.Random(0)
    for _ in range(2000):
        password = "Z".join(chance.choices("@/:#?%&=\\'\"[]é1", k=chance.randrange(1, 6)))
        url = f"{chance.choice(['http', 'https', 'ssh'])}://me:Z{password}Z@host/ds4"
        assert "Z" not in without_passwords(f"Cannot reach {url}: refused")
        document = json.loads(without_passwords(json.dumps({"repo": url, "next": "a@b"})))
        assert document["repo"].endswith("://***@host/ds4") and document["next"] == "a@b"


def test_all_that_a_node_writes_is_private_and_so_is_what_was_there(node):
    (cache := node.folder / "kv").mkdir()
    old, notes, trace = write_checkpoint(cache, "old"), cache / "notes.txt", node.folder / "trace"
    notes.touch()
    trace.touch()
    node.set("cache.dir", cache)
    node.set("server.args", ["--trace", str(trace)])
    node.up()
    node.ask(tokens=3000)
    node.run("down")
    assert set(cache.glob("*.kv")) > {old}
    assert open_to_others(cache, trace, *cache.rglob("*")) == [cache, notes]
    # The test wrote the config, and the simulated build sets its program's mode.
    assert {p.name for p in open_to_others(*node.home.state.rglob("*"))} <= {"config.toml", "ds4-server"}


def test_no_command_or_log_shows_a_password(node):
    url = f"http://me:hunter2@127.0.0.1:{free_port()}/ds4"
    node.up()
    printed = [node.run("config", "set", "server.env.MIRROR", url)]
    assert not open_to_others(node.home.config)
    node.set("source.repo", url)
    printed += [node.run("update", expect=1), node.run("config", "show"), node.run("status", "--json")]
    printed.append(node.run("config", "get", "source.repo", "--json"))
    printed += [node.run(*line.split()) for line in ("doctor", "doctor --markdown", "logs", "pin")]
    shown = "".join(each.stdout + each.stderr for each in printed)
    assert "http://***@127.0.0.1" in shown
    assert "hunter2" not in shown + node.home.daemon_log.read_text() + json.dumps(node.events())


@pytest.mark.parametrize("line", ['port = "{}"', "port = {}", 'args = "{}"'])
def test_a_value_that_is_cut_short_shows_no_part_of_a_password(tmp_path, line):
    (config := tmp_path / "config.toml").write_text(
        f"[server]\n{line.format('http://me:' + 'hunter2' * 30 + '@host')}\n"
    )
    with pytest.raises(BadInput, match=r"\*\*\*@host") as refusal:
        load_config(config)
    assert "hunter2" not in str(refusal.value)


def test_a_hub_address_that_cannot_be_parsed_shows_no_part_of_its_password():
    env = os.environ | {"HF_ENDPOINT": f"http://me:hunter2/x@127.0.0.1:{free_port()}", "HF_HUB_OFFLINE": "1"}
    errors = ds4ctl("model", "pull", "a/b/c.gguf", env=env, expect=2).stderr
    assert "HF_ENDPOINT" in errors and "hunter2" not in errors


def test_a_service_file_takes_no_password(tmp_path):
    with pytest.raises(BadInput, match=r"DS4_SUPPORT_REPO=https://\*\*\*@host"):
        define(Home(tmp_path), "systemd", True, {"DS4_SUPPORT_REPO": "https://me:hunter2@host/ds4"})
