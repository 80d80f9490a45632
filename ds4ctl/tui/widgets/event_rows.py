"""A ledger event as a row of a table. Its kind defines how an event looks and reads."""

import time
from collections.abc import Callable

from ds4ctl.api.events import AlertEvent, Event
from ds4ctl.tui.widgets.table import Column

_DAY = 86400


def time_cell(moment: float, now: float) -> tuple[str, str]:
    form = "%H:%M:%S" if abs(now - moment) < _DAY else "%b %d"
    return time.strftime(form, time.localtime(moment)), "muted"


def _kind_cell(event: Event) -> tuple[str, str]:
    if isinstance(event, AlertEvent) and event.alert == "recovered":
        return "● recovered", "good"
    return f"{event.glyph} {event.kind}", event.tone


def _description_cell(event: Event) -> tuple[str, str]:
    return event.describe(), "muted" if event.tone == "muted" else "plain"


def event_columns(clock: Callable[[], float]) -> list[Column[Event]]:
    return [
        Column("Time", 8, lambda event: time_cell(event.time, clock())),
        Column("Event", 14, _kind_cell),
        Column("What happened", None, _description_cell),
    ]
