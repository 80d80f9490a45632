import json
import os
import sys

import psutil
import pytest

from ds4ctl.selftest.machine import try_call
from ds4ctl.selftest.node import TrialNode
from tests.support.command import ds4ctl
from tests.support.platforms import write_tool

pytestmark = pytest.mark.slow


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.iterdir()) and not (tmp_path / "home").exists()
    # A fork's command line is its parent's, but its environment is its own.
    shown = [str(process.info) for process in psutil.process_iter(["cmdline", "environ"])]
    assert not [process for process in shown if str(folder) in process]


def test_every_call_works_here_and_nothing_is_left(scratch):
    rows = json.loads(ds4ctl("doctor", "--self-test", "--json").stdout)["self_test"]
    worked = {row["name"] for row in rows if row["result"] == "ok"}
    assert {"memory", "file events", "port check", "exit notice", "adoption", "save at a stop"} <= worked


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has pidfd_open")
def test_a_python_without_pidfd_open_is_no_failure(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    assert try_call("exit notice", TrialNode(tmp_path)._exit_notice).result == "n/a"


@pytest.mark.soak
def test_a_failure_is_a_row_with_its_cause(scratch, tmp_path, monkeypatch):
    tools = write_tool(tmp_path, "make", "echo 'xcrun: error | no tools' >&2; exit 1")
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    result = ds4ctl("doctor", "--self-test", expect=1)
    rows = [[cell.strip() for cell in line.split(" | ")] for line in result.stdout.splitlines()[4:]]
    assert rows[0][:2] == ["| git and make", "FAILED"] and "xcrun: error \\| no tools" in rows[0][2]
    assert {len(row) for row in rows} == {3} and ["| adoption", "n/a", "no server |"] in rows
    assert "git and make, build and start" in result.stderr
