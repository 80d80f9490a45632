"""The whole ledger, with each turn as one line until it is opened."""

from collections.abc import Sequence
from typing import ClassVar, get_args

from textual.binding import Binding, BindingType

from ds4ctl.api.event_base import Group
from ds4ctl.api.events import (
    AlertEvent,
    DeletionEvent,
    Event,
    ProxiedEvent,
    RequestEvent,
    is_step_of_a_turn,
    kinds_where,
)
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.ledger.request_rows import open_rows
from ds4ctl.tui.views.ledger.view import LedgerView
from ds4ctl.tui.views.ledger.window import NamedList
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import time_cell


def _comes_before_its_request(event: Event) -> bool:
    """In a full cache the governor deletes for each turn, so that is routine too."""
    if isinstance(event, DeletionEvent):
        return event.by == "governor"
    return is_step_of_a_turn(event) and not isinstance(event, ProxiedEvent)


def steps_by_turn(events: Sequence[Event]) -> dict[int | None, list[Event]]:
    """The routine events of each turn, by the id of its `request` event. Both lists are oldest first.

    The server logs a turn's steps before its end. Evictions and failures keep their own lines.
    """
    steps: dict[int | None, list[Event]] = {}
    turn_by_request_id = {}
    pending: list[Event] = []
    for event in events:
        if isinstance(event, RequestEvent):
            # The governor also deletes while the server is idle, and that is no part of the next turn.
            begin = event.arrived_at or event.started_at
            steps[event.id] = [step for step in pending if step.kind != "deletion" or step.time >= begin]
            pending = []
            turn_by_request_id[event.request_id] = event.id
        elif event.kind == "listening":
            pending = []
        elif _comes_before_its_request(event):
            pending.append(event)
    for event in events:
        if isinstance(event, ProxiedEvent) and event.request_id and event.request_id in turn_by_request_id:
            steps[turn_by_request_id[event.request_id]].append(event)
    return steps


class EventsView(LedgerView[Event]):
    NAME = "Events"
    FILTER_HINT = "words in any event, or a checkpoint's name"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "open", "Open", tooltip="Show or hide the steps of a turn")
    ]

    def __init__(self, session: Session) -> None:
        lists: list[NamedList[Event]] = [NamedList("All", _itself), *map(_group_list, get_args(Group))]
        columns: list[Column[Event]] = [
            Column("Time", 8, lambda event: time_cell(event.time, session.clock())),
            Column("Event", 14, self._kind_cell),
            Column(
                "What happened", None, lambda e: (e.describe(), "muted" if e.tone == "muted" else "plain")
            ),
        ]
        super().__init__(session, columns, lists, _searched_text)
        self._turn_of: dict[int | None, int | None] = {}
        """The id of each step's request."""
        self._opened: set[int | None] = set()

    def in_flight(self) -> list[Event]:
        """A turn has its line from its start, so that its steps do not show until it ends."""
        return [row for row in open_rows(self.session) if row.state == "running" and self.list_index == 0]

    def folded(self, rows: list[Event]) -> list[Event]:
        """A search shows every match, so it folds nothing."""
        steps = {} if self.filter else steps_by_turn(rows[::-1])
        self._turn_of = {step.id: turn for turn, each in steps.items() for step in each}
        shown = []
        for row in rows:
            if row.id not in self._turn_of:
                shown += [row, *(steps.get(row.id, ()) if row.id in self._opened else ())]
        return shown

    def _kind_cell(self, event: Event) -> tuple[str, str]:
        if isinstance(event, AlertEvent) and event.alert == "recovered":
            return "● recovered", "good"
        kind, tone = f"{event.glyph} {event.kind}", event.tone
        if event.id in self._turn_of:
            return f"  {kind}", tone
        return kind.replace("›", "▾") if event.id in self._opened else kind, tone

    def action_open(self) -> None:
        if row := self.table.current:
            turn = self._turn_of.get(row.id, row.id)
            self.table.action_move([each.id for each in self.table.rows].index(turn) - self.table.cursor)
            self._opened ^= {turn}
            self.show_and_read_more()
            self.table.refresh()


def _itself(event: Event) -> Event:
    return event


def _group_list(group: Group) -> NamedList[Event]:
    return NamedList(group, _itself, kinds_where(lambda kind: kind.group == group))


def _searched_text(event: Event) -> str:
    return f"{event.kind} {event.describe()} {event.file or ''}"
