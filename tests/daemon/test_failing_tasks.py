"""Errors in the daemon's own code neither end supervision quietly nor harm the server."""

import asyncio
import errno
import os

import psutil
import pytest

from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.supervisor import Supervisor
from ds4ctl.daemon.tasks import TaskKeeper
from ds4ctl.daemon.timings import Timings
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.server.process import Identity, ServerProcess, _start_mark
from ds4ctl.server.state_file import SavedState
from tests.daemon.test_monitor import warning
from tests.support.waiting import until

BREAK_WHILE_FLAGGED = """
import importlib, os, sys
if "daemon" in sys.orig_argv:
    owner = getattr(importlib.import_module({module!r}), {owner!r})
    working = getattr(owner, {method!r})
    def broken(*args, **options):
        if os.path.exists({flag!r}):
            raise RuntimeError("broken on purpose")
        return working(*args, **options)
    setattr(owner, {method!r}, broken)
"""


def breakable(node, module, owner, method):
    """In later daemons, that method raises while the returned file exists."""
    flag = node.folder / "broken"
    code = BREAK_WHILE_FLAGGED.format(module=module, owner=owner, method=method, flag=str(flag))
    (node.folder / "site").mkdir()
    (node.folder / "site/sitecustomize.py").write_text(code)
    node.env["PYTHONPATH"] = str(node.folder / "site")
    return flag


def test_a_daemon_that_cannot_check_for_hangs_exits_and_the_next_one_adopts_the_server(node):
    flag = breakable(node, "ds4ctl.server.stall", "Stall", "after")
    node.set("server.stall_seconds", 1)
    node.set_timings(retry=0.01, give_up=0)
    daemon = node.spawn("daemon")
    pid = node.until_state("serving")["pid"]
    flag.touch()
    assert "check for a stalled request keeps failing" in daemon.communicate(timeout=60)[1]
    assert (daemon.returncode, node.server_pids()) == (1, [pid])
    flag.unlink()
    assert node.up()["pid"] == pid
    assert "daemon-failed" in [event["alert"] for event in node.events("alert")]


@pytest.mark.soak
def test_an_exit_is_noticed_once_the_exit_watch_works_again(node):
    flag = breakable(node, "ds4ctl.server.process", "OomWatch", "struck_lately")
    node.set_timings(retry=0.01)
    pid = node.up()["pid"]
    flag.touch()
    node.kill(pid)
    until(lambda: warning(node, "exit watch keeps failing (RuntimeError: broken on purpose)"))
    flag.unlink()
    node.until_state("serving", other_than=pid)
    assert not warning(node, "keeps failing")


@pytest.mark.soak
def test_indexing_that_keeps_failing_is_a_warning_until_it_works(node):
    flag = breakable(node, "ds4ctl.cache.indexer", "Indexer", "read_log")
    node.set_timings(retry=0.01, disk_timeout=1, give_up=0)
    node.up()
    flag.touch()
    until(lambda: warning(node, "indexing keeps failing (RuntimeError: broken on purpose)"))
    flag.unlink()
    until(lambda: not warning(node, "keeps failing"))


def test_a_listener_that_raises_does_not_drop_the_launch(tmp_path):
    async def trial():
        prepared = asyncio.Event()

        async def prepare(_after_crash):
            prepared.set()
            return Failure(Cause.BAD_FLAG, "unknown option")

        tasks, saved = TaskKeeper(print, Timings()), SavedState(tmp_path / "node.json")
        supervisor = Supervisor(
            saved, tmp_path, Timings(), tasks, prepare, lambda *_: 1 / 0, lambda: asyncio.sleep(0)
        )
        supervisor.dispatch(m.Start("asked"))
        await asyncio.wait_for(prepared.wait(), 30)
        assert (supervisor.current.state, supervisor.current.reason) == ("failed", "unknown option")

    asyncio.run(trial())


def test_a_process_that_the_system_will_not_describe_is_neither_dead_nor_idle(monkeypatch, tmp_path):
    def refuse(*_args, **_options):
        raise OSError(errno.EMFILE, "Too many open files")

    process = ServerProcess(Identity(os.getpid(), _start_mark(os.getpid())))
    for reading in ("is_running", "status", "children", "cmdline", "open_files"):
        monkeypatch.setattr(psutil.Process, reading, refuse)
    assert process.is_alive() and not process.is_suspended()
    assert [process.listens(1), process.clients(1), process.activity(tmp_path)] == [None] * 3
    assert (process.command(), process.staged_bytes()) == ([], 0)
