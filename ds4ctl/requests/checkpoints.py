"""Which request's text each checkpoint holds."""

from collections import defaultdict
from collections.abc import Sequence

from ds4ctl.api.events import Event, RequestEvent, StoreEvent

KINDS = ("request", "store")
_NEIGHBOURS = 16


def stores_by_request(events: Sequence[Event]) -> dict[int | None, list[StoreEvent]]:
    """The named stores among these events, oldest first, by the id of their request's event."""
    requests = [event for event in events if isinstance(event, RequestEvent)]
    stores, ended = defaultdict(list), 0
    for event in events:
        ended += isinstance(event, RequestEvent)
        if not (isinstance(event, StoreEvent) and event.file and (tokens := event.tokens)):
            continue
        # A request's event comes at its end, or later if the log shows no end.
        later = [each for each in requests[ended : ended + _NEIGHBOURS] if each.started_at <= event.time]
        if event.reason in ("evict", "shutdown"):
            earlier = requests[max(ended - _NEIGHBOURS, 0) : ended][::-1]
            owner = min([*earlier, *later], key=lambda each: abs(each.reached_tokens - tokens), default=None)
        else:
            owner = next((each for each in later if each.cached_tokens < tokens <= each.reached_tokens), None)
        if owner:
            stores[owner.id].append(event)
    return stores
