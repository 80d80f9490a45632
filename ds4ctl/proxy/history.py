"""What was learnt from the messages of recent requests. A turn repeats them, so only its end has to be read.

Nothing here is text, and forgetting it costs only time.
"""

from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hashlib import _Hash

    from ds4ctl.proxy.digests import RequestDigest
    from ds4ctl.proxy.reading import Message

MOST_HISTORIES = 64
MOST_REMEMBERED_MESSAGES = 3000
# Clients move their cache markers among the last messages, so the next turn may spell those differently.
_UNSETTLED_MESSAGES = 4
_SPARE_STEPS = 100


@dataclass(eq=False)
class History:
    messages: list["Message"] = field(default_factory=list)
    fingerprint: "_Hash" = field(default_factory=sha256)
    """It covers the list's bytes up to `stop`."""
    digest: "RequestDigest | None" = None
    """That of the whole request."""

    @property
    def stop(self) -> int:
        return self.messages[-1].stop if self.messages else 0


# The newest is first. Threads replace the list whole, and an update that one of them loses does no harm.
_recent: list[History] = []


def recall(listed: memoryview) -> History:
    """The longest history that a list of messages starts with, which may be an empty one."""
    found, fingerprint, at = History(), sha256(), 0
    for history in sorted(_recent, key=lambda history: history.stop):
        fingerprint.update(listed[at : history.stop])
        at = history.stop
        if fingerprint.digest() == history.fingerprint.digest():
            found = history
    return found


def remember(
    listed: memoryview, messages: list["Message"], digest: "RequestDigest", earlier: History
) -> None:
    """The new history takes the place of the one that it continues."""
    settled = max(len(messages) - _UNSETTLED_MESSAGES, len(earlier.messages))
    # One message may have any number of blocks, and each is a step.
    if 0 < settled <= MOST_REMEMBERED_MESSAGES and len(digest.steps) <= 2 * len(messages) + _SPARE_STEPS:
        history = History(messages[:settled], earlier.fingerprint.copy(), digest)
        history.fingerprint.update(listed[earlier.stop : history.stop])
        kept = [history, *(other for other in _recent if other is not earlier)][:MOST_HISTORIES]
        totals = accumulate(len(each.messages) for each in kept)
        _recent[:] = kept[: sum(total <= MOST_REMEMBERED_MESSAGES for total in totals)]
