"""The node at a glance."""

from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.content import Content
from textual.geometry import Size
from textual.reactive import var

from ds4ctl.api.findings import Finding
from ds4ctl.api.host import HostReading
from ds4ctl.api.status import Status
from ds4ctl.errors import Failed
from ds4ctl.ledger.timeline import Timeline
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import SecondPassed, SessionChanged, View
from ds4ctl.tui.views.ledger.window import id_of
from ds4ctl.tui.views.overview import actions
from ds4ctl.tui.views.overview import wording as say
from ds4ctl.tui.views.overview.charts import CacheChart, HitChart, MemoryChart, SpeedChart, TokenChart
from ds4ctl.tui.views.overview.plot import short_duration
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.event_rows import event_columns
from ds4ctl.tui.widgets.panels import Lines, Prose, Scroller, Tile
from ds4ctl.tui.widgets.table import Table
from ds4ctl.tui.wording import (
    GOOD,
    Figure,
    facts,
    lines,
    needing_attention,
    no_events_hint,
    state_word,
    words,
)

_SPANS = (300, 900, 3600, 6 * 3600, 86400, 7 * 86400)
_FIRST_SPAN = 3600
# The demo's whole story takes about a minute.
_DEMO_SPAN = 120
_NOTICE_ROWS, _FRAME_AND_SCROLLBAR = 4, 5


class OverviewView(View):
    NAME = "Overview"
    LAYOUTS: ClassVar = {"two-across": (120, 0), "events": (0, 28), "two-down": (0, 44)}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "next_range", "Range", tooltip="From 5 minutes to 7 days", id="overview.next_range"),
        Binding(
            "c",
            "next_chart",
            "Chart",
            tooltip="Cache, memory, tokens, hits and evictions, speeds",
            id="overview.next_chart",
        ),
        Binding(
            "f",
            "findings",
            "Findings",
            tooltip="All that needs attention; ds4ctl doctor",
            id="overview.findings",
        ),
        Binding("a", "apply", "Apply", tooltip="A remedy; ds4ctl config set", id="overview.apply"),
        Binding(
            "x", "dismiss", "Dismiss", tooltip="A finding; ds4ctl doctor --dismiss", id="overview.dismiss"
        ),
        Binding("p", "preset", "Preset", tooltip="Switch the model; ds4ctl use", id="overview.preset"),
    ]
    CHANGING_ACTIONS = frozenset({"apply", "dismiss", "preset"})

    span = var(_FIRST_SPAN, init=False)
    """The seconds that the charts cover."""
    first_chart = var(0, init=False)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._spans = (_DEMO_SPAN, *_SPANS) if session.simulated else _SPANS
        if session.simulated:
            self.set_reactive(OverviewView.span, _DEMO_SPAN)
        self._timeline = Timeline(1)
        self._readings: list[HostReading] = []
        self._readings_are_for: object = None
        self._why_no_history = "Waiting for the daemon."
        self._loaded_for: object = None
        self._loading = False
        self._tiles_drawn_from: object = None
        self._events_drawn_from: object = None
        self._server = Lines("Server", id="server", classes="panel")
        self._machine = Lines("Machine", id="machine", classes="panel")
        self._tiles = {name: Tile(title, id=name, classes="panel") for name, title in say.TILES.items()}
        self._charts = (CacheChart(), MemoryChart(), TokenChart(), HitChart(), SpeedChart())
        self._notices = Prose()
        self._attention = Scroller(self._notices, id="attention", classes="panel")
        self._events = Table(event_columns(session.clock), id_of, follows_top=True)
        self._events.border_title = "Events"
        self._choose_charts()
        # These set classes, which after mounting would restyle every widget of the view.
        self._show_notices()
        self._show_history()

    def compose(self) -> ComposeResult:
        yield Horizontal(self._server, self._machine, id="node")
        yield Horizontal(*self._tiles.values(), id="figures")
        yield Container(*self._charts, id="charts")
        yield Container(self._events, self._attention, id="lower")

    def on_resize(self) -> None:
        self.call_after_refresh(self._fill_layout)

    def _fill_layout(self) -> None:
        self._choose_charts()
        self.refresh_bindings()
        self.call_after_refresh(self.show_session)

    @property
    def _room_for_charts(self) -> int:
        if self.has_class("two-across", "two-down"):
            return len(self._charts)
        return 2 if self.has_class("two-across") or self.has_class("two-down") else 1

    def _choose_charts(self) -> None:
        for at, chart in enumerate(self._charts):
            chart.display = (at - self.first_chart) % len(self._charts) < self._room_for_charts

    @property
    def _findings(self) -> list[Finding]:
        status = self.session.status
        return needing_attention(status) if status and self.session.connected else []

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        is_possible = {
            "next_chart": self._room_for_charts < len(self._charts),
            "apply": any(finding.change for finding in self._findings),
            "dismiss": bool(self._findings),
        }
        return is_possible.get(action, True) and super().check_action(action, parameters)

    @work
    async def action_apply(self) -> None:
        await actions.apply_remedy(self.dashboard, self._findings)

    @work
    async def action_dismiss(self) -> None:
        await actions.dismiss_finding(self.dashboard, self._findings)

    @work
    async def action_preset(self) -> None:
        if home := self.session.feed.home:
            await actions.switch_preset(self.dashboard, home)

    def action_next_chart(self) -> None:
        self.first_chart = (self.first_chart + self._room_for_charts) % len(self._charts)

    def watch_first_chart(self) -> None:
        self._choose_charts()
        self.call_after_refresh(self.tick)

    def action_next_range(self) -> None:
        self.span = self._spans[(self._spans.index(self.span) + 1) % len(self._spans)]

    def watch_span(self) -> None:
        self._load_if_stale()

    def action_findings(self) -> None:
        minor = say.minor_findings(self.session.status) if self.session.status else Content()
        self.app.push_screen(Details("Findings", lines(self._notices_text() or self._all_clear(), minor)))

    @on(SessionChanged)
    def show_session(self) -> None:
        session = self.session
        self.set_class(bool(session.outage), "stale")
        self._show_server()
        self._show_notices()
        if session.status and self._events_version != self._events_drawn_from:
            self._events_drawn_from = self._events_version
            self._events.show(list(reversed(session.events)), no_events_hint(session.status))
        # After their first drawing, the charts and tiles wait for the tick, so heavy traffic costs no more.
        if self._loaded_for is None or self._tiles_drawn_from is None:
            self.tick()

    @on(SecondPassed)
    def tick(self) -> None:
        self._show_server()
        status = self.session.status
        if status and status.host and status.host.time != self._readings_are_for:
            self._readings_are_for = status.host.time
            self._load_readings(status.host)
        if not self._load_if_stale():
            self._show_history()

    def watch_is_current(self) -> None:
        self._tiles_drawn_from = None

    @property
    def _events_version(self) -> object:
        events = self.session.events
        return self.session.connections, len(events), events[-1].id if events else None

    def _load_if_stale(self) -> bool:
        status = self.session.status
        wanted = (self.span, self._events_version, status and status.cache)
        if not status or wanted == self._loaded_for or self._loading:
            return self._loading
        self._loaded_for, self._loading = wanted, True
        self._load()
        return True

    @work
    async def _load(self) -> None:
        now, span = self.session.clock(), self.span
        try:
            self._timeline = await self.session.feed.read(lambda history: history.timeline(now, span))
            self._why_no_history = ""
        except Failed as error:
            self._timeline, self._why_no_history = Timeline(1), f"{error.message} {error.hint}"
        self._loading = False
        if span == self.span:
            self._show_history()
        else:
            self._load_if_stale()

    @work(group="readings", exclusive=True)
    async def _load_readings(self, latest: HostReading) -> None:
        earlier = [
            each for each in await self.session.feed.readings() if (each.time or 0) < (latest.time or 0)
        ]
        self._readings = [*earlier, latest]
        self._show_history()

    def _show_history(self) -> None:
        status, now = self.session.status, self.session.clock()
        self._show_tiles(now)
        for chart in self._charts:
            if isinstance(chart, CacheChart):
                chart.cache = status.cache if status else None
            placeholder = _why_no_readings(status, isinstance(chart, CacheChart)) if status else ""
            placeholder = placeholder or self._why_no_history
            if isinstance(chart, MemoryChart) and status:
                chart.readings = self._readings
                placeholder = "" if self._readings else "Only the daemon reads the machine's memory."
            chart.show(self._timeline, now, self.span, placeholder)

    def _show_tiles(self, now: float) -> None:
        status = self.session.status
        # On an idle screen, the tiles are worked out again only as often as a chart would move.
        moment = now // (self.span / 60)
        source = status and (self._timeline, self.span, moment, status.cache.excursion, status.findings)
        if status and source != self._tiles_drawn_from:
            self._tiles_drawn_from = source
            recent = self._timeline.total(now - self.span)
            for chart in self._charts:
                chart.total = recent
            for name, figure in say.figures(status, self._timeline, recent).items():
                # Without a history, zeros would pass for measurements.
                is_known = not self._why_no_history or status.totals is None
                self._tiles[name].show_figure(
                    figure if is_known else Figure("n/a", ""), short_duration(self.span)
                )

    def _show_server(self) -> None:
        status, now = self.session.status, self.session.clock()
        host = status.host if status else None
        if self.session.outage:
            self._server.show(say.disconnected_lines(status))
        elif status:
            width, usual = self._server.size.width, self._timeline.prefill_speed
            is_tall = self.has_class("events") or self.has_class("two-across")
            self._server.show(say.server_lines(status, now, width, usual, self.session.events, is_tall))
            self._server.set_title(say.server_title(status))
        else:
            self._server.show(state_word("connecting"))
        if self.has_class("two-across"):
            self._server.set_footnote("")
            self._machine.show(say.machine_lines(host, self._machine.size.width))
        else:
            self._server.set_footnote(say.machine_in_brief(host))

    def _notices_text(self, room: Size | None = None) -> Content:
        if self.session.outage:
            return say.outage_notice(self.session.outage)
        return say.notices(self.session.status, room) if self.session.status else Content()

    def _all_clear(self) -> Content:
        status = self.session.status
        if not status:
            return words("Waiting for the daemon.")
        if not status.totals:
            return words("Findings come from the server's log. Add --log FILE to see them.")
        if not status.totals.requests and status.server.state == "starting":
            return words("Nothing yet. The server is starting.")
        if not status.totals.requests:
            return words(f"Nothing yet. Send a request to {status.server.url or 'the server'}.")
        return words("✔ Nothing needs attention.", GOOD)

    def _show_notices(self) -> None:
        is_roomy = self.has_class("two-across", "events")
        room = Size(max(self.app.size.width - _FRAME_AND_SCROLLBAR, 20), _NOTICE_ROWS)
        notices = self._notices_text(None if is_roomy else room)
        status = self.session.status
        self._notices.show(notices or self._all_clear(), resize=True)
        self._attention.set_class(bool(notices), "urgent")
        self.set_class(bool(status and status.server.failure), "failing")
        if self._attention.border_title != (title := "Needs attention" if notices else "Findings"):
            self._attention.border_title = title
        count = len(self._findings)
        hint = facts(
            self.check_action("apply", ()) and "a applies",
            self.check_action("dismiss", ()) and "x dismisses",
            not is_roomy and self._findings and f"f shows all{f' {count}' if count > 1 else ''}",
        )
        if (self._attention.border_subtitle or "") != hint:
            self._attention.border_subtitle = hint or None
            self.refresh_bindings()


def _why_no_readings(status: Status, of_cache: bool) -> str:
    if of_cache and not status.cache.dir:
        return "The server has no disk cache yet." if status.daemon else "Add --dir DIR to see this."
    return "Add --log FILE to see this." if not of_cache and status.totals is None else ""
