"""A node that is put through a fault, and the one check of what must hold afterwards."""

import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import until

_CONFINED = "CONFINED_TEST"
OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]
_OVERRIDES = "-dac_override,-dac_read_search"
# Root may read and write anything, until it gives these up.
OBEYING_MODES = ["setpriv", f"--bounding-set={_OVERRIDES}", f"--inh-caps={_OVERRIDES}"] * (os.getuid() == 0)


def confined(wrapper, needs, probe=("true",)):
    """Run the test in a pytest of its own, under the `wrapper` command."""

    def decorate(test):
        if not wrapper or os.environ.get(_CONFINED):
            return test

        def outside(request, tmp_path):
            try:
                subprocess.run([*wrapper, *probe], cwd=tmp_path, check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip(f"needs {needs}")
            options = ["-q", "-p", "no:cacheprovider", "-p", "timeout", f"--basetemp={tmp_path / 'in'}"]
            inner = subprocess.run(
                [*wrapper, sys.executable, "-m", "pytest", *options, request.node.nodeid],
                cwd=request.config.rootpath,
                env=os.environ | {_CONFINED: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                capture_output=True,
                text=True,
            )
            assert inner.returncode == 0 and "1 passed" in inner.stdout, inner.stdout + inner.stderr

        return outside

    return decorate


def _state_of(path):
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode >> 12


class Drill:
    def __init__(self, node):
        self.node, self.replies = node, []
        self._users_files = {}
        self._most_servers, self._over = 0, threading.Event()
        self._census = threading.Thread(target=self._count_servers, daemon=True)
        self._census.start()
        self.protect(node.model)
        self.plant(node.home.state / "notes.txt")

    def protect(self, *paths):
        self._users_files |= {path: _state_of(path) for path in paths}

    def plant(self, path):
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's own")
        self.protect(path)

    def customize_python(self, source):
        """Run this first in each ds4ctl process that the node starts from now on."""
        folder = self.node.folder / "site"
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(source)
        self.node.env["PYTHONPATH"] = str(folder)

    def up(self):
        """A serving node with some history, and a file of the user's in each folder that ds4ctl tidies."""
        pid = self.node.up()["pid"]
        self.cache = Path(self.node.status()["cache"]["dir"])
        self.plant(self.cache / "notes.txt")
        self.plant(self.node.home.logs / "mine.log")
        self.plant(self.node.home.checkout / "gguf" / "weights.gguf")
        self.ask(2)
        self.node.status()
        return pid

    def ask(self, count=1):
        for _ in range(count):
            self.replies.append(self.node.ask(seed=len(self.replies) % 7))

    def warning(self, words):
        def found():
            return next((text for text in self.node.status()["warnings"] if words in text), None)

        return until(found, f"a warning that says {words!r}")

    def until_no_warning(self, words):
        until(lambda: words not in str(self.node.status()["warnings"]), f"{words!r} to clear")

    def check(self, message, cause, pid=None, ledger_from=0):
        """One server, each request counted once, the user's files as they were, and the cause named.

        `cause` is None for a fault that must pass without a word. `pid` is a server that must have lasted.
        `ledger_from` is the first reply that the ledger must hold, or None if it cannot be saved.
        """
        node = self.node
        serving = node.until_state("serving")["pid"]
        self.ask()
        assert node.server_pids() == [serving] == [pid or serving]
        assert until(lambda: self._most_servers, "the census to see the server") == 1

        until(lambda: node.status()["totals"]["requests"] >= len(self.replies), "the log to be read")
        totals = node.status()["totals"]
        assert totals["requests"] == len(self.replies)
        assert totals["prompt_tokens"] == sum(reply.prompt_tokens for reply in self.replies)
        assert totals["cached_tokens"] == sum(reply.cached_tokens for reply in self.replies)
        if ledger_from is not None:
            self._check_ledger(self.replies[ledger_from:], totals if ledger_from == 0 else None)

        assert {path: _state_of(path) for path in self._users_files} == self._users_files

        assert cause in message if cause else not message
        assert "Traceback" not in f"{message}{node.home.daemon_log.read_text(errors='replace')}"

    def _check_ledger(self, replies, totals):
        until(lambda: len(self.node.events("request")) >= len(replies), "the ledger to be saved")
        events = self.node.events()
        saved = Counter((e["prompt_tokens"], e["cached_tokens"]) for e in events if e["kind"] == "request")
        assert saved == Counter((reply.prompt_tokens, reply.cached_tokens) for reply in replies)
        if totals:
            kinds = Counter(event["kind"] for event in events)
            assert (kinds["store"], kinds["hit"]) == (totals["stores"], totals["disk_hits"])

    def _count_servers(self):
        """All along, since a second server that lasted a moment has already cost the first its memory."""
        older, seen, ours = set(), set(), set()
        while not self._over.wait(0.1):
            # Reading every process each time would cost more than the node itself does.
            pids = set(psutil.pids())
            # A new one gets a second look, since its environment reads as empty during an exec.
            ours = (ours & pids) | set(filter(self._is_ours, pids - older))
            older, seen = seen, pids
            self._most_servers = max(self._most_servers, sum(map(_is_loading_or_serving, ours)))

    def _is_ours(self, pid):
        with suppress(psutil.Error, OSError):
            environment = psutil.Process(pid).environ()
            return environment.get("DS4_LOCK_FILE") == str(self.node.lock_file)
        return False

    def close(self):
        self._over.set()
        self._census.join()


def _is_loading_or_serving(pid):
    """Not one that waits at the gate, or is only asked about its flags."""
    with suppress(psutil.Error):
        command = psutil.Process(pid).cmdline()
        return "--kv-disk-space-mb" in command and "--help" not in command and command[0] != "/bin/sh"
    return False
