"""Findings about a disk cache that is missing or bypassed, or that cannot write or read its files."""

import math
import re

from ds4ctl.api import events as ev
from ds4ctl.api.findings import SettingChange
from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import Example, FindingCounts, Line, Period
from ds4ctl.doctor.detector import Detector, fails_repeatedly, is_disk_hit
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import counted

_TOO_LARGE = re.compile(r"exceeds budget|too large|overflowed")
_STORE_FAILURE_FORMS = ("budget", "staging", "space")


class NoDiskCache(Detector):
    id = "no-disk-cache"
    is_breakage = True
    closes_when_quiet = False
    _listening_at = 0.0

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ListeningEvent):
            self._listening_at = event.time
        elif isinstance(event, (ev.StoreFailedEvent, ev.StoreSkippedEvent)) and _is_about_directory(event):
            self.count(event.time, "directory", [Line(event.time, event.message)])

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return self.context.setup.has_cache is False

    def total_counts(self, period: Period) -> FindingCounts:
        counts = period.findings[self.id]
        # The current run counts however long ago it started, unless its prompts are too short to cache.
        if self.context.setup.has_cache is False and not self.context.conversations.are_all_tiny:
            line = Line(self._listening_at, "listening, with no `KV disk cache` line before it")
            counts.count += 1
            counts.examples.insert(0, Example(0, [line]))
        return counts

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return "The server ran with no disk cache"

    def remedy_in_place(self, counts: FindingCounts, setup: ServerSetup) -> str | None:
        return "The server has a disk cache." if setup.has_cache else None

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if setup.managed or counts.forms["directory"]:
            return "Make the cache directory writable, or name another, and restart the server."
        return "Start the server with `--kv-disk-dir DIR --kv-disk-space-mb 32768`."


class StoreFailing(Detector):
    id = "store-failing"
    is_breakage = True
    _last_store_failed = False
    _budget: int | None = None

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ListeningEvent):
            counts = self.context.counts.latest(self.id)
            if counts and counts.forms["budget"] and (event.budget_bytes or 0) > (self._budget or math.inf):
                self.close(event.time, "The budget was raised.")
            self._budget = event.budget_bytes
        if isinstance(event, (ev.ListeningEvent, ev.StoreEvent)):
            self._last_store_failed = False
        elif isinstance(event, (ev.StoreFailedEvent, ev.StoreSkippedEvent)):
            is_failure = isinstance(event, ev.StoreFailedEvent) or _TOO_LARGE.search(event.message)
            if is_failure and not _is_about_directory(event):
                self._last_store_failed = True
                form = next((word for word in _STORE_FAILURE_FORMS if word in event.message), "")
                self.count(event.time, form, [Line(event.time, event.message)])

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return self._last_store_failed

    def shows_cure(self, event: ev.Event) -> bool:
        return isinstance(event, ev.StoreEvent)

    def change(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> SettingChange | None:
        is_too_small = counts.commonest(*_STORE_FAILURE_FORMS) == "budget"
        return setup.budget_change(setup.larger_budget) if is_too_small and setup.larger_budget else None

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return fails_repeatedly(counts, period)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return f"A checkpoint could not be written ({counted(_failures(counts), 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        match counts.commonest(*_STORE_FAILURE_FORMS):
            case "budget":
                advice = setup.how_to_raise_budget(setup.larger_budget)
                return f"One checkpoint is larger than the whole budget. {advice}"
            case "staging":
                return "Free space in /tmp, where each checkpoint is staged whatever TMPDIR says."
            case "space":
                return "Free space on the cache's disk, or lower the budget to what it can hold."
        return "Check that the cache directory exists and is writable, and that its disk has room."


class LoadFailing(Detector):
    id = "load-failing"
    is_breakage = True

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.LoadFailedEvent):
            form = "format" if "version" in event.message else ""
            text = f"kv cache load failed {(event.file or '')[:12]}: {event.message}"
        elif isinstance(event, ev.DiscardedEvent) and event.reason == "corrupt":
            form, text = "corrupt", f"kv cache discarded corrupt {(event.file or '')[:12]}"
        else:
            return
        self.count(event.time, form, [Line(event.time, text)])

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.miss is not None and diagnosis.miss.load_failed

    def shows_cure(self, event: ev.Event) -> bool:
        return is_disk_hit(event)

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return fails_repeatedly(counts, period)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return f"A checkpoint could not be loaded ({counted(_failures(counts), 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if counts.forms["format"]:
            return "Another build wrote these files. Give each build its own cache directory."
        if counts.forms["corrupt"] == _failures(counts):
            return "The server removed these files. If it goes on, check the disk."
        where = "" if setup.managed else " --dir DIR"
        return f"The file stays and hides shorter ones, so delete it: `ds4ctl cache prune NAME{where}`."


def _is_about_directory(event: ev.StoreFailedEvent | ev.StoreSkippedEvent) -> bool:
    return "KV cache directory" in event.message


def _failures(counts: FindingCounts) -> int:
    """`count` also includes the turns that suffered from the failures."""
    return counts.count - counts.charged_turns


class ImagesBypassCache(Detector):
    id = "images-bypass-cache"

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.classification.turn.lost_cache_to_images

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return fails_repeatedly(counts, period)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        return (
            f"In {counted(counts.count, 'request')} the images differed from those in memory, "
            "and a request with images never uses the disk cache"
        )

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        advice = "Have the client keep earlier images as they were"
        if counts.forms["side"] + counts.forms["rival"] > counts.count / 2:
            advice = "Keep other requests away while a conversation has images"
        return f"{advice}, or ask about images in a separate short conversation."
