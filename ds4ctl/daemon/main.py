"""The daemon's life: lock, config, signals, shutdown."""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config, ServerSettings
from ds4ctl.control.spawn import is_keeping_server, start_error_file
from ds4ctl.daemon.control_server import ControlServer
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.operations import Operations
from ds4ctl.daemon.sd_notify import SystemdNotifier
from ds4ctl.daemon.tasks import start_task
from ds4ctl.errors import BadInput, Failed
from ds4ctl.files import try_lock
from ds4ctl.home import Home, unusable
from ds4ctl.server.last_good_config import config_for_start, keep_copy
from ds4ctl.server.state_file import SavedState
from ds4ctl.units import MIB

_LOCK_SECONDS = 1

log = logging.getLogger(__name__)


def run_daemon(home: Home, log_to_stderr: bool, only_stop: bool = False) -> None:
    """With `only_stop`, it adopts a server that was left running, stops it properly, and ends."""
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
    try:
        with suppress(OSError):
            os.ftruncate(lock, 0)
            os.write(lock, b"%d\n" % os.getpid())
        _start_logging(home, log_to_stderr)
        asyncio.run(_live(home, config, warning, only_stop))
    finally:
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


def _start_logging(home: Home, to_stderr: bool) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)] if to_stderr else []
    with suppress(OSError):
        handlers.append(
            RotatingFileHandler(home.daemon_log, maxBytes=4 * MIB, backupCount=1, errors="replace")
        )
    logging.raiseExceptions = False
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=handlers)


async def _copy_each_config(node: Node) -> None:
    """A reload or a new pin replaces `node.config`. A stale copy would undo either."""
    copied = None
    while True:
        if node.config is not copied:
            copied = node.config
            keep_copy(node.home)
        await node.changes.wait()


async def _live(home: Home, config: Config, config_warning: str | None, only_stop: bool) -> None:
    notifier = SystemdNotifier(os.environ)
    node = Node(home, config, SavedState.load(home.record))
    operations = Operations(node)
    control = ControlServer(home.socket, operations, node.on_progress)

    async def reload() -> None:
        with suppress(Failed):  # `status` shows why.
            await operations.reload()

    def shut_down(why: str) -> None:
        start_task(notifier.ask_for_time())
        start_task(operations.detach() if is_keeping_server(home) else operations.down(why))

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, lambda: start_task(reload()))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, shut_down, f"the daemon got {number.name}")
    try:
        await control.open()
        log.info("daemon %d is up in %s", os.getpid(), home.state)
        node.warn("record", node.record.problem)
        node.warn("config", config_warning)
        operations.begin(start=not only_stop)
        if only_stop:
            shut_down("ds4ctl down")
        else:
            start_task(notifier.stay_alive())
            start_task(_copy_each_config(node))
            with suppress(OSError):
                start_error_file(home).unlink()
        await operations.finished.wait()
        await control.close()
    finally:
        node.indexer_thread.close()
    log.info("daemon %d is down", os.getpid())
