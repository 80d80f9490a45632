"""The daemon's life: lock, config, wiring, signals, shutdown."""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config, ServerSettings
from ds4ctl.control.spawn import is_keeping_server, start_error_file
from ds4ctl.daemon.backups import BackupExclusion
from ds4ctl.daemon.control_server import ControlServer
from ds4ctl.daemon.keep_awake import KeepAwake
from ds4ctl.daemon.key_guard import KeyGuard
from ds4ctl.daemon.listener import Listener
from ds4ctl.daemon.monitoring.monitor import Monitor
from ds4ctl.daemon.monitoring.storage import StorageWatch
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.operations import Operations
from ds4ctl.daemon.preset_switcher import PresetSwitcher
from ds4ctl.daemon.routing.scorer import Scorer
from ds4ctl.daemon.sd_notify import SystemdNotifier
from ds4ctl.daemon.sleeper import Sleeper
from ds4ctl.daemon.status import StatusReader
from ds4ctl.daemon.tasks import DaemonThreads, start_task
from ds4ctl.daemon.updates.own_cache import delete_saved_greetings
from ds4ctl.daemon.updates.updater import Updater
from ds4ctl.errors import BadInput, Failed
from ds4ctl.files import try_lock
from ds4ctl.home import Home, unusable
from ds4ctl.server.last_good_config import config_for_start
from ds4ctl.server.state_file import SavedState
from ds4ctl.text import without_passwords
from ds4ctl.units import MIB

_LOCK_SECONDS = 1

log = logging.getLogger(__name__)


def run_daemon(home: Home, log_to_stderr: bool, only_stop: bool = False) -> None:
    """With `only_stop`, it adopts a server that was left running, stops it properly, and ends."""
    home.refuse_root()
    home.refuse_foreign_files()
    try:
        _run(home, log_to_stderr, only_stop)
    except (Failed, OSError) as error:
        with suppress(OSError):
            start_error_file(home).write_text(str(error), errors="replace")
        raise


def _run(home: Home, log_to_stderr: bool, only_stop: bool) -> None:
    config, warning = (_config_for_stopping(home), None) if only_stop else config_for_start(home)
    home.create()
    try:
        lock = _take_lock(home)
    except OSError as error:
        raise unusable(error) from error
    ended = threading.Event()
    try:
        with suppress(OSError):
            os.ftruncate(lock, 0)
            os.write(lock, b"%d\n" % os.getpid())
        writer = _start_logging(home, log_to_stderr)
        try:
            asyncio.run(_live(home, config, warning, only_stop, ended))
        finally:
            writer.stop()
    finally:
        ended.set()
        os.close(lock)


def _take_lock(home: Home) -> int:
    """Waits a moment, since the holder may be a daemon on its way out, or a command that is only looking."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while (lock := try_lock(home.daemon_lock)) is None:
        if time.monotonic() > deadline:
            pid = home.daemon_lock.read_text().strip()
            raise Failed(f"A daemon is already running in {home.state} (pid {pid}).", "See `ds4ctl status`.")
        time.sleep(0.02)
    return lock


def _config_for_stopping(home: Home) -> Config:
    """A broken config must not keep `down` from working."""
    try:
        return load_config(home.config)
    except BadInput:
        return Config(ServerSettings(model=Path()))


def _start_logging(home: Home, to_stderr: bool) -> QueueListener:
    """A thread writes the lines, so that a hung disk does not stop the loop."""
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)] if to_stderr else []
    with suppress(OSError):
        handlers.append(
            RotatingFileHandler(home.daemon_log, maxBytes=4 * MIB, backupCount=1, errors="replace")
        )
    for handler in handlers:
        handler.setFormatter(_LogFormat())
    logging.raiseExceptions = False
    lines: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=[QueueHandler(lines)])
    writer = QueueListener(lines, *handlers)
    writer.start()
    return writer


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_passwords(super().format(record))


def _assemble(node: Node) -> Operations:
    """Joins the parts that work on a node."""
    updater = Updater(node)
    monitor, scorer = Monitor(node), Scorer(node)
    status = StatusReader(node, updater, monitor.view)
    monitor.start()
    node.tasks.repeat("HTTP listener", Listener(node, monitor, scorer, status.read).listen_until_changed)
    StorageWatch(node).start()
    BackupExclusion(node).start()
    KeepAwake(node).start()
    KeyGuard(node).start()
    delete_saved_greetings(node)
    PresetSwitcher(node, updater).start()
    node.hangs.start(node.tasks)
    Sleeper(node, lambda: updater.is_busy).start()
    return Operations(node, updater, monitor, scorer, status)


def _exit_within(seconds: float, code: int, ended: threading.Event) -> None:
    """A thread that waits on a lost disk must not keep the daemon, and so its lock, alive.

    `ended` calls the exit off, since a command that ran the daemon to stop a server may have more to do.
    """

    def leave() -> None:
        if not ended.wait(seconds):
            log.warning("daemon %d exits without waiting for work that is stuck", os.getpid())
            os._exit(code)

    threading.Thread(target=leave, name="exit-deadline", daemon=True).start()


async def _live(
    home: Home, config: Config, config_warning: str | None, only_stop: bool, ended: threading.Event
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(DaemonThreads())
    notifier = SystemdNotifier(os.environ)
    node = Node(home, config, SavedState.load(home.record))
    operations, gave_up = _assemble(node), node.tasks.gave_up
    control = ControlServer(home.socket, operations, node.on_progress)

    async def reload() -> None:
        with suppress(Failed):  # `status` shows why.
            await operations.reload()

    def shut_down(why: str) -> None:
        start_task(notifier.ask_for_time())
        start_task(operations.detach() if is_keeping_server(home) else operations.down(why))

    def on_sigterm() -> None:
        node.supervisor.expect_signal_from_outside()
        shut_down("the daemon got SIGTERM")

    loop.add_signal_handler(signal.SIGHUP, lambda: start_task(reload()))
    loop.add_signal_handler(signal.SIGINT, shut_down, "the daemon got SIGINT")
    loop.add_signal_handler(signal.SIGTERM, on_sigterm)
    await control.open()
    try:
        log.info("daemon %d is up in %s", os.getpid(), home.state)
        node.warn("record", node.saved.problem)
        node.warn("config", config_warning)
        operations.begin(start=not only_stop)
        if only_stop:
            shut_down("ds4ctl down")
        else:
            start_task(notifier.stay_alive())
            with suppress(OSError):
                start_error_file(home).unlink()
        endings: list[asyncio.Future[Any]] = [start_task(operations.finished.wait()), gave_up]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        _exit_within(node.timings.exit_timeout, Failed.exit_code if gave_up.done() else 0, ended)
        if gave_up.done():
            message = f"{gave_up.result()} The daemon exits, and leaves the server running."
            node.alert("daemon-failed", message)
            await operations.detach()
            raise Failed(message, "Run `ds4ctl up` to adopt the server.")
    finally:
        await control.close()
        node.indexer_thread.close()
    log.info("daemon %d is down", os.getpid())
