import pytest

from ds4ctl.config.load import load_config, parse_config
from ds4ctl.home import Home
from ds4ctl.units import GIB
from tests.support.command import ds4ctl, ds4ctl_json

TEXT = '[server]\nmodel = "/no/model.gguf"\nport = 9000  # mine\n'


@pytest.fixture
def path():
    home = Home.find()
    home.create()
    home.config.write_text(TEXT)
    return home.config


def test_show_fills_in_defaults(path):
    shown = ds4ctl_json("config")
    assert shown == ds4ctl_json("config", "show")
    assert (shown["server"]["port"], shown["cache"]["budget"], shown["cache"]["dir"]) == (
        9000,
        32 * GIB,
        None,
    )
    assert parse_config(ds4ctl("config").stdout.encode(), path) == load_config(path)


def test_get(path):
    assert ds4ctl("config", "get", "server.model").stdout == "/no/model.gguf\n"
    assert ds4ctl("config", "get", "cache.budget").stdout == "32 GiB\n"
    assert ds4ctl_json("config", "get", "cache.budget") == 32 * GIB
    assert ds4ctl("config", "get", "source.pin").stdout == "\n"
    assert "Did you mean server.port?" in ds4ctl("config", "get", "server.prot", expect=2).stderr


def test_set_and_unset_need_no_daemon(path, tmp_path):
    ds4ctl("config", "set", "server.port", "9001")
    ds4ctl("config", "set", "server.args", "-t 4 --chdir 'a b'")
    ds4ctl("config", "set", "source.pin", "0123456")
    ds4ctl("config", "set", "cache.dir", "kv", cwd=tmp_path)
    ds4ctl("config", "set", "build.vars.CUDA_ARCH", "sm_120")
    config = load_config(path)
    assert "port = 9001  # mine" in path.read_text()
    assert config.server.args == ("-t", "4", "--chdir", "a b")
    assert (config.source.pin, config.cache.dir) == ("0123456", tmp_path / "kv")
    assert ds4ctl("config", "get", "build.vars.CUDA_ARCH").stdout == "sm_120\n"
    ds4ctl("config", "unset", "server.port")
    assert load_config(path).server.port == 8000


def test_a_bad_value_changes_nothing(path):
    assert "1 to 65535" in ds4ctl("config", "set", "server.port", "-1", expect=2).stderr
    assert "not TOML" in ds4ctl("config", "set", "server.args", "[oops", expect=2).stderr
    assert path.read_text() == TEXT


def test_set_points_out_what_is_still_wrong(path):
    path.write_text(TEXT + "ctx = 0\n")
    assert "line 4: server.ctx" in ds4ctl("config", "set", "server.port", "1").stderr


def test_check(path):
    assert ds4ctl_json("config", "check")["warnings"] == ["/no/model.gguf does not exist."]
    path.write_text(TEXT + "cxt = 1\n")
    assert f"{path}, line 4" in ds4ctl("config", "check", expect=2).stderr


def test_path_needs_no_config(tmp_path):
    assert ds4ctl("config", "path", "--home", tmp_path).stdout == f"{tmp_path}/config.toml\n"
    assert "`ds4ctl init`" in ds4ctl("config", expect=2).stderr


def test_reload_needs_a_daemon(path):
    ds4ctl("config", "reload", expect=3)
