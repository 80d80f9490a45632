"""The checkpoints, as conversations, as a table of files or as a tree."""

import asyncio
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical
from textual.content import Content
from textual.reactive import var

from ds4ctl.api.cache import CacheEntry, CacheSummary
from ds4ctl.api.status import Status
from ds4ctl.cache.eviction.pruning import can_prune_by_name
from ds4ctl.cache.kept import Kept
from ds4ctl.errors import Failed
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import LONGEST_PAUSE_SECONDS, Refetch, SecondPassed, SessionChanged, View
from ds4ctl.tui.views.cache import wording as say
from ds4ctl.tui.views.cache.catalog import CONVERSATION_ORDERS, ORDERS, Catalog, is_descending, role_of
from ds4ctl.tui.views.cache.conversations import Conversation, read_clients, used_at
from ds4ctl.tui.views.cache.texts import difference, excerpt, first_lines, nearest
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.panels import Lines
from ds4ctl.tui.widgets.table import Column, Table
from ds4ctl.tui.wording import BAD, MUTED, SHORT_NAME, WARN, facts, gauge, lines, number, words
from ds4ctl.units import format_size

_TIMED_COLUMNS = ("Fate", "Used", "Stored")
_SHAPES = ("Conversations", "Checkpoints", "Tree")
_POPUP_BAR, _SIZE_BAR, _NAME_WIDTH = 60, 16, 24
# If a small cache was slow to read, the machine was busy, so the pause is also limited by the file count.
_MOST_PAUSE_PER_FILE = 0.01


class Sort(NamedTuple):
    heading: str
    is_reversed: bool = False


def _is_first_start(status: Status) -> bool:
    return bool(status.daemon) and status.server.state == "starting" and not status.cache.dir


class CacheView(View):
    NAME = "Cache"
    LAYOUTS: ClassVar = {"roomy": (136, 35)}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "v",
            "switch_shape",
            "View",
            tooltip="Conversations, checkpoints or their tree",
            id="cache.switch_shape",
        ),
        Binding(
            "s",
            "next_order",
            "Sort",
            show=False,
            tooltip="By the next column; or click a heading",
            id="cache.next_order",
        ),
        Binding(
            "w",
            "first_lines",
            "1st line",
            tooltip="The first line of each conversation",
            id="cache.first_lines",
        ),
        Binding("r", "reverse", "Reverse the order", show=False, id="cache.reverse"),
        Binding("K", "keep", "Keep", tooltip="Or release; ds4ctl cache keep", id="cache.keep"),
        Binding("D", "delete", "Delete", tooltip="ds4ctl cache prune NAME", id="cache.delete"),
        Binding("m", "mark", "Mark for a diff", show=False, id="cache.mark"),
        Binding(
            "d",
            "diff",
            "Diff",
            tooltip="With the marked file, or the nearest; ds4ctl cache diff",
            id="cache.diff",
        ),
        Binding(
            "p", "prompt", "Text", tooltip="The prompt; ds4ctl cache show NAME --show-text", id="cache.prompt"
        ),
        Binding(
            "ctrl+r", "reload", "Read the cache now", show=False, tooltip="ds4ctl cache ls", id="cache.reload"
        ),
    ]
    FILTER_HINT = "client, name, role, reason, kept, guarded, next or ignored"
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
        self._branches: dict[str, str] = {}
        self.shows_first_lines = False
        self._clients: dict[str, str] = {}
        self._first_lines: dict[str, str] = {}
        self._times_drawn: object = None
        self.table: Table[CacheEntry] = Table((), key=self._row_key)
        self._summary = Lines(id="cache-summary")
        self._file = Lines(id="cache-file", classes="panel")
        self._roles = Lines("Space by role", id="cache-roles", classes="panel")
        self._victims = Lines("Next to go", id="cache-victims", classes="panel")

    def compose(self) -> ComposeResult:
        yield self._summary
        with Container(id="cache-body"):
            yield self.table
            yield Vertical(self._file, self._roles, self._victims, id="cache-side")

    def on_mount(self) -> None:
        self._draw_table()

    def on_resize(self) -> None:
        self.table.columns = self._columns()
        self.call_after_refresh(self._draw)

    def _columns(self) -> list[Column[CacheEntry]]:
        return [
            replace(column, title=column.title + self._arrow) if column.title == self.sort.heading else column
            for column in (
                self._conversation_columns() if self.shape == "Conversations" else self._file_columns()
            )
        ]

    def _conversation(self, file: CacheEntry) -> Conversation:
        assert self._catalog
        return self._catalog.conversations[file.name]

    def _row_key(self, file: CacheEntry) -> str:
        """The cursor stays on a conversation when that gains a checkpoint, or when files are grouped."""
        if self._catalog and self.shape == "Conversations" and file.name in self._catalog.conversations:
            return self._conversation(file).end.name
        return file.name

    def _conversation_columns(self) -> list[Column[CacheEntry]]:
        now, whole = self.session.clock, self._conversation
        # The first lines take the room of the columns that tell conversations apart the least.
        wide = 120 if self.shows_first_lines else 0
        columns: list[Column[CacheEntry]] = [
            Column("Client", 12, self._client_cell),
            Column("What", 12, lambda file: say.kind_of(whole(file)), min_table_width=wide),
            Column("Tokens", 7, lambda file: number(file.tokens), right=True),
            Column("Files", 5, lambda file: number(len(whole(file).files)), right=True, min_table_width=wide),
            Column("Size", 10, lambda file: format_size(whole(file).size), right=True),
            Column("Used", 5, lambda file: say.age(whole(file).last_used, now()), right=True),
            Column("Fate", 11, lambda file: say.fate(file, now()), min_table_width=wide),
        ]
        if self.shows_first_lines:
            return [*columns, Column("First line", None, self._first_line_cell)]
        return [*columns, Column("Name", None, self._name_cell, min_table_width=100)]

    def _client_cell(self, file: CacheEntry) -> str | tuple[str, str]:
        return (self._catalog and self._catalog.client(file.name)) or ("n/a", "muted")

    def _first_line_cell(self, file: CacheEntry) -> str | tuple[str, str]:
        line = self._first_lines.get(file.name, "…")
        return (f"shared start: {line}", "muted") if self._conversation(file).is_shared else line

    def _file_columns(self) -> list[Column[CacheEntry]]:
        now, has_bars = self.session.clock, self.app.size.width >= 196
        columns: list[Column[CacheEntry]] = [
            Column("Name", _NAME_WIDTH if has_bars else None, self._name_cell),
            Column("Role", 11, lambda file: (role_of(file), say.ROLES.get(role_of(file), ("plain",))[0])),
            Column("Fate", 12, lambda file: say.fate(file, now())),
            Column("Tokens", 7, lambda file: number(file.tokens), right=True),
            Column("Size", 10, lambda file: format_size(file.size), right=True),
            Column(
                "Hits",
                5,
                lambda file: number(file.hits),
                right=True,
                min_table_width=90 if self.shape == "Tree" else 0,
            ),
            Column("Used", 5, lambda file: say.age(used_at(file), now()), right=True),
            Column(
                "Stored", 7, lambda file: say.age(file.created_at, now()), right=True, min_table_width=110
            ),
            Column("Reason", 12, lambda file: (say.reason(file), "muted"), min_table_width=100),
        ]
        if has_bars:
            columns.insert(5, Column("", None, self._size_bar))
        return columns

    @property
    def _arrow(self) -> str:
        return "↓" if is_descending(self.sort.heading) != self.sort.is_reversed else "↑"

    def _size_bar(self, file: CacheEntry) -> tuple[str, str]:
        share = file.size / max(self._catalog.largest if self._catalog else 0, 1)
        return "■" * math.ceil(_SIZE_BAR * share), "muted"

    def _name_cell(self, file: CacheEntry) -> tuple[str, str]:
        name = file.name
        is_marked = name == self.marked
        shown = name[:SHORT_NAME] if file.valid else name
        text = " ".join(filter(None, (self._branches.get(name), shown, "✓" if is_marked else None)))
        return text, "accent" if is_marked else "plain" if file.counted else "muted"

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
        top = self.table.scroll_offset.y
        visible = self.table.rows[top : top + self.table.size.height]
        times = [
            [
                column.cell(file)
                for column in self.table.columns
                if column.title.rstrip("↑↓") in _TIMED_COLUMNS
            ]
            for file in visible
        ]
        if times != self._times_drawn:
            self._times_drawn = times
            self.table.refresh()
        self._draw()

    async def _load(self) -> None:
        try:
            listing = await self.session.feed.cache()
            with suppress(Failed):
                self._clients |= await self.session.feed.read(read_clients)
            self._catalog, self._problem = (
                await asyncio.to_thread(Catalog, listing, dict(self._clients)),
                None,
            )
            for known in (self._clients, self._first_lines):
                for name in known.keys() - self._catalog.files.keys():
                    del known[name]
        except Failed as error:
            self._catalog, self._problem = None, error
        files = len(self._catalog.files) if self._catalog else 0
        self._refetch.longest_pause = min(files * _MOST_PAUSE_PER_FILE, LONGEST_PAUSE_SECONDS)
        if not (self._catalog and self.marked in self._catalog.files):
            self.marked = None
        self._draw_table()
        self._draw()

    def watch_filter(self) -> None:
        self._draw_table()

    def _draw_table(self) -> None:
        catalog, table = self._catalog, self.table
        names = catalog.names(self.sort.heading, self.sort.is_reversed, self.filter) if catalog else []
        matched, self._branches = len(names), {}
        if catalog and self.shape == "Tree":
            names, self._branches = catalog.tree(names)
        elif catalog and self.shape == "Conversations":
            names = catalog.conversation_ends(*self.sort, names)
        table.columns = self._columns()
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
            is_behind = self._refetch.is_behind and self._is_large
            behind = " · changed since; ctrl+r reads it" if is_behind else ""
            shown += [
                gauge(use, self._summary.size.width),
                say.contents(catalog, session.clock()) + words(behind, MUTED),
            ]
        if self._problem and session.connected and session.status and _is_first_start(session.status):
            shown.append(words("The cache appears once the server has started.", MUTED))
        elif self._problem:
            hint = self._problem.hint or "ctrl+r tries again."
            shown += [words(f"✖ {self._problem.message}", f"bold {BAD}"), words(f"→ {hint}")]
        elif session.outage:
            shown.append(words("▲ No daemon, so this list is not live. `ds4ctl up` starts one.", WARN))
        self._summary.show(lines(*shown), resize=len(shown) != self._summary.size.height)

    @property
    def _is_large(self) -> bool:
        """A small cache is read again within moments, so a note would only flicker."""
        return bool(self._catalog and len(self._catalog.files) > 300)

    def _draw(self) -> None:
        self._draw_summary()
        catalog, now = self._catalog, self.session.clock()
        if self.has_class("roomy"):
            roles = say.space_by_role(catalog, self._roles.size.width) if catalog else Content()
            self._roles.show(roles, resize=True)
            most = self._victims.size.height
            self._victims.show(say.next_to_go(catalog, now, most) if catalog else Content())
        self._draw_file()

    @on(Table.Moved)
    def _draw_file(self) -> None:
        file, pane = self.table.current, self._file
        if pane.border_title != (title := words(file.name if file else "File")).markup:
            pane.border_title = title
        if not (file and self._catalog):
            pane.show(words("No file is selected.", MUTED))
            return
        describe = say.details if self.has_class("roomy") else say.brief
        pane.show(describe(file, self._catalog, self.session.clock()))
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
        heading = event.column.title.rstrip("↑↓") or "Size"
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
        if not (file := self.table.current):
            return
        if not (file.counted or file.kept):
            self.warn("The server ignores this file, so it is not worth keeping.")
            return
        arguments = ["cache", "keep", "--release", file.name] if file.kept else ["cache", "keep", file.name]
        self.dashboard.run_cli(arguments, on_end=lambda _: self.action_reload())

    def action_delete(self) -> None:
        if not (file := self.table.current):
            return
        if file.kept:
            self.warn("This checkpoint is kept. Release it first, with K.")
        elif not can_prune_by_name(file):
            self.warn("This is no checkpoint, or is still being written, so ds4ctl leaves it alone.")
        else:
            loss = f"Up to {number(file.tokens)} tokens may have to be prefilled again."
            if file.role == "agent":
                loss = "It is a session that ds4-agent saved, and nothing brings it back."
            question = f"Delete {file.name[:SHORT_NAME]} ({role_of(file)}, {format_size(file.size)})?"
            self.dashboard.run_cli(
                ["cache", "prune", "--yes", file.name],
                f"{question} {loss}" if file.valid else question,
                on_end=lambda _: self.action_reload(),
            )

    def _selected_checkpoint(self) -> Path | None:
        if not ((file := self.table.current) and self._catalog):
            return None
        if not file.valid:
            self.warn("This is not a whole checkpoint, so it has no text.")
            return None
        if not os.path.lexists(path := Path(self._catalog.listing.dir, file.name)):
            self.warn("This checkpoint has just left the cache.")
            self.action_reload()
            return None
        return path

    def action_mark(self) -> None:
        if path := self._selected_checkpoint():
            self.marked = None if self.marked == path.name else path.name

    def watch_marked(self) -> None:
        self._draw_table()

    def action_prompt(self) -> None:
        if path := self._selected_checkpoint():
            self._open_text(f"Prompt of {path.name}", lambda: excerpt(path))

    def action_diff(self) -> None:
        if not ((path := self._selected_checkpoint()) and self._catalog):
            return
        if (marked := self.marked) and marked != path.name:
            self._open_text("Where they part", lambda: difference(path.with_name(marked), path))
        elif others := [file.name for file in self._catalog.neighbours(path.name)]:
            self._open_text(
                "Where it parts from its nearest neighbour",
                lambda: difference(path, path.with_name(nearest(path, others))),
            )
        else:
            self.warn("There is no other checkpoint to compare it with.")

    def _open_text(self, title: str, read: Callable[[], Content]) -> None:
        self.show_text(title, partial(asyncio.to_thread, read))
