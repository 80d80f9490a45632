"""A ledger event as a row of a table."""

import time
from collections.abc import Callable

from ds4ctl.cache.ledger.describe import describe_event
from ds4ctl.tui.feeds.feed import Json
from ds4ctl.tui.widgets.table import Column

_LOOKS = {
    "request": ("›", "plain"),
    "hit": ("●", "good"),
    "miss": ("○", "muted"),
    "store": ("+", "accent"),
    "restored": ("+", "accent"),
    "consumed": ("−", "muted"),
    "replaced": ("−", "muted"),
    "deletion": ("−", "accent"),
    "eviction": ("−", "warn"),
    "discarded": ("−", "warn"),
    "store-skipped": ("○", "warn"),
    "excursion-start": ("▲", "bad"),
    "excursion": ("▲", "bad"),
    "alert": ("▲", "bad"),
    "store-failed": ("✖", "bad"),
    "load-failed": ("✖", "bad"),
    "engine-error": ("✖", "bad"),
}
_SHORT_KINDS = {
    "store-skipped": "skipped",
    "excursion-start": "excursion",
    "store-failed": "not saved",
    "load-failed": "not read",
    "engine-error": "error",
}
_DAY = 86400


def time_column(clock: Callable[[], float]) -> Column[Json]:
    def cell(event: Json) -> tuple[str, str]:
        form = "%H:%M:%S" if abs(clock() - event["time"]) < _DAY else "%b %d"
        return time.strftime(form, time.localtime(event["time"])), "muted"

    return Column("Time", 8, cell)


def kind_word(event: Json) -> str:
    return str(_SHORT_KINDS.get(event["kind"], event["kind"]))


def _kind(event: Json) -> tuple[str, str]:
    glyph, tone = _LOOKS.get(event["kind"], ("◆", "accent"))
    return f"{glyph} {kind_word(event)}", tone


def _story(event: Json) -> tuple[str, str]:
    return describe_event(event), "muted" if _kind(event)[1] == "muted" else "plain"


def event_columns(clock: Callable[[], float]) -> list[Column[Json]]:
    return [time_column(clock), Column("Event", 11, _kind), Column("What happened", None, _story)]
