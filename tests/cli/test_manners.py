"""Pipes, locales and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import warm
from tests.support.captures import REPORTS
from tests.support.command import DS4CTL, ds4ctl

LOG = str(REPORTS[0])
# Runs the command with a real Ctrl-C during the import of one module, in one of two places.
INTERRUPTING = """
import signal, sys
module, place = sys.argv.pop(1), sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupter:
    def now(self, *_):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name != module:
            return
        try:
            Interrupter().now()
        except KeyboardInterrupt as error:
            if place == "extension":
                raise ImportError("initialization failed") from error
            raise

sys.meta_path.insert(0, Finder())
from ds4ctl.cli.main import main
main()
"""


@pytest.fixture
def new_interpreter(monkeypatch):
    """Python's own last flush is under test, and a fork ends without it."""
    for name, value in warm.NEW_INTERPRETER.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def abandoned_pipe(new_interpreter):
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize("arguments", [["--help"], ["report", LOG], ["report", LOG, "--json"]])
def test_a_reader_that_leaves_is_no_error(arguments, abandoned_pipe):
    result = subprocess.run([*DS4CTL, *arguments], stdout=abandoned_pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(("command", "code"), [("status", 3), ("stauts", 2)])
def test_an_error_that_nobody_reads_keeps_its_exit_code(command, code, abandoned_pipe):
    assert subprocess.run([*DS4CTL, command], stderr=abandoned_pipe).returncode == code


@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_are_no_error(closing):
    script = f'"$@" {closing}'
    result = subprocess.run(["sh", "-c", script, "sh", *DS4CTL, "report", LOG], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_a_failure(new_interpreter):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*DS4CTL, "report", LOG], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"Error: No space left on device.\n")


def test_a_pipe_gets_no_escapes():
    assert "\x1b" not in ds4ctl("report", LOG, env=os.environ | {"FORCE_COLOR": "1"}).stdout


@pytest.mark.parametrize(
    "locale",
    [{"PYTHONIOENCODING": "latin-1"}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}],
)
def test_a_terminal_that_is_not_utf8_gets_what_it_can_show(locale, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/config.toml").write_bytes('[server]\nmodel = "/m"\nargs = ["模型"]\n'.encode())
    options = {"env": os.environ | locale, "encoding": "latin-1"}
    assert "server.port = 8000" in ds4ctl("config", **options).stdout
    assert json.loads(ds4ctl("config", "--json", **options).stdout)["server"]["args"] == ["模型"]


@pytest.mark.parametrize("place", ["plain", "extension"])
@pytest.mark.parametrize("module", ["click", "ds4ctl.errors", "ds4ctl.cli.report"])
def test_ctrl_c_during_an_import_is_clean(module, place):
    argv = [sys.executable, "-c", INTERRUPTING, module, place, "report", LOG]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")


def test_ctrl_c_during_the_work_is_clean():
    with subprocess.Popen(
        [*DS4CTL, "report", "-"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        # This is more than a pipe holds, so it returns only once the command is reading.
        command.stdin.write(b"a line of some log\n" * 20_000)
        command.stdin.flush()
        command.send_signal(signal.SIGINT)
        assert (command.communicate()[1], command.returncode) == (b"Interrupted.\n", 130)
