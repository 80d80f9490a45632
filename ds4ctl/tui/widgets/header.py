"""The two lines above every view: the node's health, and the tabs."""

from collections.abc import Sequence

from textual import events
from textual.content import Content

from ds4ctl.tui.session import Session
from ds4ctl.tui.widgets.panels import Lines
from ds4ctl.tui.wording import ACCENT, MUTED, WARN, lines, state_word, words
from ds4ctl.units import counted


class Header(Lines):
    def __init__(self, session: Session, views: Sequence[str]) -> None:
        super().__init__(id="header", classes="captioned" if session.caption else "")
        self._session = session
        self._tabs = {name: f" {number} {name} " for number, name in enumerate(views, 1)}

    def mark(self, view: str, filter: str) -> None:
        tabs = [
            words(label, f"bold reverse {ACCENT}" if name == view else MUTED)
            for name, label in self._tabs.items()
        ]
        rows = [self._health(), Content().join(tabs) + words(f"  /{filter}" * bool(filter), WARN)]
        if self._session.caption:
            rows.append(words(f" {self._session.caption()}", f"bold {WARN}"))
        self.show(lines(*rows))

    def _health(self) -> Content:
        session, status = self._session, self._session.status
        parts = [words(" ds4ctl", f"bold {ACCENT}")]
        if session.simulated:
            parts.append(words(" simulated ", f"bold $background on {WARN}"))
        if session.outage or not status:
            parts.append(state_word("disconnected" if session.outage else "connecting"))
        else:
            parts.append(state_word(status["server"]["state"]))
            if findings := status.get("findings"):
                parts.append(words(f"▲ {counted(len(findings), 'finding')}", WARN))
        if session.readonly:
            parts.append(words("read-only", MUTED))
        return words("  ").join([*parts, words(session.feed.title, MUTED)])

    async def on_click(self, event: events.Click) -> None:
        edge = 0
        for name, label in self._tabs.items():
            edge += len(label)
            if event.y == 1 and event.x < edge:
                await self.app.run_action(f"view('{name}')")
                return
