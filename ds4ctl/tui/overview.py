"""The node at a glance."""

from collections.abc import Callable

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content

from ds4ctl.tui import wording
from ds4ctl.tui.event_list import EventList
from ds4ctl.tui.feed import Json, Outage, Report
from ds4ctl.tui.panels import BudgetGauge, Lines, Tile

_TILES = {"hit-rate": "Hit rate", "hits": "Hits", "evictions": "Evictions", "excursions": "Excursions"}


class Overview(Vertical):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        self._clock = clock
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
        self.set_interval(1, self._show_server)

    def show(self, news: Report | Outage) -> None:
        self._connected = isinstance(news, Report)
        self.set_class(not self._connected, "stale")
        if isinstance(news, Outage):
            self._server.show(wording.disconnected_lines(self._status))
            self._show_notices(wording.outage_notice(news))
            self._events.say_when_empty("Events appear here once the daemon answers.")
            return
        status = self._status = news.status
        self._show_server()
        self._pin.show(wording.pin_lines(status))
        self._gauge.show(status["cache"])
        for name, figure in wording.figures(status).items():
            self._tiles[name].show(figure)
        self._show_notices(wording.notices(status))
        self._events.say_when_empty(wording.no_events_hint(status))
        self._events.add(news.events, replace=news.is_first)

    def _show_server(self) -> None:
        if self._status and self._connected:
            self._server.show(wording.server_lines(self._status, self._clock()))

    def _show_notices(self, notices: Content) -> None:
        self._notices.show(notices, resize=True)
        self._attention.display = bool(notices)
