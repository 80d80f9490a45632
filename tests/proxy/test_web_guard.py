import socket

import pytest

from ds4ctl.config.load import parse_config
from ds4ctl.errors import BadInput
from ds4ctl.proxy.web_guard import why_refused


def refusal(host=None, origin=None, listens_on="127.0.0.1", hosts=(), origins=()):
    return why_refused(host, origin, listens_on, hosts, origins)


@pytest.mark.parametrize(
    "host",
    [
        *(None, "127.0.0.1:8000", "10.1.2.3", "[::1]:8000", "localhost", "LocalHost.:80", "app.localhost"),
        *("spark.local:8000", "host.docker.internal:8000", "box.home.arpa", socket.gethostname().upper()),
    ],
)
def test_names_that_no_stranger_can_own_are_answered(host):
    assert refusal(host) is None


@pytest.mark.parametrize(
    "host",
    [
        *("page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "notlocal", "", "[::1"),
        *(
            "page.example/.local",
            "page.example#.local",
            "page.example@localhost",
            "localhost:x",
            "a.local.com",
        ),
    ],
)
def test_other_names_are_refused_only_on_loopback(host):
    assert "proxy.allowed_hosts" in refusal(host)
    assert "proxy.allowed_hosts" in refusal(host, listens_on="localhost", origins=["*"])
    assert refusal(host, listens_on="0.0.0.0") is None


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost:3000", "https://127.0.0.1", "http://[::1]:5173", "http://tauri.localhost"),
        *("vscode-webview://1a2b", "vscode-file://vscode-app", "app://obsidian.md", "tauri://localhost"),
    ],
)
def test_local_pages_and_apps_may_ask(origin):
    assert refusal("localhost", origin) is None


@pytest.mark.parametrize("listens_on", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize(
    "origin",
    [
        *("https://page.example", "null", "", "http://203.0.113.5", "http://localhost.page.example"),
        *("http://printer.local", "chrome-extension://abc", "HTTP://page.example", "http://a@localhost"),
    ],
)
def test_other_pages_are_refused_on_any_address(origin, listens_on):
    assert "proxy.allowed_origins" in refusal("127.0.0.1", origin, listens_on)
    assert refusal("127.0.0.1", origin, listens_on, origins=["*"]) is None


def proxy_settings(tmp_path, lines):
    return parse_config(f'[server]\nmodel = "m"\n[proxy]\n{lines}'.encode(), tmp_path / "config.toml").proxy


def test_the_settings_allow_what_they_name_as_people_paste_it(tmp_path):
    lines = 'allowed_hosts = "Box.Example.com., *.ts.net"\nallowed_origins = ["https://Chat.example.com/"]'
    settings = proxy_settings(tmp_path, lines)
    lists = {"hosts": settings.allowed_hosts, "origins": settings.allowed_origins}
    assert refusal("box.example.com:8000", "https://chat.example.com", **lists) is None
    assert refusal("box.tail1.ts.net", **lists) is None
    assert refusal("box.example.com.evil.example", **lists)
    for origin in ("http://chat.example.com", "https://chat.example.com:8443", "https://box.example.com"):
        assert refusal("localhost", origin, **lists)


@pytest.mark.parametrize(
    "line",
    ['allowed_hosts = ["http://box"]', 'allowed_origins = ["chat.example.com"]', "allowed_origins = 1"],
)
def test_an_entry_that_could_never_match_is_refused(tmp_path, line):
    with pytest.raises(BadInput, match="allowed_"):
        proxy_settings(tmp_path, line)
