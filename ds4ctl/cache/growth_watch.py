"""Hints that one file has grown, on macOS.

FSEvents tells of writes to a file only when it is closed, and the server never closes its log.
"""

import os
import select
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

_WAIT_SECONDS = 2
# The stubs of other systems lack kqueue and its constants.
_bsd: Any = select


class FileGrowthWatch:
    def __init__(self, on_growth: Callable[[], None]) -> None:
        """`on_growth` runs on another thread."""
        self._on_growth = on_growth
        self._path: Path | None = None
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def active(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def follow(self, path: Path | None) -> None:
        if path == self._path or not hasattr(_bsd, "kqueue"):
            return
        self.close()
        self._path, self._stop = path, threading.Event()
        if path:
            self._thread = threading.Thread(target=self._watch, args=(path, self._stop), daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread = None

    def _watch(self, path: Path, stop: threading.Event) -> None:
        """An error ends the thread, and the caller then polls."""
        with suppress(OSError), closing(_bsd.kqueue()) as queue:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                flags, notes = _bsd.KQ_EV_ADD | _bsd.KQ_EV_CLEAR, _bsd.KQ_NOTE_WRITE | _bsd.KQ_NOTE_EXTEND
                queue.control([_bsd.kevent(descriptor, _bsd.KQ_FILTER_VNODE, flags, notes)], 0)
                # The file may have grown before the watch began.
                self._on_growth()
                while not stop.is_set():
                    if queue.control(None, 1, _WAIT_SECONDS):
                        self._on_growth()
            finally:
                os.close(descriptor)
