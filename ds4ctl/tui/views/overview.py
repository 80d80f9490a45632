"""The node at a glance."""

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content

from ds4ctl.tui import wording
from ds4ctl.tui.event_list import EventList
from ds4ctl.tui.feed import Json
from ds4ctl.tui.panels import BudgetGauge, Lines, Tile
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import View

_TILES = {"hit-rate": "Hit rate", "hits": "Hits", "evictions": "Evictions", "excursions": "Excursions"}


class OverviewView(View):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._clock = clock = session.clock
        self._status: Json | None = None
        self._connected = False
        self._server = Lines("Server", id="server", classes="panel")
        self._pin = Lines("Pin", id="pin", classes="panel")
        self._gauge = BudgetGauge(classes="panel")
        self._tiles = {name: Tile(title, name) for name, title in _TILES.items()}
        self._notices = Lines()
        self._attention = VerticalScroll(self._notices, id="attention", classes="panel")
        self._attention.border_title = "Needs attention"
        self._events = EventList(clock)

    def compose(self) -> ComposeResult:
        yield Horizontal(self._server, self._pin, id="node")
        yield self._gauge
        yield Horizontal(*self._tiles.values(), id="figures")
        yield self._attention
        yield self._events

    def on_mount(self) -> None:
        self._server.show(wording.state_word("connecting"))
        self._pin.show(wording.words("n/a", "bold"))
        self._show_notices(Content())

    def tick(self) -> None:
        self._show_server()

    def catch_up(self) -> None:
        self._connected = self.session.connected
        self.set_class(not self._connected, "stale")
        if news := self.session.outage:
            self._server.show(wording.disconnected_lines(self._status))
            self._show_notices(wording.outage_notice(news))
            self._events.say_when_empty("Events appear here once the daemon answers.")
            return
        status = self._status = self.session.status
        if not status:
            return
        self._show_server()
        self._pin.show(wording.pin_lines(status))
        self._gauge.show(status["cache"])
        for name, figure in wording.figures(status).items():
            self._tiles[name].show(figure)
        self._show_notices(wording.notices(status))
        self._events.say_when_empty(wording.no_events_hint(status))
        self._events.add(list(self.session.events), replace=True)

    def _show_server(self) -> None:
        if self._status and self._connected:
            self._server.show(wording.server_lines(self._status, self._clock()))

    def _show_notices(self, notices: Content) -> None:
        self._notices.show(notices, resize=True)
        self._attention.display = bool(notices)
