"""The node at a glance."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget

from ds4ctl.api.events import RequestEvent
from ds4ctl.api.findings import Finding
from ds4ctl.api.host import HostReading
from ds4ctl.api.status import Status
from ds4ctl.api.usage import UsageRow
from ds4ctl.config.load import list_presets, load_config
from ds4ctl.errors import Failed
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.ledger.timeline import Timeline
from ds4ctl.text import plain
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import Refetch, SecondPassed, SessionChanged, View
from ds4ctl.tui.views.ledger.event_detail import explain
from ds4ctl.tui.views.ledger.request_rows import one_row_each, open_rows, request_columns, row_key, row_of
from ds4ctl.tui.views.ledger.requests import CANCEL, cancel
from ds4ctl.tui.views.overview import wording as say
from ds4ctl.tui.views.overview.charts import CacheChart, HitChart, MemoryChart, SpeedChart, TokenChart
from ds4ctl.tui.views.overview.notices import minor_findings, notices, outage_notice
from ds4ctl.tui.views.overview.plot import short_duration
from ds4ctl.tui.views.overview.usage_chart import DAYS, UsageChart
from ds4ctl.tui.widgets.dialogs import Choice, Details
from ds4ctl.tui.widgets.panels import Lines, Prose, Scroller, Tile
from ds4ctl.tui.widgets.table import Table
from ds4ctl.tui.wording import (
    Figure,
    facts,
    lines,
    needing_attention,
    no_events_hint,
    queue_in_brief,
    state_word,
    words,
)

_SPANS = (120, 300, 900, 3600, 6 * 3600, 86400, 7 * 86400)
_USUAL_SPAN = 3600
_MOST_REQUESTS = 60
_OPTION_WIDTH = 70
_NOTICE_ROWS, _FRAME_AND_SCROLLBAR = 3, 5


def span_with_data(ledger: LedgerReader, now: float) -> int:
    """The usual range, or a shorter one for a new node, or a longer one for a node that has been quiet."""
    first = ledger.page(("request",), 0, 1, older=False)
    latest = ledger.events(20, ("request",))
    served = [event for event in latest if isinstance(event, RequestEvent) and not event.is_verification]
    wanted = min(now - first[0].time, _USUAL_SPAN) if first else 0
    if served:
        wanted = max(wanted, now - served[-1].time)
    return next((span for span in _SPANS if span >= wanted), _SPANS[-1])


class OverviewView(View):
    NAME = "Overview"
    LAYOUTS: ClassVar = {
        "two-across": (120, 0),
        "three-across": (190, 0),
        "tall": (0, 34),
        "two-down": (0, 50),
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        CANCEL,
        Binding("r", "next_range", "Range", tooltip="From 2 minutes to 7 days"),
        Binding("c", "next_chart", "Chart", tooltip="Cache, usage by day, hits, tokens, speeds, memory"),
        Binding("f", "findings", "Findings", tooltip="All that needs attention; ds4ctl doctor"),
        Binding("a", "apply", "Apply", show=False, tooltip="A remedy; ds4ctl config set"),
        Binding("D", "dismiss", "Dismiss", show=False, tooltip="A finding; ds4ctl doctor --dismiss"),
        Binding("p", "preset", "Preset", tooltip="Switch the model; ds4ctl use"),
    ]
    CHANGING_ACTIONS = frozenset({"cancel", "apply", "dismiss", "preset"})

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._chosen_span: int | None = None
        """Until the operator chooses a range, it follows the data."""
        self.span = _USUAL_SPAN
        self._page = 0
        self._days: list[UsageRow] = []
        self._usage = Refetch(self, self._load_usage)
        self._timeline = Timeline(1)
        self._readings: list[HostReading] = []
        self._readings_are_for: object = None
        self._why_no_history = "Waiting for the daemon."
        self._history = Refetch(self, self._load)
        self._requests_drawn: object = None
        self._tiles_drawn_from: object = None
        self._server = Lines("Server", id="server", classes="panel")
        self._machine = Lines("Machine", id="machine", classes="panel")
        self._tiles = {name: Tile(title, id=name, classes="panel") for name, title in say.TILES.items()}
        self._charts = (CacheChart(), HitChart(), TokenChart(), SpeedChart(), MemoryChart())
        self._usage_chart = UsageChart()
        self._all_charts = (self._charts[0], self._usage_chart, *self._charts[1:])
        self._notices = Prose()
        self._attention = Scroller(self._notices, id="attention", classes="panel urgent")
        self._attention.border_title = "Needs attention"
        self.requests = Table(request_columns(session.clock), row_key, follows_top=True)
        self.requests.border_title = "Requests"
        self._choose_charts()
        # These set classes, which after mounting would restyle every widget of the view.
        self._show_notices()
        self._show_history()

    def compose(self) -> ComposeResult:
        yield Horizontal(self._server, self._machine, id="node")
        yield self.requests
        yield Horizontal(*self._tiles.values(), id="figures")
        yield Container(*self._all_charts, id="charts")
        yield self._attention

    def on_resize(self) -> None:
        self.call_after_refresh(self._fill_layout)

    def _fill_layout(self) -> None:
        self._choose_charts()
        self.refresh_bindings()
        self.call_after_refresh(self.tick)

    def _pages(self) -> list[Sequence[Widget]]:
        """The charts that are shown together. A low screen has room for charts or for requests."""
        across = 1 + self.has_class("two-across") + self.has_class("three-across")
        room, charts = across * (1 + self.has_class("two-down")), self._all_charts
        pages: list[Sequence[Widget]] = [] if self.has_class("tall") else [()]
        # The last page overlaps the one before, and so leaves no gap.
        return pages + [charts[:end][-room:] for end in range(room, len(charts) + room, room)]

    def _choose_charts(self) -> None:
        pages = self._pages()
        shown = pages[self._page % len(pages)]
        for chart in self._all_charts:
            chart.display = chart in shown
        self.set_class(bool(shown), "charting")
        if self.requests.display != (has_room := self.has_class("tall") or not shown):
            self.requests.display = has_room
            if self.is_current:
                self.dashboard.focus_view()

    @property
    def _findings(self) -> list[Finding]:
        status = self.session.status
        return needing_attention(status) if status and self.session.connected else []

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        is_possible = {
            "next_chart": len(self._pages()) > 1,
            "cancel": self.requests.display,
            "apply": any(finding.change for finding in self._findings),
            "dismiss": bool(self._findings),
        }
        return is_possible.get(action, True) and super().check_action(action, parameters)

    async def _choose(self, title: str, findings: Sequence[Finding]) -> Finding | None:
        options = [f"{each.id}: {each.summary}" for each in findings]
        at = 0 if len(findings) == 1 else await self.app.push_screen_wait(Choice(title, options))
        return None if at is None else findings[at]

    @work
    async def action_apply(self) -> None:
        finding = await self._choose("Apply the remedy of", [each for each in self._findings if each.change])
        if finding and (change := finding.change):
            question = f"Apply the remedy for {finding.id}? {finding.summary} {finding.remedy}"
            if change.key.startswith(("server.", "presets.", "cache.budget")):
                question += " The server may restart once it is idle, and loading takes minutes."
            self.dashboard.run_cli(["config", "set", "--", change.key, change.value], question)

    @work
    async def action_dismiss(self) -> None:
        if finding := await self._choose("Dismiss", self._findings):
            self.dashboard.run_cli(
                ["doctor", "--dismiss", finding.id], f"Dismiss {finding.id}? {finding.summary}"
            )

    @work
    async def action_preset(self) -> None:
        assert self.session.feed.home
        try:
            config = await asyncio.to_thread(load_config, self.session.feed.home.config)
        except Failed as error:
            self.notify(plain(str(error)), severity="error", markup=False)
            return
        if not config.presets:
            self.notify(list_presets(config.presets), markup=False, timeout=10)
            return
        names, options = [*config.presets, None], []
        for name in names:
            server, mark = config.with_preset(name).server, "●" if name == config.server.preset else "○"
            option = f"{mark} {name or 'no preset'}: context {server.ctx:,}, {server.model.name}"
            options.append(words(option).truncate(_OPTION_WIDTH, ellipsis=True).plain)
        if (at := await self.app.push_screen_wait(Choice("Presets", options))) is not None:
            name, cost = names[at], "The server restarts once it is idle, and loading takes minutes."
            if name == config.server.preset:
                self.notify("The config has that choice already.")
            elif name is None:
                self.dashboard.run_cli(["use", "default"], f"Go back to the model with no preset? {cost}")
            else:
                self.dashboard.run_cli(["use", name], f"Switch to {name}? {cost}")

    def action_cancel(self) -> None:
        cancel(self, self.requests.current)

    @on(Table.Chosen)
    def _open_request(self) -> None:
        if row := self.requests.current:
            self.app.push_screen(Details("Request", explain(row, self._findings)))

    def action_next_chart(self) -> None:
        self._page = (self._page + 1) % len(self._pages())
        self._fill_layout()

    def action_next_range(self) -> None:
        self._chosen_span = _SPANS[(_SPANS.index(self._chosen_span or self.span) + 1) % len(_SPANS)]
        self._load_if_stale()

    def action_findings(self) -> None:
        status = self.session.status
        found = self._notices_text() or words(_why_no_findings(status))
        self.app.push_screen(
            Details("Findings", lines(found, minor_findings(status) if status else Content()))
        )

    @on(SessionChanged)
    def show_session(self) -> None:
        self.set_class(bool(self.session.outage), "stale")
        self._show_server()
        self._show_requests()
        self._show_notices()
        # After their first drawing, the charts and tiles wait for the tick, so heavy traffic costs no more.
        if self._tiles_drawn_from is None:
            self.tick()

    @on(SecondPassed)
    def tick(self) -> None:
        self._show_server()
        self._show_requests()
        status = self.session.status
        if status and status.host and status.host.time != self._readings_are_for:
            self._readings_are_for = status.host.time
            self._load_readings(status.host)
        if status and self._usage_chart.display:
            self._usage.load_if_changed(self.session.connections, status.totals and self._events_version)
        self._load_if_stale()
        self._show_history()

    def watch_is_current(self) -> None:
        self._tiles_drawn_from = None

    def _show_requests(self) -> None:
        session, status, now = self.session, self.session.status, self.session.clock()
        ended = islice(filter(None, map(row_of, reversed(session.events))), _MOST_REQUESTS)
        is_live = bool(status and session.connected)
        rows = one_row_each([*open_rows(session), *ended])
        hint = no_events_hint(status, "requests") if status and is_live else "Waiting for the daemon."
        if (rows, hint) != self._requests_drawn:
            self._requests_drawn = (rows, hint)
            self.requests.show_from_top(rows, hint)
        note = _queue_note(status, now) if status and is_live else ""
        if note != (self.requests.border_subtitle or ""):
            self.requests.border_subtitle = note or None

    @property
    def _events_version(self) -> object:
        events = self.session.events
        return self.session.connections, len(events), events[-1].id if events else None

    def _load_if_stale(self) -> None:
        if status := self.session.status:
            routine = self._events_version, status.cache, self.session.clock() // 60
            self._history.load_if_changed((self._chosen_span, self.session.connections), routine)

    async def _load(self) -> None:
        now, chosen = self.session.clock(), self._chosen_span

        def read(ledger: LedgerReader) -> tuple[int, Timeline]:
            span = chosen or span_with_data(ledger, now)
            return span, ledger.timeline(now, span)

        try:
            self.span, self._timeline = await self.session.feed.read(read)
            self._why_no_history = ""
        except Failed as error:
            self._timeline, self._why_no_history = Timeline(1), f"{error.message} {error.hint}"
        self._show_history()

    async def _load_usage(self) -> None:
        # One day more, so that the oldest day on the chart is whole.
        since = self.session.clock() - (DAYS + 1) * 86400
        with suppress(Failed):
            self._days = await self.session.feed.read(lambda ledger: ledger.usage("day", since))
        self._show_history()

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
        self._usage_chart.show_days(
            self._days, now, (status and _why_no_readings(status, False)) or self._why_no_history
        )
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
                if status.totals is None or self._why_no_history:
                    figure = Figure("n/a", "" if status.totals else "needs --log")
                self._tiles[name].show_figure(figure, short_duration(self.span))

    def _show_server(self) -> None:
        status, now = self.session.status, self.session.clock()
        host = status.host if status else None
        if self.session.outage:
            self._server.show(say.disconnected_lines(status))
        elif status:
            width, usual = self._server.size.width, self._timeline.prefill_speed
            self._server.show(say.server_lines(status, now, width, usual, self.has_class("two-across")))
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
            return outage_notice(self.session.outage)
        return notices(self.session.status, room) if self.session.status else Content()

    def _show_notices(self) -> None:
        """The panel is there only while it has something to say."""
        status = self.session.status
        text = self._notices_text(Size(max(self.app.size.width - _FRAME_AND_SCROLLBAR, 20), _NOTICE_ROWS))
        self._notices.show(text, resize=True)
        self._attention.display = bool(text)
        self.set_class(bool(status and status.server.failure), "failing")
        count = len(self._findings)
        hint = facts(
            self.check_action("apply", ()) and "a applies",
            self.check_action("dismiss", ()) and "D dismisses",
            self._findings and f"f shows all{f' {count}' if count > 1 else ''}",
        )
        if (self._attention.border_subtitle or "") != hint:
            self._attention.border_subtitle = hint or None
            self.refresh_bindings()


def _queue_note(status: Status, now: float) -> str:
    if status.totals and not status.proxy and status.server.state == "serving":
        return "without the proxy, waiting requests are not seen"
    return facts(status.requests and f"{len(status.requests)} running", queue_in_brief(status, now))


def _why_no_findings(status: Status | None) -> str:
    if not status:
        return "Waiting for the daemon."
    return (
        "No finding is open." if status.totals else "Findings come from the log. Add --log FILE to see them."
    )


def _why_no_readings(status: Status, of_cache: bool) -> str:
    if of_cache and not status.cache.dir:
        return "The server has no disk cache yet." if status.daemon else "Add --dir DIR to see this."
    return "Add --log FILE to see this." if not of_cache and status.totals is None else ""
