"""What `init` and `model ls` offer."""

import json
import struct
import subprocess

import pytest
from click.testing import CliRunner

from ds4ctl.cli.commands import cli
from ds4ctl.config.installs import models_folder
from ds4ctl.config.load import load_config
from ds4ctl.home import Home
from ds4ctl.host.model_memory import with_metal
from ds4ctl.models.catalog import MODELS, SOURCES
from ds4ctl.models.fit import Machine
from ds4ctl.units import GIB
from tests.support.command import ds4ctl
from tests.support.terminal import on_a_terminal

QWEN = MODELS["qwen38-q2"]


def write_gguf(path, architecture, size=128):
    """A sparse file with no tensors."""
    key, value = b"general.architecture", architecture.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, len(key)) + key)
        file.write(struct.pack("<IQ", 8, len(value)) + value)
        file.truncate(size)
    return path


@pytest.fixture
def small_mac(monkeypatch):
    monkeypatch.setattr(Machine, "read", lambda *_: Machine("metal", with_metal(64 * GIB, 0)))
    return lambda *args: CliRunner().invoke(cli, args)


def test_a_script_is_told_the_best_model_and_gets_the_settings_that_it_needs(small_mac):
    assert "ds4ctl model pull qwen38-q2\n  ds4ctl init --model qwen38-q2" in small_mac("init").exception.hint
    write_gguf(models_folder() / QWEN.file_name, "qwen4exp", QWEN.resident)
    warning = small_mac("init", "--model", "qwen38-q2").stderr
    assert "8,192 tokens is too small for" in warning and "Claude Code (48,000)" in warning
    server = load_config(Home.find().config).server
    assert (server.model.name, server.ctx, server.args[:2]) == (
        QWEN.file_name,
        8192,
        ("--prefill-chunk", "1024"),
    )


def test_a_model_that_cannot_fit_is_a_warning(small_mac, tmp_path):
    model = write_gguf(tmp_path / "big.gguf", "deepseek41", 152 * GIB)
    assert "does not fit in this machine's 64.0 GiB" in small_mac("init", "--model", str(model)).stderr
    assert "--ssd-streaming" in load_config(Home.find().config).server.args


def test_only_models_are_offered_and_a_download_takes_its_known_row(small_mac):
    files = {
        QWEN.file_name: "qwen4exp",
        "mine.gguf": "new",
        "eyes.gguf": "clip",
        "d.gguf": "deepseek41-dspark",
    }
    for name, architecture in (files | {"s-00002-of-00011.gguf": "glm-dsa"}).items():
        write_gguf(models_folder() / name, architecture)
    rows = {row["name"]: row for row in json.loads(small_mac("model", "ls", "--json").stdout)}
    assert rows.keys() == {*MODELS, "mine.gguf"}
    assert rows["qwen38-q2"]["path"] == str(models_folder() / QWEN.file_name)
    assert (rows["mine.gguf"]["family"], rows["mine.gguf"]["fits"]) == (None, None)
    assert rows["ds4f-q2"] == {
        "name": "ds4f-q2",
        "family": "deepseek-v4",
        "size_bytes": 86_720_111_488,
        "resident_bytes": 86_720_111_488,
        "fits": False,
        "placement": "streaming",
        "path": None,
    }
    assert small_mac("init").exception.hint.count("Found ") == 2


@pytest.mark.slow
def test_init_downloads_only_with_consent(hub, tmp_path):
    hub.files[SOURCES["ds4f-q2"]] = write_gguf(tmp_path / "small.gguf", "deepseek4").read_bytes()
    command = ("init", "--model", "ds4f-q2")
    assert "model pull ds4f-q2" in ds4ctl(*command, expect=2, stdin=subprocess.DEVNULL).stderr
    assert "a download of 80.8 GiB" in on_a_terminal("\n", *command, expect=2)
    assert not hub.starts
    assert "100%" in on_a_terminal("y\n", *command)
    assert load_config(Home.find().config).server.model == models_folder() / MODELS["ds4f-q2"].file_name
