"""The base class of the views, the messages that the dashboard sends them, and how they reload."""

import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, ClassVar, cast

from textual import events, on, work
from textual.containers import Vertical
from textual.content import Content
from textual.dom import DOMNode
from textual.message import Message
from textual.reactive import var

from ds4ctl.errors import Failed
from ds4ctl.text import plain
from ds4ctl.tui.session import Session
from ds4ctl.tui.widgets.dialogs import Details

if TYPE_CHECKING:
    from ds4ctl.tui.app import Dashboard

_LEAST_PAUSE_SECONDS = 0.5
# Loading then takes about a twentieth of the time, in the daemon and here together.
_PAUSE_PER_SECOND_SPENT = 20
_LONGEST_PAUSE_SECONDS = 10


class SessionChanged(Message, bubble=False):
    """The session has new data, or the view has just become the current one."""


class SecondPassed(Message, bubble=False):
    """Lets a view update its ages and countdowns."""


class View(Vertical):
    """A view is mounted when it is first shown, and gets messages only while it is the current one.

    Each binding with a description is listed by `?` and by the command palette.
    """

    NAME: ClassVar[str]
    """The label of its tab."""
    FILTER_HINT: ClassVar[str | None] = None
    """What `/` matches. None if the view has no filter."""
    CHANGING_ACTIONS: ClassVar[frozenset[str]] = frozenset()
    """The actions that --readonly removes."""

    LAYOUTS: ClassVar[Mapping[str, tuple[int, int]]] = {}
    """The least terminal width and height at which the view gets each of these stylesheet classes."""

    filter = var("", init=False)
    is_current = var(False, init=False)
    """A view that is not the current one should do no work."""

    def __init__(self, session: Session) -> None:
        super().__init__(id=self.NAME)
        self.session = session
        # Waiting for the first Resize would draw the view once in the wrong layout.
        self._choose_layout()

    @on(events.Resize)
    def _choose_layout(self) -> None:
        width, height = self.app.size
        for name, (least_width, least_height) in self.LAYOUTS.items():
            self.set_class(width >= least_width and height >= least_height, name)

    @property
    def dashboard(self) -> "Dashboard":
        return cast("Dashboard", self.app)

    @property
    def selected_node(self) -> str | None:
        """The node that the keys for the server act on, if the view lets the operator choose one."""
        return None

    def warn(self, message: str) -> None:
        self.notify(plain(message), severity="warning", markup=False)

    @work(group="text", exclusive=True)
    async def show_text(self, title: str, read: Callable[[], Awaitable[Content]]) -> None:
        try:
            body = await read()
        except Failed as error:
            self.warn(str(error))
            return
        # Prompt text must not open over another view or dialog that the operator has turned to meanwhile.
        if self.is_current and len(self.app.screen_stack) == 1:
            self.app.push_screen(Details(title, body))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.session.may_change or action not in self.CHANGING_ACTIONS


class Refetch:
    """Loads something costly again only when it has changed, and only as often as its cost allows."""

    def __init__(
        self, owner: DOMNode, load: Callable[[], Awaitable[None]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._owner, self._load, self._clock = owner, load, clock
        self._loaded: tuple[object, object] | None = None
        self._not_before = 0.0
        self._busy = False

    def load_if_changed(self, urgent: object, routine: object) -> None:
        """Both arguments stand for the state of the source. A change in `urgent` ignores the pause."""
        if self._busy or self._loaded == (urgent, routine):
            return
        if self._loaded and self._loaded[0] == urgent and self._clock() < self._not_before:
            return
        self._busy, self._loaded = True, (urgent, routine)
        self._owner.run_worker(self._run(), group="refetch")

    async def _run(self) -> None:
        started = self._clock()
        try:
            await self._load()
        finally:
            pause = (self._clock() - started) * _PAUSE_PER_SECOND_SPENT
            self._not_before = self._clock() + max(min(pause, _LONGEST_PAUSE_SECONDS), _LEAST_PAUSE_SECONDS)
            self._busy = False
