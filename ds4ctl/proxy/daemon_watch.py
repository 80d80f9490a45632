"""Brings the daemon back when a request cannot go on without it."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ds4ctl.proxy.messages import Orders
from ds4ctl.proxy.traffic import Traffic

_LOOK_SECONDS = 0.5
# A daemon that is being replaced, or that a service manager restarts, comes back by itself.
_RETURN_SECONDS = 3
_RETRY_SECONDS = 30


async def watch_daemon(
    traffic: Traffic, is_linked: Callable[[], bool], is_retiring: Callable[[], bool]
) -> None:
    due, was_linked = time.monotonic() + _RETURN_SECONDS, is_linked()
    while True:
        if not traffic.completions:
            traffic.has_arrival.clear()
            await traffic.has_arrival.wait()
            due = time.monotonic() + _RETURN_SECONDS
        await asyncio.sleep(_LOOK_SECONDS)
        now, orders = time.monotonic(), traffic.orders
        is_stalled = 0 < orders.stall_seconds < now - traffic.active_at
        is_stuck = any(request.is_held or (request.is_sent and is_stalled) for request in traffic.pending)
        if not is_stuck or was_linked != is_linked():
            due, was_linked = now + _RETURN_SECONDS, is_linked()
        elif now >= due and was_linked and orders.daemon_pid:
            # This resumes a daemon that was stopped, as by Ctrl-Z, and does nothing to one that runs.
            with suppress(OSError):
                os.kill(orders.daemon_pid, signal.SIGCONT)
            due = now + _RETURN_SECONDS
        elif now >= due and not was_linked and orders.daemon_command and not is_retiring():
            _start_daemon(orders)
            due = now + _RETRY_SECONDS


def _start_daemon(orders: Orders) -> None:
    """The environment is that of the last daemon. The proxy's own may say what an earlier one was to run."""
    log("A request waits for the server and no daemon runs, so one is started.")
    try:
        daemon = subprocess.Popen(
            orders.daemon_command,
            env=orders.daemon_environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        threading.Thread(target=daemon.wait, daemon=True).start()
    except OSError as error:
        log(f"Cannot run {orders.daemon_command[0]}: {error.strerror}.")


def log(message: str) -> None:
    with suppress(OSError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), "proxy:", message, file=sys.stderr, flush=True)
