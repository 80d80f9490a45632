"""The calls about a server's process, tried on a real daemon with the simulated server."""

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from ds4ctl.control.client import call
from ds4ctl.control.messages import Down, GetStatus, Start
from ds4ctl.control.spawn import start_daemon
from ds4ctl.demo.run import end_node, furnish, isolated_environment
from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.host.system import private_bytes
from ds4ctl.selftest.machine import NotApplicable, Outcome, require, try_call, wait_for
from ds4ctl.server.process import ServerProcess, exit_descriptor
from ds4ctl.server.state_file import SavedState
from ds4ctl.units import format_size

_EXIT_SECONDS = 30
_PROMPT_TOKENS = 2000


class TrialNode:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._daemon: subprocess.Popen[bytes] | None = None

    def try_all(self) -> Iterator[Outcome]:
        yield (started := try_call("build and start", self._build_and_start))
        calls = {
            "sockets": self._sockets,
            "signs of work": self._signs_of_work,
            "footprint": self._footprint,
            "exit notice": self._exit_notice,
            "adoption": self._adoption,
            "save at a stop": self._save,
        }
        for name, attempt in calls.items():
            yield try_call(name, attempt) if started.result == "ok" else Outcome(name, "n/a", "no server")

    def close(self) -> None:
        if self._daemon:
            end_node(self._home, self._daemon)

    def _start(self) -> int | None:
        self._daemon = start_daemon(self._home, isolated_environment(self._folder))
        return call(self._home, Start(retry=False), lambda _line: None).server.pid

    def _server(self) -> ServerProcess:
        run = require(SavedState.load(self._home.record).run, "no server is recorded")
        return require(ServerProcess.find(run.identity), "the recorded server is not recognised")

    def _build_and_start(self) -> str:
        self._home = furnish(self._folder)
        self._start()
        self._server()
        return "the simulated server answers, and is recognised by its pid and start time"

    def _sockets(self) -> str:
        port = require(SavedState.load(self._home.record).launch, "no launch is recorded").flags.port
        server = self._server()
        psutil.Process(server.pid).net_connections("tcp")
        require(server.listens(port), "its listening socket is not listed")
        return "its listening socket is listed"

    def _signs_of_work(self) -> str:
        activity = require(self._server().activity(self._home.daemon_log), "its counters cannot be read")
        return f"{activity.cpu_seconds:.2f} s of CPU, {len(activity.counters)} counters"

    def _footprint(self) -> str:
        process = psutil.Process(self._server().pid)
        private, resident = require(private_bytes(process), "it cannot be read"), process.memory_info().rss
        detail = f"{format_size(private)} private, {format_size(resident)} resident"
        require(resident / 100 < private < resident * 100, f"the figures are too far apart: {detail}")
        return detail

    def _exit_notice(self) -> str:
        if sys.platform == "linux" and not hasattr(os, "pidfd_open"):
            # conda builds its Python for kernels that are older than this call.
            raise NotApplicable("this Python has no pidfd_open, so the daemon polls")
        server = self._server()
        descriptor, close = exit_descriptor(server.pid)
        try:
            require(not select.select([descriptor], [], [], 0)[0], "a notice came while the server ran")
            server.kill()
            require(select.select([descriptor], [], [], _EXIT_SECONDS)[0], "no notice came")
        finally:
            close()

        def is_back() -> bool:
            now = call(self._home, GetStatus()).server
            return now.state == "serving" and now.pid != server.pid

        wait_for(is_back, "the killed server was not started again")
        return "a killed server is noticed, and started again"

    def _adoption(self) -> str:
        assert self._daemon
        before = self._server().pid
        self._daemon.kill()
        self._daemon.wait()
        require(self._start() == before, "the next daemon started another server")
        return "the server outlives a killed daemon, and the next one takes it over"

    def _save(self) -> str:
        status = call(self._home, GetStatus())
        Conversation(require(status.server.url, "the server has no address")).say(filler(_PROMPT_TOKENS, 0))
        cache = require(status.cache.dir, "the server has no cache")
        before = set(os.listdir(cache))
        call(self._home, Down(), lambda _line: None)
        require(any(name.endswith(".kv") for name in set(os.listdir(cache)) - before), "nothing was saved")
        return "the live conversation is saved"
