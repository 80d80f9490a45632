"""Telling systemd that the daemon is ready and alive. Anywhere else, this does nothing."""

import asyncio
import os
import socket
from collections.abc import MutableMapping
from contextlib import suppress

_PINGS_PER_TIMEOUT = 4
_EXTENSION_SECONDS = 120
_EXTEND_EVERY_SECONDS = 0.5


class SystemdNotifier:
    def __init__(self, environ: MutableMapping[str, str]) -> None:
        """Takes systemd's variables out of `environ`, so that no child can speak in our name."""
        self._address = environ.pop("NOTIFY_SOCKET", "")
        timeout, pid = environ.pop("WATCHDOG_USEC", ""), environ.pop("WATCHDOG_PID", "")
        is_ours = timeout.isdecimal() and pid in ("", str(os.getpid()))
        self._watchdog_seconds = int(timeout) / 1e6 if is_ours else 0

    async def stay_alive(self) -> None:
        """Runs on the event loop, so the pings end if that gets stuck."""
        self._send("READY=1")
        while self._address and self._watchdog_seconds:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / _PINGS_PER_TIMEOUT)

    async def ask_for_time(self) -> None:
        """While stopping. The supervisor gives up on a server that makes no progress, so systemd need not."""
        while self._address:
            self._send(f"EXTEND_TIMEOUT_USEC={_EXTENSION_SECONDS * 10**6}")
            await asyncio.sleep(_EXTEND_EVERY_SECONDS)

    def _send(self, message: str) -> None:
        if not self._address:
            return
        address = "\0" + self._address[1:] if self._address.startswith("@") else self._address
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(message.encode(), address)
