"""The frame around the views: tabs, keys, filter, theme, and the feed that drives them."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

from textual.app import App, ComposeResult, SystemCommand
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.dom import DOMNode
from textual.filter import ANSIToTruecolor, LineFilter
from textual.screen import Screen
from textual.worker import Worker

from ds4ctl.text import plain
from ds4ctl.tui import themes
from ds4ctl.tui.run_cli import as_typed, run_command
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import View
from ds4ctl.tui.widgets.header import Header
from ds4ctl.tui.widgets.key_bar import KeyBar
from ds4ctl.tui.wording import fields

# The other views' modules are loaded after the first paint, which keeps that quick.
VIEWS = ("Overview", "Requests", "Cache", "Events", "Builds", "Log")
# Fleet is offered only when the config has other nodes.
_FLEET_VIEWS = (*VIEWS, "Fleet")
_SERVER_ACTIONS = ("start", "stop", "restart")
_SHOWN_ERROR_LINES = 8
_FIRST_NEWS_SECONDS = 0.15
# News is drawn at once, but steady traffic uses this up, and is then drawn with each second's tick.
_PROMPT_DRAWS = 6


def _view_class(name: str) -> type[View]:
    kind: type[View] = getattr(import_module(f"ds4ctl.tui.views.{name.lower()}"), f"{name}View")
    return kind


def _is_ours(node: DOMNode, binding: Binding) -> bool:
    """Textual's containers bring scrolling keys of their own, which would crowd ours out of the help."""
    return any(
        isinstance(declared, Binding)
        and (declared.action, declared.description) == (binding.action, binding.description)
        for kind in type(node).__mro__
        if not kind.__module__.startswith("textual.")
        for declared in vars(kind).get("BINDINGS", ())
    )


class Dashboard(App[None]):
    TITLE = "ds4ctl"
    CSS_PATH = "dashboard.tcss"
    AUTO_FOCUS = None
    COMMAND_PALETTE_BINDING = "ctrl+p"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(n), f"view('{name}')", name, show=False, tooltip="Show this view")
            for n, name in enumerate(_FLEET_VIEWS, 1)
        ),
        Binding("l,right_square_bracket", "next_view(1)", "Next view", show=False),
        Binding("h,left_square_bracket", "next_view(-1)", "Previous view", show=False),
        Binding("slash", "filter", "Filter", tooltip="Enter keeps the filter, and Escape clears it"),
        Binding("escape", "clear_filter", show=False),
        Binding("U", "start", "Start the server", show=False, tooltip="ds4ctl up"),
        Binding("S", "stop", "Stop the server", show=False, tooltip="ds4ctl stop"),
        Binding("R", "restart", "Restart the server", show=False, tooltip="ds4ctl restart"),
        Binding("t", "switch_theme", "Light or dark theme", show=False),
        Binding("colon", "command_palette", "Command palette", show=False),
        Binding("question_mark", "help", "Keys"),
        Binding("q", "quit", "Quit", tooltip="The server keeps running"),
        Binding("ctrl+c,ctrl+q", "quit", show=False, priority=True),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.view: View | None = None
        self._views: dict[str, View] = {}
        self._tabs = _FLEET_VIEWS if session.nodes else VIEWS
        self._view_name = VIEWS[0]
        self._prompt_draws, self._is_behind = _PROMPT_DRAWS, False
        self._switching, self._heard = asyncio.Lock(), asyncio.Event()
        self._header, self._body = Header(session, self._tabs), Container(id="views")
        self.animation_level = "none"
        self.HORIZONTAL_BREAKPOINTS = [(0, "usual"), (160, "vast")]
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        self.theme = themes.theme_for(os.environ).name

    def get_theme_variable_defaults(self) -> dict[str, str]:
        return dict(themes.DARK.variables)

    def get_line_filters(self) -> Sequence[LineFilter]:
        """No colour here is an ANSI one, and looking for them is a quarter of the cost of drawing."""
        return [each for each in super().get_line_filters() if not isinstance(each, ANSIToTruecolor)]

    def pop_screen(self) -> AwaitComplete:
        """A cache in Textual keeps what hundreds of closed dialogs drew. A refresh drops the drawing."""
        for widget in (self.screen, *self.screen.query("*")):
            widget.refresh()
            if widget.show_vertical_scrollbar:
                widget.vertical_scrollbar.refresh()
        return super().pop_screen()

    def compose(self) -> ComposeResult:
        yield self._header
        yield self._body
        yield KeyBar()

    async def on_mount(self) -> None:
        self.run_worker(self._follow())
        _view_class(VIEWS[0])
        # The daemon answers within milliseconds, which saves drawing the whole screen twice.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._heard.wait(), _FIRST_NEWS_SECONDS)
        await self.action_view(VIEWS[0])
        self.set_interval(1, self._tick)
        self.set_timer(1, self._load_other_views)

    async def _load_other_views(self) -> None:
        """So that their keys need not wait for an import."""
        self.run_worker(lambda: [_view_class(name) for name in VIEWS], thread=True, group="imports")

    async def _follow(self) -> None:
        async with aclosing(self.session.feed.follow()) as feed:
            async for news in feed:
                self.session.hear(news)
                self._heard.set()
                self._is_behind = True
                if self._prompt_draws:
                    self._prompt_draws -= 1
                    self._catch_up()
                # A feed with a backlog never waits, and keys must still be heard.
                await asyncio.sleep(0)

    def _mark_header(self) -> None:
        self._header.mark(self._view_name, self.view.filter if self.view else "")

    def _catch_up(self) -> None:
        self._is_behind = False
        self._mark_header()
        if self.view:
            self.view.catch_up()

    def _tick(self) -> None:
        if self._is_behind:
            self._catch_up()
        else:
            self._prompt_draws = _PROMPT_DRAWS
        if self.session.caption:
            self._mark_header()
        if self.view:
            self.view.tick()

    async def action_view(self, name: str) -> None:
        # A click and a key arrive on different queues, and a first showing has to wait for its mount.
        async with self._switching:
            await self._show_view(name)

    async def _show_view(self, name: str) -> None:
        await self._body.query("FilterBox").remove()
        if self.view:
            self.view.leave()
            self.view.display = False
        self.view, self._view_name = None, name
        if name not in self._views:
            self._views[name] = _view_class(name)(self.session)
            await self._body.mount(self._views[name])
        self.view = self._views[name]
        self.view.display = True
        self._focus_view()
        self._catch_up()

    def _focus_view(self) -> None:
        if self.view:
            shown = (w for w in self.view.query("*") if all(node.display for node in w.ancestors_with_self))
            first = next((w for w in shown if w.can_focus), self.view)
            # Otherwise Tab, or a click between panels, would take the keys from every list.
            self.view.can_focus = first is self.view
            self.screen_stack[0].set_focus(first)

    async def action_next_view(self, step: int) -> None:
        await self.action_view(self._tabs[(self._tabs.index(self._view_name) + step) % len(self._tabs)])

    async def action_filter(self) -> None:
        from ds4ctl.tui.widgets.filter_box import FilterBox

        if self.view and not self._body.query("FilterBox"):
            box = FilterBox(self.view.filter, self.view.FILTER_HINT or "", self._set_filter, self._focus_view)
            await self._body.mount(box)
            box.focus()

    def action_clear_filter(self) -> None:
        self._set_filter("")

    def _set_filter(self, text: str) -> None:
        if self.view and text != self.view.filter:
            self.view.filter = text
            self.view.filter_changed()
            self._header.mark(self._view_name, text)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "view":
            return parameters[0] in self._tabs
        if action == "filter":
            return bool(self.view and self.view.FILTER_HINT)
        return self.session.may_change or action not in _SERVER_ACTIONS

    def offered_bindings(self) -> list[tuple[DOMNode, Binding, str]]:
        """What can be done now, each with all of its keys."""
        offered: dict[str, tuple[DOMNode, Binding, list[str]]] = {}
        for node, binding, enabled, _ in self.screen_stack[0].active_bindings.values():
            if enabled and binding.description and _is_ours(node, binding):
                offered.setdefault(binding.description, (node, binding, []))[2].append(
                    self.get_key_display(binding)
                )
        return [(node, binding, " ".join(keys)) for node, binding, keys in offered.values()]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for node, binding, keys in self.offered_bindings():
            if binding.action != "command_palette":
                help = " · ".join(filter(None, (keys, binding.tooltip)))
                yield SystemCommand(binding.description, help, partial(self.run_action, binding.action, node))

    def action_help(self) -> None:
        from ds4ctl.tui.widgets.dialogs import Details

        rows = [
            (keys, ": ".join(filter(None, (b.description, b.tooltip))))
            for _, b, keys in self.offered_bindings()
        ]
        self.push_screen(
            Details(f"Keys in {self._view_name}" + " (simulated)" * self.session.simulated, fields(rows))
        )

    def action_switch_theme(self) -> None:
        self.theme = (themes.LIGHT if self.current_theme.dark else themes.DARK).name

    def action_start(self) -> None:
        self.perform(["up"])

    def action_stop(self) -> None:
        self.perform(
            ["stop"], "Stop the server? A request in flight is lost, and loading again takes minutes."
        )

    def action_restart(self) -> None:
        self.perform(
            ["restart"], "Restart the server? A request in flight is lost, and loading takes minutes."
        )

    def perform(
        self,
        arguments: Sequence[str],
        question: str | None = None,
        on_line: Callable[[str], None] | None = None,
        on_end: Callable[[int], None] = lambda _code: None,
    ) -> Worker[None]:
        """Run a ds4ctl command. Whatever stops the server or deletes must bring a `question`.

        Cancelling the worker is Ctrl-C to the command, and `on_end` is then not called.
        """
        from ds4ctl.tui.widgets.dialogs import Confirm

        async def work() -> None:
            home = self.session.feed.home
            if not (home and self.session.may_change):
                return
            if question and not await self.push_screen_wait(Confirm(question, as_typed(arguments))):
                return
            hear = on_line or (lambda _line: None)
            hear(f"$ {as_typed(arguments)}")
            outcome = await run_command(home, arguments, hear)
            # A long notice would cover the same lines in the caller's own pane.
            summary = "\n".join(plain(outcome.summary).splitlines()[: 1 if on_line else _SHOWN_ERROR_LINES])
            severity: Any = "error" if outcome.code else "information"
            self.notify(
                summary or "Done.", severity=severity, markup=False, timeout=15 if outcome.code else 4
            )
            on_end(outcome.code)

        return self.run_worker(work(), group="commands")
