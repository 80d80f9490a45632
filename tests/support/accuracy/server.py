"""The simulated server's slot and disk cache in this process, on a clock that takes no real time."""

import hashlib
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

from ds4ctl.demo.server import disk, log, main, slot
from ds4ctl.demo.server.api import Chat
from ds4ctl.demo.server.eras import ERAS
from ds4ctl.demo.server.faults import Faults
from ds4ctl.demo.server.options import parse
from ds4ctl.demo.server.transcript import TOKEN_BYTES

START = time.mktime((2026, 3, 2, 9, 0, 0, 0, 0, -1))


class Clock:
    def __init__(self):
        self.now = START

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += seconds

    def strftime(self, pattern):
        return time.strftime(pattern, time.localtime(self.now))


class _Chat(Chat):
    """It is its own connection. With `stop_after`, it streams, and leaves after that many tokens."""

    def __init__(self, messages, reply_tokens, stop_after):
        super().__init__(self, {"messages": messages, "max_tokens": reply_tokens, "stream": bool(stop_after)})
        self.reply, self._stop_after = "", stop_after

    def hung_up(self):
        return False

    def keep_alive(self):
        pass

    def open_stream(self, usage):
        return True

    def stream(self, text):
        self.reply += text
        return len(self.reply) < self._stop_after * TOKEN_BYTES

    def close_stream(self, finish, usage):
        self.usage = usage
        return False

    def answer(self, text, finish, usage):
        self.reply, self.usage = text, usage


class Server:
    def __init__(self, folder, era):
        self.folder, self.era = folder, ERAS[era]
        self.clock, self.lines, self._slot = Clock(), [], None
        self.stored = {}
        """The tokens and the bytes of each text that was ever saved, by its digest."""

    def start(self, args, has_cache=True):
        """Stops the last run, if there is one."""
        if self._slot:
            log.server("shutdown requested, draining requests")
            self._slot.save_for_shutdown()
            self.clock.sleep(60)
        options = parse(["--kv-disk-dir", self.folder] * has_cache + list(args), self.era.is_late)
        main._report_memory(options, self.era, "metal")
        cache = disk.DiskCache(options, self.era)
        cache.open()
        cache.store = partial(self._note_store, cache.store)
        self._slot = slot.Slot(options, self.era, cache, Faults(""), threading.Event())
        log.server("listening on http://127.0.0.1:8000")

    def _note_store(self, store, text, tokens, *args, **options):
        self.stored[hashlib.sha1(text).digest()] = tokens, len(text)
        store(text, tokens, *args, **options)

    def ask(self, messages, reply_tokens, stop_after=None):
        """The request, with its `reply` and `usage`."""
        request = _Chat(messages, reply_tokens, stop_after)
        self._slot.serve(request)
        return request


@contextmanager
def simulated_server(era, prefill_speed):
    speeds = {"PREFILL_TPS": prefill_speed, "DECODE_TPS": 30, "SAVE_MIB_PER_SECOND": 2000}
    with ExitStack() as stack:
        server = Server(stack.enter_context(TemporaryDirectory()), era)
        stack.enter_context(patch.dict("os.environ", {f"DS4_SIM_{k}": str(v) for k, v in speeds.items()}))
        stack.enter_context(patch.object(log, "_write", server.lines.append))
        for module in (slot, disk, log):
            stack.enter_context(patch.object(module, "time", server.clock))
        yield server
