"""Each request: where its tokens came from, how long it took, and why."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from ds4ctl.api.events import RequestEvent
from ds4ctl.queries.recent_misses import events_around, explain_miss
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.cache.texts import describe_diff
from ds4ctl.tui.views.ledger.event_detail import token_summary
from ds4ctl.tui.views.ledger.request_rows import (
    OpenRequest,
    has_failed,
    is_slow,
    remark,
    request_columns,
    source,
)
from ds4ctl.tui.views.ledger.view import LedgerView
from ds4ctl.tui.views.ledger.window import NamedList
from ds4ctl.tui.wording import MUTED, lines, words

_KINDS = ("request",)
_LISTS = (
    NamedList("All requests", RequestEvent, _KINDS),
    NamedList("Slow", RequestEvent, _KINDS, is_slow),
    NamedList("Failed", RequestEvent, _KINDS, has_failed),
)


class RequestsView(LedgerView[RequestEvent]):
    NAME = "Requests"
    FILTER_HINT = "client, source, cause, tokens, outcome, checkpoint or build"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("d", "diff", "Where it parted", tooltip="This shows prompt text", id="requests.diff")
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session, request_columns(session.clock), _LISTS, _searched_text)

    def in_flight(self) -> list[RequestEvent]:
        requests = self.session.status.requests if self.session.status and self.session.connected else []
        rows: list[RequestEvent] = [OpenRequest.of(request, n) for n, request in enumerate(requests, 1)]
        return rows[::-1]

    def diff_of(self, row: RequestEvent) -> Callable[[], None] | None:
        # The list goes on moving under the details, so the key keeps to the row that they show.
        return (
            partial(self._show_diff, row)
            if row.live_tokens or (row.follows and row.source != "live")
            else None
        )

    def action_diff(self) -> None:
        if request := self.table.current:
            self._show_diff(request)

    def _show_diff(self, request: RequestEvent) -> None:
        if isinstance(request, OpenRequest):
            self.warn("This request has not ended yet.")
        else:
            self.show_text("Where the prompt parted", partial(self._read_diff, request))

    async def _read_diff(self, request: RequestEvent) -> Content:
        feed = self.session.feed
        events = await feed.read(partial(events_around, request=request))
        diff = await asyncio.to_thread(explain_miss, request, events, await feed.cache())
        if isinstance(diff, str):
            return lines(*token_summary(request), words(""), words(diff))
        sides = words("A is the conversation as it was before, and B is this prompt.", MUTED)
        return lines(*token_summary(request), words(""), sides, describe_diff(diff))


def _searched_text(request: RequestEvent) -> str:
    facts = (
        request.client,
        request.request_id,
        request.conversation,
        request.prompt_tokens,
        request.outcome,
        request.file,
        request.build,
    )
    return " ".join((source(request)[0], remark(request)[0], *(str(fact) for fact in facts if fact)))
