"""The data that all views share: the options of this run, and the latest from the feed."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ds4ctl.api.events import Event
from ds4ctl.api.status import Status
from ds4ctl.config.settings import NodeSettings
from ds4ctl.tui.feeds.feed import KEPT_EVENTS, Feed, Outage, Report


@dataclass
class Session:
    feed: Feed
    simulated: bool = False
    readonly: bool = False
    clock: Callable[[], float] = time.time
    caption: Callable[[], str] | None = None
    """A line under the tabs, for the demo's story."""
    nodes: Mapping[str, NodeSettings] = field(default_factory=dict)
    """The other nodes, as the config had them at the start."""
    status: Status | None = None
    """None until the first report. During an outage it is the last one seen."""
    outage: Outage | None = None
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=KEPT_EVENTS))
    """The most recent events, oldest first."""
    connections: int = 0
    """Counts the connections to the daemon. After a new one, event ids may have started again from 1."""
    revisions: int = 0
    """Counts the events that were replaced by a corrected one."""

    @property
    def connected(self) -> bool:
        return self.status is not None and self.outage is None

    @property
    def may_change(self) -> bool:
        """Someone else's server is always read-only."""
        return not self.readonly and self.feed.home is not None

    def apply(self, update: Report | Outage) -> None:
        if isinstance(update, Outage):
            self.outage = update
            return
        self.status, self.outage = update.status, None
        if update.is_first:
            self.events.clear()
            self.connections += 1
        events = self.events
        for event in update.events:
            if not events or (event.id or 0) > (events[-1].id or 0):
                events.append(event)
            elif known := [at for at, each in enumerate(events) if each.id == event.id]:
                events[known[0]] = event
                self.revisions += 1
