"""The checkpoints, as conversations, as a table of files or as a tree."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.reactive import var

from ds4ctl.api.cache import CacheEntry, CacheSummary
from ds4ctl.api.status import Status
from ds4ctl.cache.eviction.pruning import can_prune_by_name
from ds4ctl.cache.kept import Kept
from ds4ctl.errors import Failed
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import Refetch, SecondPassed, SessionChanged, View
from ds4ctl.tui.views.cache import wording as say
from ds4ctl.tui.views.cache.catalog import CONVERSATION_ORDERS, ORDERS, Catalog, is_descending, role_of
from ds4ctl.tui.views.cache.conversations import Owner, read_owners
from ds4ctl.tui.views.cache.texts import difference, excerpt, first_lines
from ds4ctl.tui.views.cache.wording import conversation_columns, file_columns
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.panels import Lines
from ds4ctl.tui.widgets.table import Table
from ds4ctl.tui.wording import BAD, MUTED, SHORT_NAME, WARN, facts, gauge, lines, number, words
from ds4ctl.units import format_size

_SHAPES = ("Conversations", "Checkpoints", "Tree")
_POPUP_BAR = 60


class Sort(NamedTuple):
    heading: str
    is_reversed: bool = False


def _is_first_start(status: Status) -> bool:
    return bool(status.daemon) and status.server.state == "starting" and not status.cache.dir


class CacheView(View):
    NAME = "Cache"
    LAYOUTS: ClassVar = {"roomy": (136, 35)}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("v", "switch_shape", "View", tooltip="Conversations, checkpoints or their tree"),
        Binding("s", "next_order", "Sort", show=False, tooltip="By the next column; or click a heading"),
        Binding("w", "first_lines", "1st line", tooltip="The first line of each conversation"),
        Binding("space", "open", "Open", tooltip="Show or hide the side requests, marked +N"),
        Binding("r", "reverse", "Reverse the order", show=False),
        Binding("K", "keep", "Keep", tooltip="Or release; ds4ctl cache keep"),
        Binding("D", "delete", "Delete", tooltip="ds4ctl cache prune NAME"),
        Binding("m", "mark", "Mark for a diff", show=False),
        Binding("d", "diff", "Diff", show=False, tooltip="With the marked file; ds4ctl cache diff"),
        Binding("p", "prompt", "Text", show=False, tooltip="The prompt; ds4ctl cache show NAME --show-text"),
        Binding("ctrl+r", "reload", "Read the cache now", show=False, tooltip="ds4ctl cache ls"),
    ]
    FILTER_HINT = "client, conversation, name, role, reason, kept, guarded, next or ignored"
    CHANGING_ACTIONS = frozenset({"keep", "delete"})

    sort = var(Sort("Used"), init=False, always_update=True)
    shape = var(_SHAPES[0], init=False)
    marked: var[str | None] = var(None, init=False)
    """The name of the file that `d` compares the selected file with."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._catalog: Catalog | None = None
        self._problem: Failed | None = None
        self._refetch, self._reloads = Refetch(self, self._load), 0
        self.shows_first_lines = False
        self._owners: dict[str, Owner] = {}
        self._opened: set[str | None] = set()
        self._first_lines: dict[str, str] = {}
        self._times_drawn: object = None
        self.table: Table[CacheEntry] = Table((), key=self._row_key)
        self._summary = Lines(id="cache-summary")
        self._file = Lines(id="cache-file", classes="panel")
        self._roles = Lines("Space by role", id="cache-roles", classes="panel")

    def compose(self) -> ComposeResult:
        yield self._summary
        with Horizontal(id="cache-body"):
            yield self.table
            yield Vertical(self._file, self._roles, id="cache-side")

    def on_mount(self) -> None:
        self._draw_table()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def _row_key(self, file: CacheEntry) -> str:
        """The cursor stays on a conversation when that gains a checkpoint, or when files are grouped."""
        if self._catalog and self.shape == "Conversations" and file.name in self._catalog.conversations:
            return self._catalog.conversations[file.name].end.name
        return file.name

    @property
    def _arrow(self) -> str:
        return "↓" if is_descending(self.sort.heading) != self.sort.is_reversed else "↑"

    @on(SessionChanged)
    def show_session(self) -> None:
        session, catalog = self.session, self._catalog
        if not (session.status or session.outage):
            return
        cache = session.status.cache if session.status else CacheSummary()
        # The status and the events do not change when a file is kept or a guard lapses, so both are checked.
        kept = cache.dir and Kept(Path(cache.dir)).stamp()
        has_lapsed = bool(catalog and catalog.guards and catalog.guards[0] <= session.clock())
        self._refetch.load_if_changed(
            (session.connections, session.outage, cache.dir, self._reloads, kept),
            (cache, session.events[-1].id if session.events else None, has_lapsed and catalog),
        )
        self._draw_summary()

    @on(SecondPassed)
    def tick(self) -> None:
        self.show_session()
        # A guard counts down in seconds, and an age changes only once a minute.
        now = self.session.clock()
        if (moment := now if self._catalog and self._catalog.guards else now // 60) != self._times_drawn:
            self._times_drawn = moment
            self.table.refresh()
        self._draw()

    async def _load(self) -> None:
        try:
            listing = await self.session.feed.cache()
            with suppress(Failed):
                self._owners |= await self.session.feed.read(read_owners)
            self._catalog, self._problem = (
                await asyncio.to_thread(Catalog, listing, dict(self._owners)),
                None,
            )
            if self._opened:
                self._catalog.fold_sides(self._opened)
            for known in (self._owners, self._first_lines):
                for name in known.keys() - self._catalog.files.keys():
                    del known[name]
        except Failed as error:
            self._catalog, self._problem = None, error
        if not (self._catalog and self.marked in self._catalog.files):
            self.marked = None
        self._draw_table()
        self._draw()

    def watch_filter(self) -> None:
        self._draw_table()

    def _draw_table(self) -> None:
        catalog, table = self._catalog, self.table
        names = catalog.names(self.sort.heading, self.sort.is_reversed, self.filter) if catalog else []
        matched, branches = len(names), dict[str, str]()
        if catalog and self.shape == "Tree":
            names, branches = catalog.tree(names)
        columns = file_columns(self.session.clock, branches, self.marked)
        if catalog and self.shape == "Conversations":
            names = catalog.conversation_ends(*self.sort, names)
            first = self._first_lines if self.shows_first_lines else None
            columns = conversation_columns(catalog, self.session.clock, first)
        table.columns = [
            replace(column, title=column.title + self._arrow) if column.title == self.sort.heading else column
            for column in columns
        ]
        table.show([catalog.files[name] for name in names] if catalog else [], self._when_empty())
        table.border_title = words(self.shape)
        notes = (
            catalog and self.filter and f"{matched:,} of {len(catalog.files):,} match",
            self.marked and f"✓ {self.marked[:SHORT_NAME]} is marked; d compares",
            f"by {self.sort.heading.lower()} {self._arrow}",
        )
        table.border_subtitle = words(facts(*notes))
        self._draw_file()

    def _when_empty(self) -> str:
        if not self._catalog:
            return "Nothing to list." if self._problem else "Reading the cache…"
        if self._catalog.files:
            return "No file matches. Escape clears the filter."
        return "No checkpoints yet. Send the server a long prompt, and it stores one."

    def _draw_summary(self) -> None:
        session, catalog, shown = self.session, self._catalog, []
        if catalog:
            # The status is never behind, but the listing of a large cache can be.
            live = session.status.cache if session.status and session.connected else None
            use = live if live and live.dir else catalog.listing
            shown += [gauge(use, self._summary.size.width), say.contents(catalog, session.clock())]
        if self._problem and session.connected and session.status and _is_first_start(session.status):
            shown.append(words("The cache appears once the server has started.", MUTED))
        elif self._problem:
            hint = self._problem.hint or "ctrl+r tries again."
            shown += [words(f"✖ {self._problem.message}", f"bold {BAD}"), words(f"→ {hint}")]
        elif session.outage:
            shown.append(words("▲ No daemon, so this list is not live. `ds4ctl up` starts one.", WARN))
        self._summary.show(lines(*shown), resize=len(shown) != self._summary.size.height)

    def _draw(self) -> None:
        self._draw_summary()
        self._roles.show(
            say.space_by_role(self._catalog, self._roles.size.width) if self._catalog else Content()
        )
        self._draw_file()

    @on(Table.Moved)
    def _draw_file(self) -> None:
        file, pane = self.table.current, self._file
        pane.set_title(words(file.name if file else "File"))
        if not (file and self._catalog):
            pane.show(words("No file is selected.", MUTED))
            return
        pane.show(say.details(file, self._catalog, self.session.clock()))
        if self.shows_first_lines:
            self._read_first_lines(Path(self._catalog.listing.dir))

    @work(group="first lines", exclusive=True)
    async def _read_first_lines(self, folder: Path) -> None:
        """Only the rows in sight are read."""
        top = self.table.scroll_offset.y
        visible = self.table.rows[top : top + self.table.size.height]
        if names := [file.name for file in visible if file.name not in self._first_lines]:
            self._first_lines |= await asyncio.to_thread(first_lines, folder, names)
            self.table.refresh()

    def action_open(self) -> None:
        if (file := self.table.current) and self._catalog:
            owner = self._catalog.conversations[file.name].owner
            self._opened ^= {owner.beside or owner.conversation}
            self._catalog.fold_sides(self._opened)
            self._draw_table()

    def action_first_lines(self) -> None:
        self.shape, self.shows_first_lines = "Conversations", not self.shows_first_lines
        self._draw_table()

    @on(Table.Chosen)
    def _open_details(self) -> None:
        if (file := self.table.current) and self._catalog:
            body = say.details(file, self._catalog, self.session.clock())
            self.app.push_screen(Details(file.name, lines(body, say.bytes_by_kind(file, _POPUP_BAR))))

    @on(Table.HeadingClicked)
    def _sort_by_heading(self, event: Table.HeadingClicked) -> None:
        heading = event.column.title.rstrip("↑↓")
        if heading in self._orders:
            self.sort = Sort(heading, heading == self.sort.heading and not self.sort.is_reversed)

    @property
    def _orders(self) -> Sequence[str]:
        return CONVERSATION_ORDERS if self.shape == "Conversations" else list(ORDERS)

    def action_next_order(self) -> None:
        orders = self._orders
        self.sort = Sort(orders[(orders.index(self.sort.heading) + 1) % len(orders)])

    def action_reverse(self) -> None:
        self.sort = Sort(self.sort.heading, not self.sort.is_reversed)

    def watch_sort(self) -> None:
        self._draw_table()
        self.table.action_jump(0)

    def action_switch_shape(self) -> None:
        self.shows_first_lines = False
        self.shape = _SHAPES[(_SHAPES.index(self.shape) + 1) % len(_SHAPES)]

    def watch_shape(self) -> None:
        if self.sort.heading not in self._orders:
            self.set_reactive(CacheView.sort, Sort("Used"))
        self._draw_table()
        if self.table.cursor < self.table.size.height - 1:
            self.table.scroll_home(animate=False, immediate=True)

    def action_reload(self) -> None:
        self._reloads += 1
        self.show_session()

    def action_keep(self) -> None:
        if file := self.table.current:
            arguments = ["cache", "keep", *(["--release"] if file.kept else []), file.name]
            self.dashboard.run_cli(arguments, on_end=lambda _: self.action_reload())

    def action_delete(self) -> None:
        if not (file := self.table.current):
            return
        if file.kept:
            self.warn("This checkpoint is kept. Release it first, with K.")
        elif not can_prune_by_name(file):
            self.warn("This is no checkpoint, or is still being written, so ds4ctl leaves it alone.")
        else:
            question = f"Delete {file.name[:SHORT_NAME]} ({role_of(file)}, {format_size(file.size)})?"
            if file.role == "agent":
                question += " It is a session that ds4-agent saved, and nothing brings it back."
            elif file.valid:
                question += f" Up to {number(file.tokens)} tokens may have to be prefilled again."
            arguments = ["cache", "prune", "--yes", file.name]
            self.dashboard.run_cli(arguments, question, on_end=lambda _: self.action_reload())

    def action_mark(self) -> None:
        if file := self.table.current:
            self.marked = None if self.marked == file.name else file.name
            self._draw_table()

    def action_prompt(self) -> None:
        if (file := self.table.current) and self._catalog:
            path = Path(self._catalog.listing.dir, file.name)
            self.show_text(f"Prompt of {file.name}", partial(asyncio.to_thread, excerpt, path))

    def action_diff(self) -> None:
        if (file := self.table.current) and self._catalog and self.marked and self.marked != file.name:
            paths = (Path(self._catalog.listing.dir, name) for name in (self.marked, file.name))
            self.show_text("Where they part", partial(asyncio.to_thread, difference, *paths))
        else:
            self.warn("Mark another checkpoint with m first. In Requests, d needs no mark.")
