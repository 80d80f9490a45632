"""What keeps a running server, because the next one could not start."""

import shlex

import pytest

from ds4ctl.build.store import packaged_build
from ds4ctl.config.edit import set_setting
from ds4ctl.config.load import load_config
from ds4ctl.demo.repository import write_model
from ds4ctl.home import Home
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.stop_check import WouldNotStart, check_may_stop


class Package:
    """A packaged server that counts as running with the settings that it began with."""

    def __init__(self, folder):
        self.home, self.binary = Home(folder / "home"), folder / "ds4-server"
        self.install("echo 'Usage: ds4-server [options]'")
        write_model(folder / "model.gguf")
        self.home.state.mkdir()
        self.home.config.write_text(
            f'[server]\nmodel = "{folder}/model.gguf"\nbinary = "{self.binary}"\n'
            f'env = {{DS4_LOCK_FILE = "{folder}/ds4.lock"}}\n'
        )
        self.running = self.plan()

    def install(self, script):
        self.binary.write_text(f"#!/bin/sh\n{script}\n")
        self.binary.chmod(0o755)

    def set(self, key, value):
        set_setting(self.home.config, key, str(value))

    def plan(self):
        return plan_launch(self.home, load_config(self.home.config), packaged_build(self.binary, "cpu"))

    def refusal(self):
        try:
            check_may_stop(self.home, self.running, self.plan(), False, None)
        except WouldNotStart as error:
            return error
        return None


@pytest.fixture
def package(tmp_path):
    package = Package(tmp_path)
    assert package.refusal() is None
    return package


@pytest.mark.parametrize(
    ("script", "evidence"),
    [
        ('echo "$0: error while loading shared libraries: libcudart.so.13" >&2; exit 127', "libcudart"),
        ("echo 'error: invalid argument: --kv-disk-dir' >&2; exit 1", "invalid argument"),
        ("kill -TERM $$", "--help"),
        ("echo 'Usage: something-else'", "no help of ds4's"),
    ],
)
def test_a_program_that_cannot_run_or_is_another(package, script, evidence):
    package.install(script)
    assert evidence in package.refusal().message
    # A library can go while the program's own file stays as it was.
    package.running = package.plan()
    assert "server.binary" in package.refusal().hint


def test_a_fork_that_ignores_help_is_no_obstacle(package):
    package.install("echo 'ds4: failed to open lock file /dev/null/ds4.lock: Not a directory' >&2; exit 2")
    assert package.refusal() is None


def test_a_lock_file_that_cannot_be_created(package, tmp_path):
    package.set("server.env.DS4_LOCK_FILE", tmp_path / "run" / "ds4.lock")
    assert "cannot be created" in package.refusal().message
    (tmp_path / "run").mkdir()
    assert package.refusal() is None


def test_a_file_that_only_lies_beside_models(package, tmp_path):
    write_model(tmp_path / "vision.gguf", seed=1, architecture="clip")
    package.set("server.model", tmp_path / "vision.gguf")
    assert "encoder" in package.refusal().message


@pytest.mark.parametrize(("key", "value"), [("presets.a.model", '"gone.gguf"'), ("presets.a.ctx", "9000")])
def test_the_remedy_for_a_missing_model_works_under_a_preset(package, tmp_path, key, value):
    package.home.config.write_text(f"{key} = {value}\n{package.home.config.read_text()}")
    package.set("server.preset", "a")
    package.set("server.model", tmp_path / "gone.gguf")
    *command, setting, _file = shlex.split(package.refusal().hint.split("`")[1])
    assert command == ["ds4ctl", "config", "set"]
    package.set(setting, tmp_path / "model.gguf")
    assert package.refusal() is None
