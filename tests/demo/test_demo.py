import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from ds4ctl.control.client import exchange
from ds4ctl.control.messages import GetStatus
from ds4ctl.demo.run import Demo
from ds4ctl.errors import NotRunning
from ds4ctl.home import Home
from tests.support.command import DS4CTL, ds4ctl
from tests.support.soak import variants
from tests.support.waiting import until
from tests.tui.terminals import LEAVE_ALTERNATE_SCREEN, on_terminal


@pytest.fixture(autouse=True)
def scratch(isolated, tmp_path, monkeypatch):
    """Every test here also checks that no file and no process was left behind."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    left = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # A fork's command line is its parent's, but its environment is its own.
            words = [*process.cmdline(), *process.environ().values()]
            if any(f"{folder}/ds4ctl-demo-" in word for word in words):
                left.append(process.cmdline())
                process.kill()
    assert left == []
    assert list(folder.iterdir()) == []
    assert list((tmp_path / "user").iterdir()) == []
    assert not (tmp_path / "home").exists() and not (tmp_path / "ds4.lock").exists()


def status_when(scratch, condition):
    def look():
        for folder in scratch.glob("ds4ctl-demo-*"):
            with suppress(NotRunning):
                status = exchange(Home(folder / "home"), GetStatus())
                return condition(status) and status
        return None

    return until(look, "the demo's status", timeout=60)


def has_traffic(status):
    return status["totals"]["requests"]


def start_headless():
    command = [*DS4CTL, "demo", "--headless", "--seconds", "120"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_it_prints_a_simulated_status_whatever_the_user_has_set(tmp_path, monkeypatch):
    monkeypatch.setenv("DS4_SUPPORT_PIN", "no-such-ref")
    monkeypatch.setenv("DS4_SUPPORT_REPO", str(tmp_path / "no-such-repo"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "no-such-repo"))
    result = ds4ctl("--home", tmp_path / "home", "demo", "--headless", "--seconds", 2, "--json")
    status = json.loads(result.stdout)
    assert status["simulated"] is True
    assert (status["server"]["state"], status["pin"]["mode"]) == ("serving", "pinned")
    assert status["totals"]["requests"] > 0


@pytest.mark.soak
def test_without_a_terminal_it_runs_headless():
    assert "simulated" in ds4ctl("demo", "--seconds", 0).stdout


def test_the_dashboard_shows_the_act_its_queue_and_its_excursions():
    with on_terminal("demo") as terminal:
        terminal.shows("simulated", "serving", "Act 1 of 2", "queued behind")
        terminal.type("c")
        terminal.shows("▲▲")
        terminal.type("q")
        assert terminal.exit_code() == 0


@pytest.mark.soak
def test_the_governor_ends_the_waste_of_the_first_act(scratch, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(scratch))

    def totals_after(requests):
        def reached():
            status = exchange(demo.home, GetStatus())
            return status["totals"]["requests"] >= requests and status["totals"] | status["cache"]

        return until(reached, f"{requests} requests", timeout=90)

    def prefilled_share(start, end):
        cached, prompt = (end[name] - start[name] for name in ("cached_tokens", "prompt_tokens"))
        return 1 - cached / prompt

    with Demo(None, lambda _line: None, first_act=3600) as demo:
        opening, wasteful = totals_after(12), totals_after(24)
        assert opening["disk_hits"] and opening["evictions"] and opening["excursions"]
        assert (wasteful["policy"], wasteful["deletions"]) == ("server", 0)
        demo.switch_governor_on()
        assert "Act 2" in demo.caption
        settled, governed = totals_after(36), totals_after(48)
    assert governed["evictions"] == settled["evictions"] and governed["deletions"] > 0
    assert prefilled_share(settled, governed) < prefilled_share(opening, wasteful) / 2


@pytest.mark.soak
def test_seconds_end_the_dashboard():
    with on_terminal("demo", "--seconds", 1) as terminal:
        assert terminal.exit_code() == 0
        assert LEAVE_ALTERNATE_SCREEN in terminal.output


@pytest.mark.soak
@pytest.mark.parametrize(
    ("end", "code"),
    [
        pytest.param(lambda terminal: terminal.type("\x03"), 0, id="ctrl-c"),
        pytest.param(lambda terminal: terminal.process.terminate(), 143, id="sigterm"),
        pytest.param(lambda terminal: terminal.hang_up(), 129, id="terminal-closed"),
    ],
)
def test_the_dashboard_ends_cleanly(end, code):
    with on_terminal("demo") as terminal:
        terminal.shows("▸ ", "Act 1")
        end(terminal)
        assert terminal.exit_code() == code


@pytest.mark.parametrize("number", variants(signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
@pytest.mark.parametrize("moment", variants("serving", "setting-up"))
def test_a_signal_ends_it_cleanly(scratch, number, moment):
    with start_headless() as demo:
        until(lambda: list(scratch.glob("ds4ctl-demo-*")), "the demo's folder")
        if moment == "serving":
            status_when(scratch, has_traffic)
        demo.send_signal(number)
        assert "Traceback" not in demo.communicate(timeout=60)[1]
        assert demo.returncode == 128 + number


@pytest.mark.soak
def test_a_killed_daemon_is_an_error_and_its_server_is_stopped(scratch):
    with start_headless() as demo:
        os.kill(status_when(scratch, has_traffic)["daemon"]["pid"], signal.SIGKILL)
        assert "daemon exited" in demo.communicate(timeout=60)[1]
        assert demo.returncode == 1


@pytest.mark.parametrize(("present", "missing"), [("git", "make"), ("make", "git")])
def test_a_missing_tool_is_named(tmp_path, monkeypatch, present, missing):
    (tmp_path / present).symlink_to(shutil.which(present))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert f"{missing} is not installed, or not on the PATH" in ds4ctl("demo", expect=1).stderr


@pytest.mark.parametrize("tool", ["git", "make"])
def test_a_broken_tool_is_quoted(tmp_path, monkeypatch, tool):
    (tmp_path / tool).write_text("#!/bin/sh\necho out of order >&2; exit 1\n")
    (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "out of order" in ds4ctl("demo", expect=1).stderr


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf"])
def test_seconds_must_be_a_duration(seconds):
    assert "--seconds" in ds4ctl("demo", "--seconds", seconds, expect=2).stderr
