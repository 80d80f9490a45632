"""The pin, the kept builds, the commits that wait upstream, and the commands that move among them."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import msgspec
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.reactive import var
from textual.worker import Worker

from ds4ctl.api.builds import BuildEntry, Commit, Dropped, PatchInfo, UpdateCheck
from ds4ctl.api.events import RequestEvent
from ds4ctl.errors import Failed, Refused
from ds4ctl.ledger.speeds import Speeds
from ds4ctl.tui.run_cli import as_typed, run_command
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import Refetch, SecondPassed, SessionChanged, View
from ds4ctl.tui.views.builds import wording as say
from ds4ctl.tui.views.builds.patches import PATCH_COLUMNS, PatchRow, patch_fields, patch_rows, patch_summary
from ds4ctl.tui.widgets.command_output import CommandOutput
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.panels import Lines, Prose
from ds4ctl.tui.widgets.table import Column, Table
from ds4ctl.tui.wording import ACCENT, WARN, fields, words
from ds4ctl.units import short_commit
from ds4ctl.update.dropped import describe_dropped
from ds4ctl.update.listing import list_builds

_SAMPLED_REQUESTS = 500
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


@dataclass(frozen=True)
class Check:
    """What `update --check` found, with the time and the pin when it ran."""

    at: float
    pin: str | None
    commits: list[Commit]
    patches: Sequence[PatchInfo] = ()
    dropped: Dropped | None = None


class BuildsView(View):
    NAME = "Builds"
    LAYOUTS: ClassVar = {"roomy": (140, 0), "high": (0, 39)}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "c",
            "check",
            "Check",
            tooltip="Fetch, and list new commits; ds4ctl update --check",
            id="builds.check",
        ),
        Binding("u", "update", "Update", tooltip="ds4ctl update", id="builds.update"),
        Binding("b", "rollback", "Roll back", tooltip="ds4ctl rollback", id="builds.rollback"),
        Binding("p", "pin", "Pin", tooltip="The selected commit; ds4ctl pin COMMIT", id="builds.pin"),
        Binding("x", "cancel", "Cancel", tooltip="Ctrl-C to the running command", id="builds.cancel"),
    ]
    CHANGING_ACTIONS = frozenset({"update", "rollback", "pin"})

    is_running_command = var(False, init=False, bindings=True)

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._refetch, self._commands_ended = Refetch(self, self._load), 0
        self._speeds: Speeds | None = None
        self.check: Check | None = None
        self._waiting_drawn: object = None
        self._worker: Worker[None] | None = None
        self._pin = Prose("Pin", id="builds-pin", classes="panel")
        self.builds: Table[BuildEntry] = Table(_BUILD_COLUMNS, key=lambda build: build.id, id="builds-kept")
        self.waiting: Table[Commit] = Table(_COMMIT_COLUMNS, key=lambda row: row.commit, id="builds-waiting")
        self.patches: Table[PatchRow] = Table(
            PATCH_COLUMNS, key=lambda row: row.on_pin.entry, id="builds-patches"
        )
        self.patches.display = False
        self._bars = Lines("Median speed, in tokens a second", id="builds-speeds", classes="panel")
        self.output = CommandOutput()

    def compose(self) -> ComposeResult:
        yield self._pin
        if self.session.feed.home:
            yield self.builds
            yield self.patches
            yield self._bars
            yield Container(self.waiting, self.output, id="builds-lower")
        else:
            self._pin.add_class("alone")
            self._pin.border_title = "Build"

    def on_mount(self) -> None:
        if self.session.feed.home:
            self.builds.border_title, self.output.border_title = "Builds (tokens a second)", "Output"
            self.builds.show([], "Reading the builds…")
            self.output.show([], "What a check, an update or a rollback prints appears here.")
        self._draw()

    def on_resize(self) -> None:
        self._draw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "cancel":
            return self.is_running_command
        if action in ("check", *self.CHANGING_ACTIONS) and (
            self.is_running_command or not self.session.feed.home
        ):
            return False
        return super().check_action(action, parameters)

    @property
    def _pinned(self) -> str | None:
        status = self.session.status
        return status.pin.commit if status and status.pin else None

    @on(SessionChanged)
    @on(SecondPassed)
    def show_session(self) -> None:
        session, status = self.session, self.session.status
        if status or session.outage:
            is_building = bool(status and status.daemon and status.daemon.activity)
            state = status and (status.server.state, status.server.commit, status.server.pending)
            served = next(
                (event.id for event in reversed(session.events) if isinstance(event, RequestEvent)), 0
            )
            self._refetch.load_if_changed(
                (session.connections, self._pinned, state, is_building, self._commands_ended), served
            )
        self._draw()

    async def _load(self) -> None:
        feed = self.session.feed
        if feed.home:
            try:
                builds = await asyncio.to_thread(list_builds, feed.home)
                self.builds.show(builds, "Nothing is built yet. `ds4ctl up` builds the pin.")
            except OSError as error:
                self.builds.show([], f"Cannot read the builds: {error.strerror}. Try `ds4ctl builds`.")
            self.builds.styles.height = max(len(self.builds.rows), 1) + _TABLE_FRAME
            self._draw_build_problem()
        else:
            with suppress(Failed):
                self._speeds = await feed.read(
                    lambda ledger: Speeds(ledger.events(_SAMPLED_REQUESTS, kinds=("request",)))
                )
        self._draw()

    def _draw(self) -> None:
        session = self.session
        if not session.feed.home:
            self._pin.show(say.standalone_lines(session.status, self._speeds))
            return
        self._pin.show(say.pin_lines(session.status, session.outage), resize=True)
        self._bars.show(say.speed_bars(self.builds.rows, self.size.width - 4), resize=True)
        carried = session.status.pin.patches if session.status and session.status.pin else ()
        facts = (self.check, self._pinned, carried, tuple(self.builds.rows), self.size.height, self.classes)
        if self._waiting_drawn == facts:
            return
        self._draw_patches(patch_rows(carried, self.check.patches if self.check else ()))
        self._waiting_drawn, check = facts, self.check
        pin = self._pinned if session.connected or not check else check.pin
        commits = say.still_waiting(check.commits, check.pin, pin) if check else None
        if check and commits is not None:
            commits = say.with_verdicts(commits, self.builds.rows, carried)
            self.waiting.show(commits, "The pin is up to date. Press c to look again.")
            self.waiting.border_title = words(say.upstream_title(commits))
            self.waiting.border_subtitle = words(f"checked {say.date(check.at, with_time=True)}")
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

    def watch_is_running_command(self, is_running: bool) -> None:
        self.add_class("busy")
        self.output.border_subtitle = words("▸ running · x cancels", ACCENT) if is_running else None

    def _finish(self, outcome: str, tone: str) -> None:
        self.is_running_command = False
        self._commands_ended += 1
        self.output.add(outcome, tone)
        if self.is_current:
            self.show_session()

    def _on_exit(self, code: int) -> None:
        if code:
            self._finish(
                "✖ Refused by a guard rail."
                if code == Refused.exit_code
                else f"✖ Failed, with exit code {code}.",
                "bad",
            )
        else:
            self._finish("✓ Done.", "good")

    def _run_after_asking(self, arguments: Sequence[str], question: str) -> None:
        def on_line(line: str) -> None:
            self.is_running_command = True
            self.output.add(line)

        self._worker = self.dashboard.run_cli(arguments, question, on_line, self._on_exit)

    def action_check(self) -> None:
        self.is_running_command = True
        self._worker = self._fetch()

    @work(group="check")
    async def _fetch(self) -> None:
        assert self.session.feed.home
        document: list[str] = []

        def on_line(line: str) -> None:
            # The command prints its progress first, and its JSON last.
            if document or line.startswith("{"):
                document.append(line)
            else:
                self.output.add(line)

        self.output.add(f"$ {as_typed(_CHECK[:-1])}")
        pin = self._pinned
        outcome = await run_command(self.session.feed.home, _CHECK, on_line)
        try:
            found = msgspec.convert(json.loads("\n".join(document)), UpdateCheck)
            self.check = Check(self.session.clock(), pin, found.commits, found.patches, found.dropped)
        except ValueError:
            for line in document:
                self.output.add(line)
            self._on_exit(outcome.code or 1)
            return
        self._on_exit(0)
        # On a small screen, the commits need the room more than this output does.
        self.remove_class("busy")

    def action_update(self) -> None:
        question = f"Fetch, build the newest upstream commit and switch to it? {_RESTART_NOTE}"
        if self.check and self.check.dropped and self.check.pin == self._pinned:
            question += f"\n\n{describe_dropped(self.check.dropped)}"
        self._run_after_asking(["update"], question)

    def action_rollback(self) -> None:
        self._run_after_asking(["rollback"], f"Go back to the previous build? {_RESTART_NOTE}")

    def action_pin(self) -> None:
        row = self.waiting.current if self.waiting.has_focus else self.builds.current
        if row and row.commit and not (self.output.has_focus or self.patches.has_focus):
            question = f"Pin {short_commit(row.commit)} ({row.subject[:100]})? {_RESTART_NOTE}"
            self._run_after_asking(["pin", row.commit], question)
        else:
            self.notify("Select a build or an upstream commit first. Tab moves between the lists.")

    def action_cancel(self) -> None:
        if self._worker and self.is_running_command:
            self._worker.cancel()
            self._finish("■ Cancelled. If the server had already stopped for it, the switch goes on.", "warn")
