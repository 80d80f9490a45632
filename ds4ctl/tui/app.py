"""The frame around the views: title, keys, theme, and the feed that drives them."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Footer, Static

from ds4ctl.tui import themes
from ds4ctl.tui.feed import Feed
from ds4ctl.tui.overview import Overview
from ds4ctl.tui.wording import ACCENT, MUTED, WARN, words


class Dashboard(App[None]):
    TITLE = "ds4ctl"
    CSS_PATH = "dashboard.tcss"
    AUTO_FOCUS = "EventList"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("t", "switch_theme", "Light/dark"),
    ]

    def __init__(self, feed: Feed, simulated: bool = False, clock: Callable[[], float] = time.time) -> None:
        super().__init__()
        self._feed, self._simulated, self._clock = feed, simulated, clock
        self.animation_level = "none"
        self.HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (100, "wide")]
        self.VERTICAL_BREAKPOINTS = [(0, "short"), (30, "tall")]
        self.register_theme(themes.DARK)
        self.register_theme(themes.LIGHT)
        self.theme = themes.theme_for(os.environ).name

    def get_theme_variable_defaults(self) -> dict[str, str]:
        return dict(themes.DARK.variables)

    def compose(self) -> ComposeResult:
        badge = words(" simulated ", f"bold $background on {WARN}") + " " if self._simulated else Content()
        title = words("ds4ctl ", f"bold {ACCENT}") + badge + words(f" {self._feed.title}", MUTED)
        yield Static(title, id="title")
        yield Overview(self._clock)
        yield Footer()

    def on_mount(self) -> None:
        self.run_worker(self._follow(self.query_one(Overview)))

    async def _follow(self, overview: Overview) -> None:
        async with aclosing(self._feed.follow()) as feed:
            async for news in feed:
                overview.show(news)
                # A feed with a backlog never waits, and keys must still be heard.
                await asyncio.sleep(0)

    def action_switch_theme(self) -> None:
        self.theme = (themes.LIGHT if self.current_theme.dark else themes.DARK).name
