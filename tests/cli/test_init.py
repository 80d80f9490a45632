import struct
import subprocess
from pathlib import Path

import pytest

from ds4ctl.build.backend import detect_backend
from ds4ctl.config.load import load_config
from ds4ctl.config.starter import fitted_budget
from ds4ctl.home import Home
from ds4ctl.units import GIB, MIB
from tests.support.command import ds4ctl


@pytest.fixture
def model(tmp_path):
    path = tmp_path / 'my "best" \\ modèle.gguf'
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + bytes(8))
    return path


def test_a_model_is_enough(model):
    result = ds4ctl("init", "--model", model, stdin=subprocess.DEVNULL)
    home = Home.find()
    assert load_config(home.config).server.model == model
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
    assert "./download_model.sh" in ds4ctl("init", expect=2).stderr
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
    ("free", "budget"), [(900 * GIB, 32 * GIB), (43 * GIB, 10 * GIB), (GIB, 256 * MIB), (0, MIB)]
)
def test_the_budget_fits_the_disk(free, budget):
    assert fitted_budget(free) == budget
