"""The live list of events, newest first. Only the rows in sight are ever put into words."""

import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.segment import Segment
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ds4ctl.cache.narration import narrate
from ds4ctl.text import one_line
from ds4ctl.tui.feed import KEPT_EVENTS, Json
from ds4ctl.tui.framing import QuickRows

_LOOKS = {
    "request": ("›", "plain"),
    "hit": ("●", "good"),
    "miss": ("○", "muted"),
    "store": ("+", "accent"),
    "consumed": ("−", "muted"),
    "replaced": ("−", "muted"),
    "eviction": ("−", "warn"),
    "deletion": ("−", "accent"),
    "alert": ("▲", "warn"),
    "discarded": ("−", "warn"),
    "store-skipped": ("○", "warn"),
    "excursion-start": ("▲", "bad"),
    "excursion": ("▲", "bad"),
    "store-failed": ("✖", "bad"),
    "load-failed": ("✖", "bad"),
    "engine-error": ("✖", "bad"),
}
_KIND_WIDTH = 9
_DAY = 86400


class EventList(ScrollView, QuickRows, can_focus=True):
    BORDER_TITLE = "Events"
    COMPONENT_CLASSES: ClassVar[set[str]] = {
        f"events--{tone}" for tone in ("plain", "muted", "accent", "good", "warn", "bad")
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "scroll_down", "Scroll", key_display="↑↓"),
        Binding("up,k", "scroll_up", "Scroll", show=False),
        Binding("g", "scroll_home", "Newest", show=False),
        Binding("G", "scroll_end", "Oldest", show=False),
    ]

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(classes="panel")
        self.events: list[Json] = []
        self._clock = clock
        self._when_empty = ""

    def add(self, events: Sequence[Json], replace: bool = False) -> None:
        """Takes them oldest first. Someone who has scrolled back stays on the row that they were reading."""
        if not events and not replace:
            return
        top = self.scroll_offset.y
        reading = self.events[top] if 0 < top < len(self.events) else None
        self.events = [*reversed(events), *(() if replace else self.events)][:KEPT_EVENTS]
        self.set_extent(Size(0, len(self.events)))
        if reading:
            row = self.events.index(reading) if reading in self.events else len(self.events)
            self.scroll_to(y=row, animate=False, immediate=True)
        self.refresh()

    def say_when_empty(self, hint: str) -> None:
        if hint != self._when_empty:
            self._when_empty = hint
            self.refresh()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.border_subtitle = f"{round(new_value)} newer above" if round(new_value) else ""

    def render_lines(self, crop: Region) -> list[Strip]:
        self._looks = {name: self.get_component_rich_style(name) for name in self.COMPONENT_CLASSES}
        self._width = self.scrollable_content_region.width
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        row, width, plain = y + self.scroll_offset.y, self._width, self._looks["events--plain"]
        if row < len(self.events):
            cells = self._cells(self.events[row])
        else:
            cells = [(self._when_empty if row == 0 else "", "muted")]
        strip = Strip([Segment(one_line(text), self._looks[f"events--{tone}"]) for text, tone in cells])
        if strip.cell_length > width:
            strip = Strip([*strip.crop(0, width - 1), Segment("…", plain)])
        return strip.adjust_cell_length(width, plain)

    def _cells(self, event: Json) -> list[tuple[str, str]]:
        glyph, tone = _LOOKS.get(event["kind"], ("◆", "accent"))
        form = "%H:%M:%S" if abs(self._clock() - event["time"]) < _DAY else "%b %d  "
        return [
            (f"{time.strftime(form, time.localtime(event['time']))}  ", "muted"),
            (f"{glyph} {event['kind']:<{_KIND_WIDTH}}  ", tone),
            (narrate(event), "muted" if tone == "muted" else "plain"),
        ]
