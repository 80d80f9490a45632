"""What the frame expects of a view."""

from typing import TYPE_CHECKING, ClassVar, cast

from textual.containers import Vertical

from ds4ctl.tui.session import Session

if TYPE_CHECKING:
    from ds4ctl.tui.app import Dashboard


class View(Vertical):
    """A view is mounted when it is first shown, and told of news only while it is in sight.

    Each binding that has a description is offered in `?` and the command palette, with its tooltip.
    """

    FILTER_HINT: ClassVar[str | None] = None
    """What `/` matches. None if the view has no filter."""
    CHANGING_ACTIONS: ClassVar[frozenset[str]] = frozenset()
    """The actions that --readonly removes."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.filter = ""

    @property
    def dashboard(self) -> "Dashboard":
        return cast("Dashboard", self.app)

    def catch_up(self) -> None:
        """The session has news, or the view has just come into sight."""

    def tick(self) -> None:
        """Once a second while in sight. Draw nothing unless something has changed."""

    def leave(self) -> None:
        """The view is out of sight, so it should cost nothing."""

    def filter_changed(self) -> None:
        """`self.filter` is new."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return self.session.may_change or action not in self.CHANGING_ACTIONS
