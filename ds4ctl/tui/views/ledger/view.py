"""A live list of the ledger, newest first, with named lists, search and detail."""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import ClassVar, Generic

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.reactive import var
from textual.widgets import Static
from textual.worker import Worker

from ds4ctl.api.events import Event
from ds4ctl.errors import Failed
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import SessionChanged, View
from ds4ctl.tui.views.ledger.event_detail import explain
from ds4ctl.tui.views.ledger.window import MOST_ROWS, PAGE, PAST_NEWEST, NamedList, Query, Row, Window, id_of
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.table import Column, Table
from ds4ctl.tui.wording import ACCENT, MUTED, facts, no_events_hint, words

_MARGIN = 200
"""Another page is read when fewer rows than this are left beyond the screen."""
_PROGRESS_SECONDS = 0.25
_QUIET = f"not bold {MUTED}"


class _LedgerTable(Table[Row]):
    def __init__(
        self,
        columns: Sequence[Column[Row]],
        key: Callable[[Row], Hashable],
        go_to_end: Callable[[bool], None],
    ) -> None:
        super().__init__(columns, key, follows_top=True)
        self._go_to_end = go_to_end

    def action_jump(self, row: int) -> None:
        if row <= 0:
            self._go_to_end(row < 0)
        super().action_jump(row)


class LedgerView(View, Generic[Row]):
    LAYOUTS: ClassVar = {"roomy": (160, 0)}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f", "next_list", "Next list", tooltip="Step through the lists named on the top border"),
    ]

    list_index = var(0, init=False)

    def __init__(
        self,
        session: Session,
        columns: Sequence[Column[Row]],
        lists: Sequence[NamedList[Row]],
        searched_text: Callable[[Row], str],
        key: Callable[[Row], Hashable] = id_of,
    ) -> None:
        super().__init__(session)
        self.table = _LedgerTable(columns, key, self._go_to_end)
        self._lists, self._searched_text = lists, searched_text
        self._detail = Static(id="detail", classes="panel", markup=False)
        self._detail.border_title, self._explained = "Detail", Content()
        self._query = Query(self._list, "", searched_text)
        self._window: Window[Row] = Window(PAST_NEWEST, 0)
        self._newest: Event | None = None
        self._last_id = 0
        self._connection, self._revisions = session.connections, session.revisions
        self._reader: Worker[None] | None = None
        self._failure: Failed | None = None
        self._reached: float | None = None
        self._wants_oldest = False
        self._shown: object = None

    @property
    def _list(self) -> NamedList[Row]:
        return self._lists[self.list_index]

    def in_flight(self) -> list[Row]:
        """Rows that are not in the ledger yet. They go above the others."""
        return []

    def folded(self, rows: list[Row]) -> list[Row]:
        """The rows to show, out of those that match."""
        return rows

    def diff_of(self, row: Row) -> Callable[[], None] | None:
        """What `d` does in the details of this row, if anything."""
        return None

    def compose(self) -> ComposeResult:
        yield self.table
        yield self._detail

    def on_mount(self) -> None:
        self.watch(self.table, "scroll_y", self._scrolled, init=False)

    def _scrolled(self) -> None:
        self.call_later(self.show_and_read_more)

    @on(SessionChanged)
    def show_session(self) -> None:
        self._failure = None
        if self._must_start_over():
            self._start_over()
        elif self._revisions != self.session.revisions and (events := self.session.events):
            self._window.replace_from(id_of(events[0]), self._query.matching(events))
        self._connection, self._revisions = self.session.connections, self.session.revisions
        if self.session.events:
            self._newest = self.session.events[-1]
            self._last_id = id_of(self._newest)
        self.show_and_read_more()

    def _must_start_over(self) -> bool:
        events, known = self.session.events, self._newest
        if known is None:
            return bool(events)
        if self._connection != self.session.connections and not any(
            (event.id, event.time) == (known.id, known.time) for event in events
        ):
            return True
        # Starting afresh is quicker than reading through a backlog that nobody will see.
        at_top = self.table.cursor == self.table.scroll_offset.y == 0 and not self._wants_oldest
        return at_top and bool(events) and id_of(events[0]) > self._window.high + 1

    def watch_is_current(self, is_current: bool) -> None:
        if not is_current:
            self._stop_reading()

    def watch_filter(self) -> None:
        self._run_new_query()

    def _run_new_query(self) -> None:
        self._query = Query(self._list, self.filter, self._searched_text)
        self._start_over()
        self.show_and_read_more()

    def action_next_list(self) -> None:
        self.list_index = (self.list_index + 1) % len(self._lists)

    def watch_list_index(self) -> None:
        self._run_new_query()

    def _go_to_end(self, oldest: bool) -> None:
        if not (self._window.has_oldest if oldest else self._has_newest):
            self._start_over(oldest)
            self.show_and_read_more()

    def _start_over(self, at_oldest: bool = False) -> None:
        self._stop_reading()
        events = self.session.events
        if at_oldest:
            self._window = Window(0, 0)
        elif events:
            self._window = Window(id_of(events[0]), id_of(events[-1]), self._query.matching(reversed(events)))
        else:
            self._window, self._newest, self._last_id = Window(PAST_NEWEST, 0), None, 0
        self._wants_oldest, self._failure, self._reached, self._shown = at_oldest, None, None, None
        self.table.show(())
        self.table.action_move(0)

    def _stop_reading(self) -> None:
        if self._reader:
            self._reader.cancel()
            self._reader = None

    @property
    def _has_newest(self) -> bool:
        return self._window.high >= self._last_id

    def _rows_before(self, line: int) -> int:
        """How many of the window's rows, folded ones too, come before this line of the table."""
        rows = self.table.rows
        return self._window.count_newer(rows[line]) if line < len(rows) else len(self._window.rows)

    @property
    def _needs_newer(self) -> bool:
        return not self._has_newest and self._rows_before(self.table.scroll_offset.y) < _MARGIN

    @property
    def _needs_older(self) -> bool:
        top, count = self.table.scroll_offset.y, len(self._window.rows)
        # A page that pushed out the rows in sight would have them read again, and so on for ever.
        has_room = count + PAGE <= MOST_ROWS or self._rows_before(top) >= _MARGIN + PAGE
        is_near_end = count - self._rows_before(top + self.table.size.height) < _MARGIN
        return not self._window.has_oldest and is_near_end and has_room

    def show_and_read_more(self) -> None:
        if not self.is_current:
            return
        events, window = self.session.events, self._window
        if self._needs_newer and events and id_of(events[0]) <= window.high + 1:
            newer = [event for event in events if id_of(event) > window.high]
            window.add_newer(self._query.matching(newer), id_of(events[-1]))
        self._draw_rows()
        if not (self._reader or self._failure) and (self._needs_older or self._needs_newer):
            self._reader = self._read()
        self._draw_labels()

    @work
    async def _read(self) -> None:
        window, drawn_at = self._window, time.monotonic()
        try:
            if window.low == PAST_NEWEST:
                for event in await self.session.feed.read(lambda ledger: ledger.events(limit=1)):
                    self._newest, self._last_id = event, id_of(event)
                window.low, window.high = self._last_id + 1, self._last_id
            while self._needs_newer or self._needs_older:
                older, last_id = not self._needs_newer, self._last_id
                past = window.low if older else window.high
                page = await self.session.feed.read(partial(self._query.read, past=past, older=older))
                if past != (window.low if older else window.high):
                    continue  # Live events moved the window meanwhile.
                if older:
                    window.add_older(page.rows, id_of(page.last) if page.last else 0)
                else:
                    window.add_newer(page.rows, id_of(page.last) if page.last else last_id)
                self._reached = page.last.time if page.last else None
                self._draw_rows()
                if time.monotonic() - drawn_at > _PROGRESS_SECONDS:
                    drawn_at = time.monotonic()
                    self._draw_labels()
        except Failed as failure:
            self._failure = failure
        self._reader = self._reached = None
        self._draw_labels()

    def _draw_rows(self) -> None:
        open_rows = filter(self._query.matches, self.in_flight() if self._has_newest else ())
        rows = self.folded([*open_rows, *self._window.rows])
        if rows != self.table.rows:
            self.table.show(rows)
        if rows and self._wants_oldest:
            self._wants_oldest = False
            self.table.action_move(len(rows))

    def _draw_labels(self) -> None:
        hint = "" if self.table.rows else self._when_empty()
        shown = (hint, self._list, self._footnote(), self.table.outer_size.width)
        if shown != self._shown:
            self._shown = shown
            self.table.show(self.table.rows, hint)
            self.table.border_title, self.table.border_subtitle = self._title(), words(shown[2])
        if self.has_class("roomy"):
            row = self.table.current
            explained = self._explain(row) if row else Content()
            if not explained.is_same(self._explained):
                self._explained = explained
                self._detail.update(explained, layout=False)

    def _title(self) -> Content:
        names = [
            words(f"[{named.name}]", ACCENT) if named is self._list else words(named.name, _QUIET)
            for named in self._lists
        ]
        title = words(" · ", _QUIET).join(names)
        return title if title.cell_length <= self.table.outer_size.width - 6 else words(self._list.name)

    def _footnote(self) -> str:
        if self._failure:
            return f"✖ {self._failure.message}" if self.table.rows else ""
        if self._reader and self._reached:
            reached = time.strftime("%b %d %H:%M", time.localtime(self._reached))
            return facts(f"searching, now at {reached}", self.filter and "esc stops")
        if not self.table.rows:
            return ""
        whole = self._window.has_oldest and self._has_newest
        parts = (
            "✖ not live; `ds4ctl up` starts the daemon" if self.session.outage else "",
            f"{len(self.table.rows):,}{'' if whole else '+'} listed",
            "g newest" if self.table.cursor or self.table.scroll_offset.y else "enter detail",
        )
        return facts(*parts)

    def _when_empty(self) -> str:
        status, outage = self.session.status, self.session.outage
        if self._reader:
            return "Searching…" if self.filter else "Loading…"
        if outage and not (self.filter or self._last_id):
            return f"✖ {outage.message} {outage.hint} This screen connects by itself."
        if self._failure:
            return f"✖ {self._failure.message} {self._failure.hint}"
        if self.filter:
            return f"No {self.NAME.lower()} match “{self.filter}”. Escape clears the search."
        if self._list is not self._lists[0]:
            return f"Nothing under “{self._list.name}”. Press f for the next list."
        return no_events_hint(status, self.NAME.lower()) if status else "Connecting…"

    def _explain(self, row: Row) -> Content:
        return explain(row, self.session.status.findings if self.session.status else [])

    def on_resize(self) -> None:
        self.call_after_refresh(self.show_and_read_more)

    @on(Table.Moved)
    def _cursor_moved(self) -> None:
        self.show_and_read_more()

    @on(Table.Chosen)
    def _open_details(self) -> None:
        if row := self.table.current:
            self.app.push_screen(Details(row.kind.capitalize(), self._explain(row), self.diff_of(row)))
