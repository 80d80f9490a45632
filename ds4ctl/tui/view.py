"""The base class of the views, and the messages that the dashboard sends them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, cast

from textual import events, on
from textual.containers import Vertical
from textual.message import Message
from textual.reactive import var

from ds4ctl.tui.session import Session

if TYPE_CHECKING:
    from ds4ctl.tui.app import Dashboard


class SessionChanged(Message, bubble=False):
    """The session has new data, or the view has just become the current one."""


class SecondPassed(Message, bubble=False):
    """Lets a view update its ages and countdowns."""


class View(Vertical):
    """A view is mounted when it is first shown, and gets messages only while it is the current one.

    Each binding with an id and a description is listed by `?` and by the command palette.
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

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.session.may_change or action not in self.CHANGING_ACTIONS
