"""A ledger event as a row, and the live list of them. Its kind defines how an event looks and reads."""

import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.segment import Segment
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView

from ds4ctl.api.events import AlertEvent, Event
from ds4ctl.tui.widgets.panels import RowPanel
from ds4ctl.tui.widgets.table import Column, fit

_DAY = 86400


def time_cell(event: Event, now: float) -> tuple[str, str]:
    form = "%H:%M:%S" if abs(now - event.time) < _DAY else "%b %d"
    return time.strftime(form, time.localtime(event.time)), "muted"


def _kind_cell(event: Event) -> tuple[str, str]:
    if isinstance(event, AlertEvent) and event.alert == "recovered":
        return "● recovered", "good"
    return f"{event.glyph} {event.label}", event.tone


def _description_cell(event: Event) -> tuple[str, str]:
    return event.describe(), "muted" if event.tone == "muted" else "plain"


def event_columns(clock: Callable[[], float]) -> list[Column[Event]]:
    return [
        Column("Time", 8, lambda event: time_cell(event, clock())),
        Column("Event", 11, _kind_cell),
        Column("What happened", None, _description_cell),
    ]


class EventList(RowPanel, ScrollView, can_focus=True):
    BORDER_TITLE = "Events"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "scroll_down", "Scroll", key_display="↑↓", id="event_list.scroll_down"),
        Binding("up,k", "scroll_up", "Scroll", show=False, id="event_list.scroll_up"),
        Binding("g", "scroll_home", "Newest", show=False, id="event_list.scroll_home"),
        Binding("G", "scroll_end", "Oldest", show=False, id="event_list.scroll_end"),
    ]

    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__(classes="panel")
        self.events: list[Event] = []
        self._columns = event_columns(clock)
        self._when_empty = ""

    def show(self, events: Sequence[Event]) -> None:
        """Takes them oldest first. Someone who has scrolled back stays on the row that they were reading."""
        top = self.scroll_offset.y
        reading = self.events[top] if 0 < top < len(self.events) else None
        self.events = list(reversed(events))
        self.virtual_size = Size(0, len(self.events))
        if reading:
            row = self.events.index(reading) if reading in self.events else len(self.events)
            self.scroll_to(y=row, animate=False, immediate=True)
        self.refresh()

    def set_empty_hint(self, hint: str) -> None:
        if hint != self._when_empty:
            self._when_empty = hint
            self.refresh()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.border_subtitle = f"{round(new_value)} newer above" if round(new_value) else ""

    def row(self, y: int) -> list[Segment]:
        if (at := y + self.scroll_offset.y) >= len(self.events):
            return [Segment(fit("" if at else self._when_empty, self.row_width), self.tone_style("muted"))]
        segments, left = [], self.row_width
        for column in self._columns:
            (text, tone), width = column.toned(self.events[at]), column.width or max(left, 1)
            segments.append(Segment(fit(text, width) + "  ", self.tone_style(tone)))
            left -= width + 2
        return segments
