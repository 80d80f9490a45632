import shlex
import struct
import subprocess
from pathlib import Path

import pytest

from ds4ctl.build.backend import detect_backend
from ds4ctl.config.load import load_config
from ds4ctl.config.template import fitted_budget
from ds4ctl.demo.repository import write_model
from ds4ctl.home import Home
from ds4ctl.models.listing import find_models
from ds4ctl.units import GIB, MIB
from tests.support.command import ds4ctl
from tests.support.terminal import on_a_terminal


@pytest.fixture
def model(tmp_path):
    path = tmp_path / 'my "best" \\ modèle.gguf'
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + bytes(8))
    return path


def test_a_model_is_enough(model):
    result = ds4ctl("init", "--model", model, stdin=subprocess.DEVNULL)
    home = Home.find()
    assert load_config(home.config).server.model == model
    assert load_config(home.config).proxy.enabled
    assert load_config(home.config).server.args == ()
    assert "`ds4ctl up`" in result.stdout and result.stderr == ""
    assert ("config set build.backend cpu" in result.stdout) == (detect_backend() is None)
    assert "# Context size in tokens.\nctx = 100000\n" in home.config.read_text()
    assert home.state.stat().st_mode & 0o777 == 0o700


def test_every_option_and_paths_from_the_current_folder(model, tmp_path):
    (tmp_path / "link.gguf").symlink_to(model)
    options = "--model link.gguf --repo fork --ref dev --backend cpu --port 9 --ctx 256 --budget 56m"
    result = ds4ctl("init", *options.split(), "--cache-dir=~/kv", "--checkout=src", "--home=h", cwd=tmp_path)
    config = load_config(tmp_path / "h" / "config.toml")
    assert (config.server.model, config.server.port, config.server.ctx) == (tmp_path / "link.gguf", 9, 256)
    assert (config.source.repo, config.source.ref) == (str(tmp_path / "fork"), "dev")
    assert (config.source.checkout, config.build.backend) == (tmp_path / "src", "cpu")
    assert (config.cache.dir, config.cache.budget) == (Path.home() / "kv", 56 * MIB)
    assert f"ds4ctl --home {tmp_path / 'h'} up" in result.stdout
    assert "fork does not exist" in result.stderr


def test_bad_input_writes_nothing(model, tmp_path):
    assert "ds4ctl model pull" in ds4ctl("init", expect=2).stderr
    assert "does not exist" in ds4ctl("init", "--model", tmp_path / "none", expect=2).stderr
    assert "is a folder" in ds4ctl("init", "--model", tmp_path, expect=2).stderr
    assert "--budget: '32' has no unit" in ds4ctl("init", "--model", model, "--budget", 32, expect=2).stderr
    assert not Home.find().state.exists()


def test_an_incomplete_model_is_only_a_warning(model):
    model.write_bytes(b"GGUF\3")
    assert "truncated" in ds4ctl("init", "--model", model).stderr
    assert load_config(Home.find().config).server.model == model


def test_no_config_is_ever_lost(model):
    home = Home.find()
    home.create()
    home.config.write_text("mine")
    assert "--force" in ds4ctl("init", "--model", model, expect=2).stderr
    for port in (1, 2):
        ds4ctl("init", "--model", model, "--force", "--port", port)
    assert (home.state / "config.toml.bak").read_text() == "mine"
    assert load_config(home.state / "config.toml.bak2").server.port == 1
    assert load_config(home.config).server.port == 2


@pytest.mark.parametrize(
    ("free", "budget"), [(900 * GIB, 128 * GIB), (43 * GIB, 10 * GIB), (GIB, 256 * MIB), (0, MIB)]
)
def test_the_budget_fits_the_disk(free, budget):
    assert fitted_budget(free) == budget


def checkout(folder, *models):
    for name in models:
        write_model(folder / "gguf" / name)
    (folder / "ds4flash.gguf").symlink_to(folder / "gguf" / models[0])
    (folder / "Makefile").touch()
    (folder / "ds4_server.c").touch()
    return folder


@pytest.fixture
def pi_ds4():
    folder = Path.home() / ".pi" / "ds4"
    checkout(folder / "support", "it's q2.gguf")
    (folder / "kv").mkdir()
    with (folder / "kv" / f"{'a' * 40}.kv").open("wb") as file:
        file.truncate(40 * GIB)
    return folder


def state_of(folder):
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_size) for path in (folder, *folder.rglob("*"))}


def test_a_script_gets_commands_that_work_and_no_guess(pi_ds4, tmp_path):
    before, home = state_of(pi_ds4), tmp_path / "other home"
    said = ds4ctl("init", "--ctx", 512, "--home", home, expect=2, stdin=subprocess.DEVNULL).stderr
    assert "will prune" in said and not home.exists()
    [_, with_cache] = [shlex.split(line) for line in said.splitlines() if line.startswith("  ds4ctl")]
    assert "will prune" in ds4ctl(*with_cache[1:]).stdout
    config = load_config(home / "config.toml")
    assert (config.server.model, config.server.ctx) == (pi_ds4 / "support/gguf/it's q2.gguf", 512)
    assert (config.cache.dir, config.cache.budget) == (pi_ds4 / "kv", 40 * GIB)
    assert config.source.checkout is None
    assert state_of(pi_ds4) == before


@pytest.mark.parametrize(("typed", "takes_cache"), [("\n\n", False), ("7\n1\ny\n", True)])
def test_a_terminal_is_asked(pi_ds4, typed, takes_cache):
    before = state_of(pi_ds4)
    shown = on_a_terminal(typed, "init")
    assert shown.index("will prune") < shown.index("Use that cache too?")
    config = load_config(Home.find().config)
    assert config.server.model.name == "it's q2.gguf"
    assert config.cache.dir == (pi_ds4 / "kv" if takes_cache else None)
    assert state_of(pi_ds4) == before


def test_declining_writes_nothing(pi_ds4):
    assert "ds4ctl model pull" in on_a_terminal("0\nn\n", "init", expect=2)
    assert not Home.find().state.exists()


def test_each_model_is_found_once_with_the_linked_one_first(tmp_path):
    usual = checkout(Path.home() / "src" / "ds4", "q4.gguf", "q2.gguf", "Flash-DSpark-support-0731.gguf")
    near = checkout(tmp_path / "near", "gone.gguf")
    (near / "gguf" / "gone.gguf").rename(near / "gguf" / "gone.gguf.part")
    write_model(tmp_path / "gguf" / "in no checkout.gguf")
    assert [found.model.name for found in find_models(tmp_path, near, usual)] == ["q4.gguf", "q2.gguf"]


def test_the_port_of_pi_ds4_is_avoided_unless_named(pi_ds4, model):
    assert "watchdog" in ds4ctl("init", "--model", model).stdout
    assert load_config(Home.find().config).server.port > 8000
    assert "watchdog" in ds4ctl("init", "--model", model, "--port", 8000, "--force").stderr
    assert load_config(Home.find().config).server.port == 8000


def test_a_budget_below_an_adopted_cache_is_a_warning(pi_ds4, model):
    result = ds4ctl("init", "--model", model, "--cache-dir", pi_ds4 / "kv", "--budget", "1GiB")
    assert "the cache holds 40" in result.stderr
