"""The whole ledger."""

from typing import get_args

from ds4ctl.api.event_base import Group
from ds4ctl.api.events import Event, kinds_where
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.ledger.view import LedgerView
from ds4ctl.tui.views.ledger.window import NamedList
from ds4ctl.tui.widgets.event_rows import event_columns


class EventsView(LedgerView[Event]):
    NAME = "Events"
    FILTER_HINT = "words in any event, or a checkpoint's name"

    def __init__(self, session: Session) -> None:
        lists = [NamedList("All", Event), *map(_group_list, get_args(Group))]
        super().__init__(session, event_columns(session.clock), lists, _searched_text)


def _group_list(group: Group) -> NamedList[Event]:
    return NamedList(group, Event, kinds_where(lambda kind: kind.group == group))


def _searched_text(event: Event) -> str:
    return f"{event.kind} {event.describe()} {event.file or ''}"
