"""The words on screen. Text enters only through `words`, which never reads it as markup."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from textual.content import Content

from ds4ctl.api.builds import PatchInfo
from ds4ctl.api.cache import CacheListing, CacheSummary
from ds4ctl.api.findings import Finding
from ds4ctl.api.status import Status
from ds4ctl.text import one_line
from ds4ctl.units import format_duration, format_share, format_size

GOOD, WARN, BAD, ACCENT, MUTED = "$success", "$warning", "$error", "$primary", "$muted"
COLOURS = {"plain": "", "muted": MUTED, "accent": ACCENT, "good": GOOD, "warn": WARN, "bad": BAD}
"""The colour of each tone. Tables, charts and events name a tone, and the theme decides its colour."""
STATES = {
    "serving": ("●", "good"),
    "sleeping": ("◌", "good"),
    "starting": ("◐", "warn"),
    "stopping": ("◑", "warn"),
    "backoff": ("▲", "warn"),
    "stopped": ("○", "muted"),
    "failed": ("✖", "bad"),
    "disconnected": ("✖", "bad"),
}
SHORT_NAME = 10
"""How many characters of a checkpoint's name are shown."""
# A label has a style of its own, so that `wrapped` can tell it from other muted text.
_LABEL = f"not italic {MUTED}"


@dataclass(frozen=True)
class Figure:
    value: str
    remark: str
    tone: str = "plain"
    """A figure has a colour only when something is wrong."""


def words(text: str, style: str = "") -> Content:
    return Content.styled(one_line(text), style) if style else Content(one_line(text))


def lines(*parts: Content) -> Content:
    return Content("\n").join(parts)


def fields(pairs: Sequence[tuple[str, str | Content]]) -> Content:
    width = max((len(label) for label, _ in pairs), default=0) + 2
    return lines(
        *(
            words(label.ljust(width), _LABEL) + (words(value) if isinstance(value, str) else value)
            for label, value in pairs
        )
    )


def wrapped(text: Content, width: int) -> list[Content]:
    """A field's value wraps in its own column, clear of the labels."""
    rows = []
    for line in text.split(allow_blank=True):
        indent = next((span.end for span in line.spans if span.style == _LABEL and span.end < width), 0)
        if line.cell_length <= width:
            rows.append(line)
        else:
            parts = line[indent:].wrap(max(width - indent, 2))
            rows += ((words(" " * indent) if at else line[:indent]) + part for at, part in enumerate(parts))
    return rows


def facts(*parts: object) -> str:
    """Joins the parts that are not empty."""
    return " · ".join(str(part) for part in parts if part)


def state_word(state: str) -> Content:
    glyph, tone = STATES.get(state, STATES["stopped"])
    return words(f"{glyph} {state}", f"bold {COLOURS[tone]}")


def age(then: float | None, now: float) -> str:
    """The age is coarse, so that an idle screen is rarely drawn."""
    if not then:
        return "n/a"
    units = ((86400, "d"), (3600, "h"), (60, "m"))
    return next((f"{int((now - then) // size)}{unit}" for size, unit in units if now - then >= size), "<1m")


def brief_time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.1 else format_duration(seconds)


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.0f}"


def speed(tokens_a_second: float | None) -> str:
    if tokens_a_second is None:
        return "n/a"
    return f"{tokens_a_second:,.{0 if tokens_a_second >= 100 else 1}f} t/s"


def stacked_bar(parts: Sequence[float], looks: Sequence[tuple[str, str]], width: int) -> Content:
    """Each part gets its share of the width, in the pattern and colour that `looks` has for it."""
    bar, total = Content(), sum(parts) or 1
    for passed, (pattern, colour) in zip(accumulate(parts), looks, strict=False):
        bar += words(pattern * (round(width * passed / total) - len(bar)), colour)
    return bar


def gauge(cache: CacheSummary | CacheListing, width: int) -> Content:
    """A bar of the cache's use against its budget. Any excess is hatched, so that it shows without colour."""
    used, budget = cache.bytes, cache.budget_bytes
    if used is None:
        advice = "" if cache.dir else "; add --dir DIR to see it"
        return words(f"n/a of {format_size(budget)}", "bold") + words(advice, MUTED)
    if not budget:
        return words(format_size(used), "bold") + words("  the budget is not known", MUTED)
    over = used > budget
    label = words(f" {format_size(used)} of {format_size(budget)} ")
    share = f"{format_share(used, budget):>4}"
    label += words(f"{share} OVER BUDGET", f"bold {BAD}") if over else words(share, "bold")
    room = max(width - label.cell_length, 4)
    if over:
        within = min(round((room - 1) * budget / used), room - 2)
        return words("█" * within, WARN) + words("┃") + words("▒" * (room - 1 - within), BAD) + label
    filled = max(round(room * used / budget), 1) if used else 0
    return words("█" * filled, ACCENT) + words("─" * (room - filled), MUTED) + label


def needing_attention(status: Status) -> list[Finding]:
    return [finding for finding in status.findings if not finding.is_minor]


def queue_in_brief(status: Status, now: float) -> str:
    """How many requests wait and for how long, or nothing."""
    if not status.waiting:
        return ""
    longest = format_duration(now - min(request.arrived_at for request in status.waiting))
    count = len(status.waiting)
    return f"1 waiting for {longest}" if count == 1 else f"{count:,} waiting, the first for {longest}"


def remedy_on_screen(finding: Finding) -> str:
    """A key does here what the command does in a shell."""
    return re.sub(r"`ds4ctl (doctor --show-text|cache diff)`", "In Requests, `d`", finding.remedy)


def no_events_hint(status: Status, noun: str = "events") -> str:
    if status.totals is None:
        return "Events come from the server's log. Add --log FILE to see them."
    return f"No {noun} yet. Send a request to {status.server.url or 'the server'}."


def on_top(patches: Sequence[PatchInfo], edits: str | None) -> str:
    """What a build has besides its commit, or nothing."""
    if edits:
        return "+ local edits"
    return f"+ {len(patches)} patch{'es' * (len(patches) > 1)}" if patches else ""


def time_cell(moment: float, now: float) -> tuple[str, str]:
    form = "%H:%M:%S" if abs(now - moment) < 86400 else "%b %d"
    return time.strftime(form, time.localtime(moment)), "muted"
