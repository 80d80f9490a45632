"""A feed that a test drives, and a node's status to put in it."""

import asyncio
from copy import deepcopy
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.units import GIB, MIB
from tests.tui.captured import CapturedFeed

NOW = 1_780_000_000
COMMIT = "84cc882352757baf628a1776badf7cc54d584e28"
URL = "http://127.0.0.1:8000"

_STATUS = {
    "daemon": {"pid": 4100, "started_at": NOW - 90_000, "activity": None},
    "server": {
        "state": "serving",
        "reason": "it answers",
        "since": NOW - 11_520,
        "pid": 4242,
        "url": URL,
        "commit": COMMIT,
        "backend": "metal",
        "restarts": 1,
        "pending": [],
        "failure": None,
    },
    "pin": {"commit": COMMIT, "mode": "pinned", "reason": None},
    "cache": {
        "dir": "/kv",
        "entries": 41,
        "bytes": 27 * GIB,
        "ignored_files": 2,
        "ignored_bytes": 300 * MIB,
        "budget_bytes": 32 * GIB,
        "over_budget": False,
        "excursions": 7,
        "excursion": None,
    },
    "totals": {
        "requests": 1500,
        "prompt_tokens": 48_000_000,
        "cached_tokens": 43_700_000,
        "stores": 212,
        "disk_hits": 164,
        "live_hits": 1290,
        "evictions": 171,
    },
    "requests": [],
    "warnings": [],
    "findings": [],
    "host": None,
}
PREFILL = {
    "phase": "prefill",
    "prompt_tokens": 42_000,
    "cached_tokens": 30_720,
    "prefilled_tokens": 4096,
    "source": "disk",
    "prefill_speed": 312.4,
    "decode_speed": None,
    "output_tokens": None,
    "started_at": NOW - 16,
    "updated_at": NOW - 3,
    **dict.fromkeys(("file", "load_seconds", "live_tokens", "common_tokens", "prefill_seconds")),
    **dict.fromkeys(("seconds", "outcome", "error")),
}
HOST = {
    "memory_total_bytes": 128 * GIB,
    "memory_available_bytes": 21 * GIB,
    "disk": {"total_bytes": 1858 * GIB, "free_bytes": 612 * GIB},
    "gpus": [
        {
            "busy_percent": 87,
            "memory_used_bytes": 92 * GIB,
            "memory_total_bytes": None,
            "temperature_celsius": 71,
            "power_watts": None,
        }
    ],
}
FINDING = {
    "id": "evicted-before-use",
    "summary": "12 checkpoints were evicted just before they were needed.",
    "evidence": [],
    "seconds_lost": 310,
    "remedy": 'Set cache.policy = "lineage".',
}


def status(**changes):
    result = deepcopy(_STATUS)
    for part, change in changes.items():
        result[part] = result[part] | change if isinstance(change, dict) else change
    return result


def event(number, kind, **fields):
    blank = {"file": None, "tokens": None, "size": None}
    return {"id": number, "time": NOW - 600 + number, "kind": kind, **blank, **fields}


def notice(number, message=None):
    return event(number, "notice", message=message or f"notice {number}.")


_FILE = {"file": "9f2c41d07be35a68.kv", "tokens": 30_720, "size": 426 * MIB}
_REQUEST = {"prompt_tokens": 31_000, "outcome": "stop", "error": None}
_SPELL = {"start": NOW - 9, "end": NOW - 7, "peak_bytes": 32 * GIB + 380 * MIB, "budget_bytes": 32 * GIB}
EVENTS = [
    event(1, "server", state="serving", reason="it answers"),
    event(2, "request", **_REQUEST, cached_tokens=0, source="cold", prefill_seconds=98.0),
    event(3, "miss", live_tokens=31_200, common_tokens=2_500),
    event(4, "store", **_FILE, reason="evict"),
    event(5, "eviction", **_FILE | {"file": "03ab77c1d2e4f590.kv"}, hits=0),
    event(6, "excursion", **_SPELL, cause="overshoot"),
    event(7, "hit", **_FILE, seconds=0.21),
    event(8, "request", **_REQUEST, cached_tokens=30_720, source="disk", prefill_seconds=1.4),
]


class CannedFeed:
    title = "studio: /home/me/.local/state/ds4ctl"
    home = Home(Path("/nonexistent/ds4ctl"))

    def __init__(self, *news):
        self._queue = asyncio.Queue()
        for item in news:
            self.push(item)

    def push(self, news):
        self._queue.put_nowait(news)

    async def follow(self):
        while True:
            yield await self._queue.get()

    async def read(self, query):
        raise Failed("There is no history yet.", "It begins with the first `ds4ctl up`.")

    async def cache(self):
        raise Failed("This node has no cache yet.", "Run `ds4ctl up`.")

    def logs(self):
        return []


def captured_feed(name):
    """A feed on a capture such as "may-mixed", and its frozen time: `Session(feed, clock=lambda: now)`."""
    feed = CapturedFeed(name, status())
    return feed, feed.now
