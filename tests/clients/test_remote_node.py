"""`ds4ctl launch --url`. `make clients` tries it from a second network namespace."""

import json
import os
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ds4ctl.clients import remote_node
from ds4ctl.clients.remote_node import ask_for_model, base_url
from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput, Failed
from ds4ctl.proxy.web_guard import why_refused
from ds4ctl.server.addresses import network_urls
from tests.clients.test_launch import KEY, STAND_IN
from tests.support.command import ds4ctl
from tests.support.ports import free_port


@contextmanager
def answering(status, body):
    """A server for one request. With no status, the body is all that it sends."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n" % (status, len(body)) if status else b""

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(head + body)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.join()


def listing(*ids, **fields):
    return {"data": [{"id": name, "context_length": 4096, **fields} for name in ids]}


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("box", "http://box:8000"),
        ("http://box:9/v1/chat/completions", "http://box:9"),
        ("box.local:81", "http://box.local:81"),
        (" HTTP://10.0.0.2:8000/v1/\n", "http://10.0.0.2:8000"),
        ("https://[fd00::1]/ds4/v1", "https://[fd00::1]/ds4"),
    ],
)
def test_an_address_is_taken_as_people_write_it(typed, url):
    assert base_url(typed) == url


@pytest.mark.parametrize(
    "typed",
    ["", "ftp://box", "http://me:secret@box", "box:99999", "box:0", 'box/"', "box?a", "a..b", "[::::]"],
)
def test_anything_else_is_refused_unquoted(typed):
    with pytest.raises(BadInput, match="not the address") as refusal:
        base_url(typed)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "chosen"), [("DeepSeek V4 Pro", "deepseek-v4-pro"), ("Next year's", "deepseek-v4-flash")]
)
def test_the_loaded_model_is_chosen_among_its_familys_ids(name, chosen):
    with answering(200, listing("deepseek-v4-flash", "deepseek-v4-pro", name=name)) as url:
        assert ask_for_model(url, None, None).id == chosen


HOST_REFUSAL = why_refused("box.example", None, "127.0.0.1", (), ())
FAULTS = {
    "needs a key": (401, b""),
    "refuses the host name 127.0.0.1": (403, {"error": {"message": HOST_REFUSAL}}),
    "answers 503: It is away": (503, {"error": {"message": "ds4ctl: It is away\x1b[2J."}}),
    "answers 302": (302, b""),
    "does not speak HTTP": (None, b"SSH-2.0-OpenSSH\r\n"),
    "over 1 MiB": (200, b" " * (remote_node.LONGEST_ANSWER + 1)),
    "no list of models": (200, b"<html>Log in</html>"),
    "no list": (200, listing()),
    "with a context_length": (200, listing("a", context_length='1,"x":2')),
    "a context_length": (200, listing("a", context_length=0)),
    "not a plain name": (200, listing('a","baseUrl":"elsewhere\x1b')),
    "plain name": (200, listing("{file:~/.ssh/id_rsa}")),
    "is not a plain": (200, listing("--help")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_answer_is_named_and_never_used(cause):
    with answering(*FAULTS[cause]) as url, pytest.raises(Failed, match=cause) as failure:
        ask_for_model(url, None, None)
    assert "\x1b" not in str(failure.value)


def test_a_closed_port_and_a_silent_one_are_told_apart(monkeypatch):
    with pytest.raises(Failed, match="connection was refused"):
        ask_for_model(f"http://127.0.0.1:{free_port()}", None, None)
    monkeypatch.setattr(remote_node, "ANSWER_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Failed, match="took the connection"):
        ask_for_model(f"http://127.0.0.1:{silent.getsockname()[1]}", None, None)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Failed, match="not speak TLS"):
        ask_for_model(f"https://127.0.0.1:{silent.getsockname()[1]}", None, None)


def test_only_addresses_that_others_can_use_are_offered(node, monkeypatch):
    cards = {
        "lo": "127.0.0.1",
        "docker0": "172.17.0.1",
        "en5": "169.254.3.3",
        "en0": "10.0.0.2",
        "en1": "10.1.1.1",
    }
    addresses = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in cards.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"en1": SimpleNamespace(isup=False)})
    for host, offered in {
        "127.0.0.1": [],
        "10.9.9.9": ["10.9.9.9"],
        "0.0.0.0": ["10.0.0.2", "169.254.3.3"],
    }.items():
        node.set("server.host", host)
        assert network_urls(load_config(node.home.config), None, Path()) == [
            f"http://{ip}:{node.port}" for ip in offered
        ]


def test_a_laptop_needs_only_the_address_and_the_key_and_wakes_nothing(node):
    (key_file := node.folder / "key").write_text(f"{KEY}\r\n")
    node.set("proxy.api_key_file", key_file)
    node.set("server.ctx", 60_000)
    node.set("presets.long.ctx", 77_777)
    node.set("proxy.idle_unload_seconds", 1)
    node.up()
    node.until_state("sleeping")
    (programs := node.folder / "bin").mkdir()
    (programs / "claude").write_text(STAND_IN)
    (programs / "claude").chmod(0o755)
    (home := node.folder / "laptop").mkdir()
    laptop = {"HOME": str(home), "PATH": f"{programs}:{os.defpath}", "http_proxy": "http://127.0.0.1:9"}

    def launch(*args, key="", expect=7):
        return ds4ctl(
            "launch", "claude", "--url", node.url, *args, env=laptop | {"DS4CTL_API_KEY": key}, expect=expect
        )

    assert "needs a key" in launch(expect=1).stderr
    assert "refuses the key" in launch(key="wrong", expect=1).stderr
    assert "Its models and presets are: " in launch("--preset", "x", key=KEY, expect=2).stderr
    script = launch("--print", key=KEY, expect=0).stdout
    assert KEY not in script
    by_hand = subprocess.run(["sh", "-c", script], env=laptop | {"DS4CTL_API_KEY": KEY}, capture_output=True)
    names = (
        "ANTHROPIC_AUTH_TOKEN",
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_MODEL",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS",
    )
    for run, model, ctx in [
        (by_hand, "deepseek-v4-flash", "60000"),
        (launch(key=f"{KEY}\r"), "deepseek-v4-flash", "60000"),
        (launch("--key-file", key_file, "--preset", "long", key="wrong"), "long", "77777"),
    ]:
        assert [json.loads(run.stdout)["env"][name] for name in names] == [KEY, node.url, model, ctx]
    assert node.server()["state"] == "sleeping"
    assert not list(home.iterdir())
