import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from ds4ctl.job import Cancelled, Job, TimedOut
from tests.support.waiting import until

STUBBORN = "trap '' TERM; sleep 600 & echo $! > pid.tmp; mv pid.tmp pid; wait"


def run(job, script, folder, **options):
    return job.run(["sh", "-c", script], cwd=folder, **{"env": os.environ, "timeout": 60, **options})


def grandchild(folder):
    until((folder / "pid").exists)
    return int((folder / "pid").read_text())


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_gives_code_and_both_streams_and_no_input(tmp_path):
    finished = run(Job(), "cat; echo out; echo err >&2; exit 3", tmp_path)
    assert (finished.code, finished.output, finished.errors) == (3, b"out\n", "err\n")


def test_the_callers_git_and_make_state_stays_out(tmp_path):
    env = {**os.environ, "GIT_DIR": "/x", "MAKEFLAGS": "n", "GIT_SSH_COMMAND": "ssh -i key"}
    finished = run(Job(), 'echo "$GIT_DIR|$MAKEFLAGS|$GIT_SSH_COMMAND"', tmp_path, env=env)
    assert finished.output == b"||ssh -i key\n"


def test_cancel_ends_the_whole_group(tmp_path):
    job = Job()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, job, STUBBORN, tmp_path)
        pid = grandchild(tmp_path)
        job.cancel()
        with pytest.raises(Cancelled):
            running.result()
    until(lambda: is_gone(pid))


@pytest.mark.parametrize("limit", ["timeout", "silence"])
def test_a_hang_times_out(tmp_path, limit):
    with pytest.raises(TimedOut):
        run(Job(), "sleep 600", tmp_path, **{limit: 0.1})


def test_a_background_process_neither_blocks_nor_survives(tmp_path):
    assert run(Job(), "sleep 600 & echo $! > pid", tmp_path).code == 0
    until(lambda: is_gone(grandchild(tmp_path)))


@pytest.mark.parametrize("signal", [9, 2])
def test_nothing_outlives_us(tmp_path, signal):
    script = (
        "import os, signal, sys; from ds4ctl.job import Job;"
        "signal.signal(2, signal.default_int_handler);"
        "Job().run(['sh', '-c', sys.argv[1]], cwd=sys.argv[2], env=os.environ, timeout=60)"
    )
    with subprocess.Popen([sys.executable, "-c", script, STUBBORN, tmp_path]) as owner:
        pid = grandchild(tmp_path)
        owner.send_signal(signal)
    until(lambda: is_gone(pid))


def test_reports_are_one_safe_line():
    lines = []
    Job(lines.append).report("a\x1b]0;title\nb")
    assert lines == ["a\ufffd]0;title b"]
