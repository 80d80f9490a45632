"""The demo's node: a real daemon on the simulated server, in a folder that goes away with it."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import tomlkit

from ds4ctl.api.status import DaemonStatus
from ds4ctl.config.edit import set_setting
from ds4ctl.control.client import call
from ds4ctl.control.messages import GetStatus, Reload, Start
from ds4ctl.control.spawn import start_daemon
from ds4ctl.demo import traffic
from ds4ctl.demo.repository import create_repository, write_model
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.host.system import require_tool
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.state_file import SavedState

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10
_FIRST_ACT_SECONDS = 25
_PROLOGUE = "Building and starting the simulated server."
_FIRST_ACT = "Act 1 of 2: old files fill the cache, so the server evicts what agents need."
_SECOND_ACT = "Act 2 of 2: the governor is on. Old files go, and agents resume from disk."


class Demo:
    """A context manager. Inside it, a signal is only noted, so that none can cut the clean-up short."""

    home: Home

    def __init__(
        self, seconds: float | None, progress: Callable[[str], None], first_act: float = _FIRST_ACT_SECONDS
    ) -> None:
        """`seconds` count from when the server first answers."""
        self.signal: int | None = None
        self.caption = _PROLOGUE
        self._seconds, self._progress, self._first_act = seconds, progress, first_act
        self._deadline: float | None = None
        self._failure: Failed | None = None
        self._stop_traffic = threading.Event()
        self._player = threading.Thread(target=self._play, name="traffic", daemon=True)
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        for tool in ("git", "make"):
            require_tool(tool, os.environ)
        with ExitStack() as undo:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                undo.callback(signal.signal, number, signal.signal(number, self.note_signal))
            folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="ds4ctl-demo-"))).absolute()
            self.home = furnish(folder)
            self._daemon = start_daemon(self.home, isolated_environment(folder))
            undo.callback(self._stop_node)
            # A signal handler may clean up, and would wait for ever for the lock of an interrupted `poll`.
            threading.Thread(target=self._daemon.wait, name="daemon's end", daemon=True).start()
            self._player.start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self._undo.close()

    def is_over(self) -> bool:
        if self._daemon.returncode is not None and not self._failure:
            self._failure = Failed("The demo's daemon exited unexpectedly.", "Run the demo again.")
        out_of_time = self._deadline is not None and time.monotonic() >= self._deadline
        return bool(self.signal or self._failure or out_of_time)

    def wait(self) -> None:
        while not self.is_over():
            time.sleep(_POLL_SECONDS)
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._failure and not self.signal:
            raise self._failure

    def final_status(self) -> DaemonStatus:
        self._stop_traffic.set()
        self._player.join(_STOP_SECONDS)
        return call(self.home, GetStatus())

    def note_signal(self, number: int | None, _frame: object = None) -> None:
        self.signal = self.signal or number

    def _play(self) -> None:
        try:
            url = call(self.home, Start(), self._progress).server.url
        except (Failed, OSError) as error:
            # Its hint would name files that are about to be deleted.
            why = error.message if isinstance(error, Failed) else error
            self._failure = Failed(f"The simulated server did not start. {why}")
            return
        if self._seconds is not None:
            self._deadline = time.monotonic() + self._seconds
        self._announce(_FIRST_ACT)
        agents = threading.Thread(target=traffic.run_traffic, args=(url, self._stop_traffic), daemon=True)
        agents.start()
        if not self._stop_traffic.wait(self._first_act):
            self.switch_governor_on()
        agents.join()

    def _announce(self, caption: str) -> None:
        self.caption = caption
        self._progress(caption)

    def switch_governor_on(self) -> None:
        """Just as an operator would."""
        try:
            set_setting(self.home.config, "cache.policy", "lineage")
            call(self.home, Reload(), lambda _line: None)
        except (Failed, OSError) as error:
            if not self._stop_traffic.is_set():
                why = error.message if isinstance(error, Failed) else error
                self._failure = Failed(f"The demo could not switch the governor on. {why}")
        else:
            self._announce(_SECOND_ACT)

    def _stop_node(self) -> None:
        self._stop_traffic.set()
        end_node(self.home, self._daemon)
        self._player.join(_STOP_SECONDS)


def end_node(home: Home, daemon: subprocess.Popen[bytes]) -> None:
    # A daemon that is asked to stop also ends a build that is under way.
    daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(_STOP_SECONDS)
    daemon.kill()
    daemon.wait()
    # The proxy and the server outlive a daemon that was killed.
    saved = SavedState.load(home.record)
    for process in filter(None, map(ServerProcess.find, saved.identities)):
        process.kill()
        deadline = time.monotonic() + _STOP_SECONDS
        while process.is_alive() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def furnish(folder: Path) -> Home:
    home, repository, model = Home(folder / "home"), folder / "simulated-ds4", folder / "simulated.gguf"
    try:
        create_repository(repository, traffic.DEMO_ERA)
    except subprocess.CalledProcessError as error:
        raise Failed(
            f"git could not make the demo's repository: {error.stderr.strip() or 'it was interrupted'}",
            "The demo needs git 2.28 or newer, and room in TMPDIR.",
        ) from error
    write_model(model)
    home.create()
    settings = {
        "source": {"repo": str(repository)},
        "build": {"backend": "cpu"},
        "server": {
            "model": str(model),
            "port": _free_port(),
            "ctx": traffic.DEMO_CTX,
            "env": traffic.DEMO_ENV | {"DS4_LOCK_FILE": str(folder / "ds4.lock")},
        },
        "cache": {
            "budget": f"{traffic.DEMO_BUDGET_MIB} MiB",
            "policy": "server",
            "guard_seconds": traffic.DEMO_GUARD_SECONDS,
        },
    }
    home.config.write_text(tomlkit.dumps(settings), encoding="utf-8")
    return home


def isolated_environment(folder: Path) -> dict[str, str]:
    """None of the user's settings for ds4ctl, ds4 or git, and no temporary file outside the folder."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("DS4", "GIT_"))}
    return kept | {"TMPDIR": str(folder), "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
