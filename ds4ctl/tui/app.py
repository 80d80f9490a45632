"""The frame around the views: tabs, keys, filter, theme, and the feed that drives them."""

import asyncio
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from textual import events, on, work
from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.dom import DOMNode
from textual.screen import Screen
from textual.widgets import ContentSwitcher, Tabs

from ds4ctl.errors import error_line
from ds4ctl.fleet.peers import local_peer
from ds4ctl.fleet.remote import NodeFailed, run_on
from ds4ctl.text import plain
from ds4ctl.tui import themes
from ds4ctl.tui.session import Session
from ds4ctl.tui.terms import TERMS
from ds4ctl.tui.view import SecondPassed, SessionChanged, View
from ds4ctl.tui.views.builds.view import BuildsView
from ds4ctl.tui.views.cache.view import CacheView
from ds4ctl.tui.views.fleet.view import FleetView
from ds4ctl.tui.views.ledger.events import EventsView
from ds4ctl.tui.views.ledger.requests import RequestsView
from ds4ctl.tui.views.log.view import LogView
from ds4ctl.tui.views.overview.view import OverviewView
from ds4ctl.tui.widgets.dialogs import Confirm, Details
from ds4ctl.tui.widgets.frame import FilterBox, Header, KeyFooter
from ds4ctl.tui.wording import ACCENT, fields, lines, words

_NODE_VIEWS: tuple[type[View], ...] = (OverviewView, RequestsView, CacheView, EventsView, BuildsView, LogView)
_ALL_VIEWS: tuple[type[View], ...] = (*_NODE_VIEWS, FleetView)
VIEWS = tuple(view.NAME for view in _NODE_VIEWS)

_SERVER_QUESTIONS = {
    "stop": "Stop the server{on}? A request in flight is lost, and loading takes minutes.",
    "restart": "Restart the server{on}? Open requests finish first. Loading takes minutes.",
}
_SHOWN_ERROR_LINES = 8
# This many reports are drawn as they arrive. Further ones are drawn once a second, until a second is quiet.
_IMMEDIATE_DRAWS = 6
# On a narrower screen, the footer's palette key would cover the keys of the view.
_WIDTH_FOR_PALETTE_KEY = 100


class Dashboard(App[None]):
    TITLE = "ds4ctl"
    CSS_PATH = "dashboard.tcss"
    AUTO_FOCUS = None
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(number), f"view('{view.NAME}')", view.NAME, show=False, tooltip="Show this view")
            for number, view in enumerate(_ALL_VIEWS, 1)
        ),
        Binding("l,right_square_bracket", "next_view(1)", "Next view", show=False),
        Binding("h,left_square_bracket", "next_view(-1)", "Previous view", show=False),
        Binding("slash", "filter", "Filter", tooltip="Enter keeps the filter, and Escape clears it"),
        Binding("escape", "clear_filter", show=False),
        Binding("U", "server('up')", "Start the server", show=False),
        Binding("S", "server('stop')", "Stop the server", show=False),
        Binding("R", "server('restart')", "Restart the server", show=False),
        Binding("t", "switch_theme", "Light or dark theme", show=False),
        Binding("colon,ctrl+p", "command_palette", "Command palette", show=False),
        Binding("question_mark", "help", "Help"),
        Binding("q", "quit", "Quit", tooltip="The server keeps running"),
        Binding("ctrl+c,ctrl+q", "quit", show=False, priority=True),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.view: View | None = None
        is_offered: dict[type[View], object] = {BuildsView: session.feed.home, FleetView: session.nodes}
        self._view_classes = {view.NAME: view for view in _ALL_VIEWS if is_offered.get(view, True)}
        self._views: dict[str, View] = {}
        self._immediate_draws_left, self._has_undrawn_report = _IMMEDIATE_DRAWS, False
        self._header = Header(
            session, {name: _ALL_VIEWS.index(view) + 1 for name, view in self._view_classes.items()}
        )
        self._switcher = ContentSwitcher()
        self._body = Container(self._switcher, id="body")
        self._footer = KeyFooter()
        self.animation_level = "none"
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        self.theme = themes.theme_for(os.environ).name

    def get_theme_variable_defaults(self) -> dict[str, str]:
        return dict(themes.DARK.variables)

    def compose(self) -> ComposeResult:
        yield self._header
        yield self._body
        yield self._footer

    async def on_mount(self) -> None:
        self._follow_feed()
        await self.action_view(OverviewView.NAME)
        self.set_interval(1, self._tick)

    def on_resize(self, event: events.Resize) -> None:
        self._footer.show_command_palette = event.size.width >= _WIDTH_FOR_PALETTE_KEY
        self.refresh_bindings()

    @work(group="feed")
    async def _follow_feed(self) -> None:
        async with aclosing(self.session.feed.follow()) as updates:
            async for update in updates:
                self.session.apply(update)
                self._has_undrawn_report = True
                if self._immediate_draws_left:
                    self._immediate_draws_left -= 1
                    self._show_session()
                # A feed with a backlog never waits, so this lets key presses through.
                await asyncio.sleep(0)

    def _show_session(self) -> None:
        self._has_undrawn_report = False
        self._header.show_session()
        if self.view:
            self.view.post_message(SessionChanged())

    def _tick(self) -> None:
        if self._has_undrawn_report:
            self._show_session()
        else:
            self._immediate_draws_left = _IMMEDIATE_DRAWS
        self._header.show_session()
        if self.view:
            self.view.post_message(SecondPassed())

    @on(Tabs.TabActivated)
    async def _show_activated_tab(self, event: Tabs.TabActivated) -> None:
        # A key may have changed the tab again since this message was sent.
        await self.action_view(event.tabs.active)

    async def action_view(self, name: str) -> None:
        """Switches before it returns, so that the next key reaches the new view."""
        if self.view and name == self.view.NAME:
            return
        await self._body.query(FilterBox).remove()
        if self.view:
            self.view.is_current = False
        if name not in self._views:
            self._views[name] = self._view_classes[name](self.session)
            await self._switcher.add_content(self._views[name])
        self.view = self._views[name]
        self._switcher.current = self._header.tabs.active = name
        self._header.filter = self.view.filter
        self.view.is_current = True
        self.focus_view()
        self._show_session()

    def focus_view(self) -> None:
        if self.view:
            shown = (w for w in self.view.query("*") if all(node.display for node in w.ancestors_with_self))
            first = next((widget for widget in shown if widget.can_focus), self.view)
            # If the view could take the focus from its list, Tab or a click would disable the list's keys.
            self.view.can_focus = first is self.view
            self.screen_stack[0].set_focus(first)

    async def action_next_view(self, step: int) -> None:
        names = list(self._view_classes)
        await self.action_view(names[(names.index(self._header.tabs.active) + step) % len(names)])

    async def action_filter(self) -> None:
        if self.view and not self._body.query(FilterBox):
            box = FilterBox(self.view.filter, self.view.FILTER_HINT or "")
            await self._body.mount(box)
            self.screen_stack[0].set_focus(box)

    @on(FilterBox.Changed, "FilterBox")
    def _filter_as_typed(self, event: FilterBox.Changed) -> None:
        self._set_filter(event.value)

    @on(FilterBox.Submitted, "FilterBox")
    async def _close_filter_box(self) -> None:
        self.focus_view()
        await self._body.query(FilterBox).remove()

    async def action_clear_filter(self) -> None:
        self._set_filter("")
        if self._body.query(FilterBox):
            await self._close_filter_box()

    def _set_filter(self, text: str) -> None:
        if self.view:
            self.view.filter = self._header.filter = text

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "view":
            return parameters[0] in self._view_classes
        if action == "filter":
            return bool(self.view and self.view.FILTER_HINT)
        return self.session.may_change or action != "server"

    def _offered_bindings(self) -> list[tuple[DOMNode, Binding, str]]:
        """The actions that can run now, each with all of its keys."""
        offered: dict[str, tuple[DOMNode, Binding, list[str]]] = {}
        for node, binding, enabled, _ in self.screen_stack[0].active_bindings.values():
            if enabled and binding.description and _is_ours(binding, node):
                _, _, keys = offered.setdefault(binding.description, (node, binding, []))
                # The footer's own display can name several keys at once.
                keys.append(self.get_key_display(replace(binding, key_display=None)))
        return [(node, binding, " ".join(keys)) for node, binding, keys in offered.values()]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for node, binding, keys in self._offered_bindings():
            if binding.action != "command_palette":
                help = " · ".join(filter(None, (keys, binding.tooltip)))
                yield SystemCommand(binding.description, help, partial(self.run_action, binding.action, node))

    def action_help(self) -> None:
        """The keys of the view come first, and then those that work everywhere."""
        own, general, moving = [], [], []
        for node, binding, keys in self._offered_bindings():
            row = (keys, ": ".join(filter(None, (binding.description, binding.tooltip))))
            if isinstance(node, View) or binding.action == "choose":
                own.append(row)
            elif node is not self:
                moving.append(row)
            elif not binding.action.startswith("view("):
                general.append(row)
        sections = {
            f"Keys in {self._header.tabs.active}": own,
            "Keys everywhere": [("1 2 3 …", "Show that view"), *general],
            "Moving": moving,
            "Terms": sorted(TERMS.items()),
        }
        body = [
            lines(words(title, f"bold {ACCENT}"), fields(pairs), words(""))
            for title, pairs in sections.items()
            if pairs
        ]
        self.push_screen(Details("Help", lines(*body)))

    def action_switch_theme(self) -> None:
        self.theme = (themes.LIGHT if self.current_theme.dark else themes.DARK).name

    def action_server(self, command: str) -> None:
        node = self.view.selected_node if self.view else None
        question = _SERVER_QUESTIONS.get(command, "").format(on=f" on {node}" if node else "")
        self.run_cli(["--node", node, command] if node else [command], question)

    @work(group="commands")
    async def run_cli(
        self,
        arguments: Sequence[str],
        question: str | None = None,
        on_line: Callable[[str], None] | None = None,
        on_end: Callable[[int], None] = lambda _code: None,
    ) -> None:
        """Runs a ds4ctl command. A command that stops the server or deletes must come with a `question`.

        Cancelling the worker sends Ctrl-C to the command, and `on_end` is then not called.
        """
        home, typed, printed = self.session.feed.home, shlex.join(["ds4ctl", *arguments]), "Done."
        if not (home and self.session.may_change):
            return
        if question and not await self.push_screen_wait(Confirm(question, typed)):
            return
        show_line = on_line or (lambda _line: None)

        def on_output(line: bytes) -> None:
            nonlocal printed
            printed = line.decode(errors="replace").rstrip("\n")
            show_line(printed)

        show_line(f"$ {typed}")
        try:
            await run_on(local_peer(home), arguments, on_output, show_line)
        except NodeFailed as error:
            show_line(error_line(error))
            # A caller with `on_line` already shows the output, and a long notification would cover it.
            summary = plain(str(error)).splitlines()[: 1 if on_line else _SHOWN_ERROR_LINES]
            self.notify("\n".join(summary), severity="error", markup=False, timeout=15)
            on_end(error.exit_code)
        else:
            self.notify(plain(printed), markup=False, timeout=4)
            on_end(0)


def _is_ours(binding: Binding, node: DOMNode) -> bool:
    """Textual's own keys for scrolling and focus are not listed."""
    classes = (each for each in type(node).__mro__ if each.__module__.startswith("ds4ctl."))
    return any(own.action == binding.action for each in classes for own in vars(each).get("BINDINGS", ()))
