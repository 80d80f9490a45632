"""The whole ledger."""

from ds4ctl.cache.ledger.describe import describe_event
from ds4ctl.tui.feeds.feed import Json
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.ledger.view import LedgerView
from ds4ctl.tui.views.ledger.window import Preset
from ds4ctl.tui.widgets.event_rows import event_columns, kind_word


class EventsView(LedgerView):
    NAME = "Events"
    FILTER_HINT = "words in any event, or a checkpoint's name"
    NOUN = "events"
    PRESETS = (
        Preset("All", ()),
        Preset("Hits", ("hit", "load-failed")),
        Preset("Stores", ("store", "store-skipped", "store-failed")),
        Preset("Evictions", ("eviction", "deletion", "consumed", "discarded", "replaced", "restored")),
        Preset("Excursions", ("excursion-start", "excursion")),
        Preset("Restarts and alerts", ("server", "listening", "engine-error", "alert", "notice")),
    )

    def __init__(self, session: Session) -> None:
        super().__init__(session, event_columns(session.clock), _searched_text)


def _searched_text(event: Json) -> str:
    return f"{event['kind']} {kind_word(event)} {describe_event(event)} {event['file'] or ''}"
