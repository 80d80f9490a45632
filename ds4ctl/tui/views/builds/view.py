"""The pin, the kept builds, the commits that wait upstream, and the commands that move among them."""

import asyncio
from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from ds4ctl.api.builds import BuildEntry, Commit, UpdateCheck
from ds4ctl.api.events import RequestEvent
from ds4ctl.errors import error_line
from ds4ctl.fleet.peers import local_peer
from ds4ctl.fleet.remote import NodeFailed, run_json
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import Refetch, SecondPassed, SessionChanged
from ds4ctl.tui.views.builds import wording as say
from ds4ctl.tui.views.builds.wording import PATCH_COLUMNS, PatchRow, patch_fields, patch_rows, patch_summary
from ds4ctl.tui.views.command_view import CommandView
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.panels import Prose
from ds4ctl.tui.widgets.table import Column, Table
from ds4ctl.tui.wording import WARN, fields, words
from ds4ctl.units import short_commit
from ds4ctl.update.check import describe_dropped
from ds4ctl.update.listing import list_builds

_TABLE_FRAME = 3
_LOW_SCREEN = 30
_CHECK = ("update", "--check", "--json")
_RESTART_NOTE = "The server restarts once it is idle, and loading takes minutes."

_BUILD_COLUMNS: list[Column[BuildEntry]] = [
    Column("Commit", 10, lambda build: short_commit(build.commit)),
    Column("", 9, say.place),
    Column("Verdict", 10, say.verdict),
    Column("Prefill", 7, lambda build: say.speed(build, "prefill"), right=True),
    Column("Change", 6, lambda build: say.change(build, "prefill"), right=True, min_table_width=120),
    Column("Decode", 7, lambda build: say.speed(build, "decode"), right=True),
    Column("Change", 6, lambda build: say.change(build, "decode"), right=True, min_table_width=120),
    Column("Backend", 10, lambda build: (build.backend, "muted"), min_table_width=100),
    Column(
        "Built", 16, lambda build: (say.date(build.built_at, with_time=True), "muted"), min_table_width=140
    ),
    Column("Subject", None, say.subject),
]
_COMMIT_COLUMNS: list[Column[Commit]] = [
    Column("Commit", 10, lambda commit: short_commit(commit.commit)),
    Column("Date", 10, lambda commit: (say.date(commit.time), "muted")),
    Column("Subject", None, say.commit_subject),
]


class BuildsView(CommandView):
    NAME = "Builds"
    LAYOUTS: ClassVar = {"roomy": (140, 0)}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("c", "check", "Check", tooltip="Fetch, and list new commits; ds4ctl update --check"),
        Binding("u", "update", "Update", tooltip="ds4ctl update"),
        Binding("b", "rollback", "Roll back", tooltip="ds4ctl rollback"),
        Binding("p", "pin", "Pin", tooltip="The selected commit; ds4ctl pin COMMIT"),
        Binding("x", "cancel", "Cancel", tooltip="Ctrl-C to the running command"),
    ]
    CHANGING_ACTIONS = frozenset({"update", "rollback", "pin"})

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._refetch = Refetch(self, self._load)
        self.check: UpdateCheck | None = None
        """What `update --check` found. It is forgotten when the pin moves or another command runs."""
        self._checked_at, self._last_pin = session.clock(), self._pinned
        self._waiting_drawn: object = None
        self._pin = Prose("Pin", id="builds-pin", classes="panel")
        self.builds: Table[BuildEntry] = Table(_BUILD_COLUMNS, key=lambda build: build.id, id="builds-kept")
        self.waiting: Table[Commit] = Table(_COMMIT_COLUMNS, key=lambda row: row.commit, id="builds-waiting")
        self.patches: Table[PatchRow] = Table(
            PATCH_COLUMNS, key=lambda row: row.on_pin.entry, id="builds-patches"
        )
        self.patches.display = False

    def compose(self) -> ComposeResult:
        yield self._pin
        yield self.builds
        yield self.patches
        yield Container(self.waiting, self.output, id="builds-lower")

    def on_mount(self) -> None:
        self.builds.border_title = "Builds (tokens a second)"
        self.builds.show([], "Reading the builds…")
        self.output.show([], "What a check, an update or a rollback prints appears here.")
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    @property
    def _pinned(self) -> str | None:
        status = self.session.status
        return status.pin.commit if status and status.pin else None

    @on(SessionChanged)
    @on(SecondPassed)
    def show_session(self) -> None:
        session, status = self.session, self.session.status
        if self._pinned != self._last_pin:
            self.check, self._last_pin = None, self._pinned
        if status or session.outage:
            is_building = bool(status and status.daemon and status.daemon.activity)
            state = status and (status.server.state, status.server.commit, status.server.pending)
            served = next(
                (event.id for event in reversed(session.events) if isinstance(event, RequestEvent)), 0
            )
            self._refetch.load_if_changed(
                (session.connections, self._pinned, state, is_building, self.is_running_command), served
            )
        self._draw()

    async def _load(self) -> None:
        assert self.session.feed.home
        try:
            builds = await asyncio.to_thread(list_builds, self.session.feed.home)
            self.builds.show(builds, "Nothing is built yet. `ds4ctl up` builds the pin.")
        except OSError as error:
            self.builds.show([], f"Cannot read the builds: {error.strerror}. Try `ds4ctl builds`.")
        self.builds.styles.height = max(len(self.builds.rows), 1) + _TABLE_FRAME
        self._draw_build_problem()

    def _draw(self) -> None:
        session = self.session
        self._pin.show(say.pin_lines(session.status, session.outage), resize=True)
        carried = session.status.pin.patches if session.status and session.status.pin else ()
        facts = (self.check, carried, self.size.height, self.classes)
        if self._waiting_drawn == facts:
            return
        self._draw_patches(patch_rows(carried, self.check.patches if self.check else ()))
        self._waiting_drawn = facts
        if self.check:
            self.waiting.show(self.check.commits, "The pin is up to date. Press c to look again.")
            self.waiting.border_title = words(say.upstream_title(self.check.commits))
            self.waiting.border_subtitle = words(f"checked {say.date(self._checked_at, with_time=True)}")
        else:
            self.waiting.show([], "Press c to fetch, and list the commits that the pin lacks.")
            self.waiting.border_title, self.waiting.border_subtitle = "Upstream", "not checked"

    def _draw_patches(self, rows: list[PatchRow]) -> None:
        table = self.patches
        # On a low screen, a command's output needs the room.
        table.display = bool(rows) and not (self.has_class("busy") and self.size.height < _LOW_SCREEN)
        table.show(rows, "")
        table.border_title, table.border_subtitle = f"Patches ({len(rows)})", patch_summary(rows)
        table.styles.height = min(len(rows), max(self.size.height // 6, 2)) + _TABLE_FRAME

    @on(Table.Chosen, "#builds-patches")
    def _open_patch(self) -> None:
        if row := self.patches.current:
            self.app.push_screen(Details("Patch", fields(patch_fields(row))))

    @on(Table.Moved, "#builds-kept")
    def _draw_build_problem(self) -> None:
        problem = self.builds.current and say.problem(self.builds.current)
        self.builds.border_subtitle = words(f"▲ {problem}", WARN) if problem else None

    @on(Table.Chosen, "#builds-kept")
    def _open_build(self) -> None:
        if build := self.builds.current:
            self.app.push_screen(Details("Build", fields(say.build_fields(build))))

    @on(Table.Chosen, "#builds-waiting")
    def _open_commit(self) -> None:
        if commit := self.waiting.current:
            facts = [
                ("Commit", commit.commit),
                ("Date", say.date(commit.time, with_time=True)),
                ("Subject", commit.subject),
            ]
            if commit.bad:
                facts.append(("Marked bad", commit.bad))
            self.app.push_screen(Details("Upstream commit", fields(facts)))

    def show_exit(self, code: int) -> None:
        self.check = None
        super().show_exit(code)

    def action_check(self) -> None:
        self.is_running_command = True
        self.command = self._fetch()

    @work(group="check")
    async def _fetch(self) -> None:
        assert self.session.feed.home
        self.output.add("$ ds4ctl update --check")
        try:
            found = await run_json(local_peer(self.session.feed.home), _CHECK, UpdateCheck, self.output.add)
        except NodeFailed as error:
            self.output.add(error_line(error))
            self.show_exit(error.exit_code)
            return
        self.show_exit(0)
        self.check, self._checked_at = found, self.session.clock()
        # On a small screen, the commits need the room more than this output does.
        self.remove_class("busy")
        self._draw()

    def action_update(self) -> None:
        question = f"Fetch, build the newest upstream commit and switch to it? {_RESTART_NOTE}"
        if self.check and self.check.dropped:
            question += f"\n\n{describe_dropped(self.check.dropped)}"
        self.run_after_asking(["update"], question)

    def action_rollback(self) -> None:
        self.run_after_asking(["rollback"], f"Go back to the previous build? {_RESTART_NOTE}")

    def action_pin(self) -> None:
        row = self.waiting.current if self.waiting.has_focus else self.builds.current
        if row and row.commit and not (self.output.has_focus or self.patches.has_focus):
            question = f"Pin {short_commit(row.commit)} ({row.subject[:100]})? {_RESTART_NOTE}"
            self.run_after_asking(["pin", row.commit], question)
        else:
            self.notify("Select a build or an upstream commit first. Tab moves between the lists.")
