"""Each request: where its tokens came from, how long it took, and why."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual import on
from textual.binding import Binding, BindingType
from textual.content import Content

from ds4ctl.api.status import product_name
from ds4ctl.api.words import source_name
from ds4ctl.queries.recent_misses import events_around, explain_miss
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import SecondPassed, View
from ds4ctl.tui.views.cache.texts import describe_diff
from ds4ctl.tui.views.ledger.event_detail import token_summary
from ds4ctl.tui.views.ledger.request_rows import (
    RequestRow,
    has_failed,
    is_slow,
    name_of,
    one_row_each,
    open_rows,
    remark,
    request_columns,
    row_key,
    row_of,
)
from ds4ctl.tui.views.ledger.view import LedgerView
from ds4ctl.tui.views.ledger.window import NamedList
from ds4ctl.tui.wording import MUTED, lines, words
from ds4ctl.units import format_duration

_KINDS = ("request", "proxied")
_LISTS = (
    NamedList("All requests", row_of, _KINDS),
    NamedList("Slow", row_of, _KINDS, is_slow),
    NamedList("Failed", row_of, _KINDS, has_failed),
)


CANCEL = Binding("x", "cancel", "Cancel", tooltip="The selected request; ds4ctl cancel")


def cancel(view: View, row: RequestRow | None) -> None:
    if not (row and row.is_open):
        view.warn("Select a request that waits or runs first.")
    elif not row.request_id:
        view.warn("This request did not come through the proxy, so only a restart can end it.")
    else:
        question = (
            f"Cancel the request from {product_name(row.client or 'an unknown client')}? It is {row.state}, "
            f"and arrived {format_duration(row.total_seconds)} ago. Its client gets an error."
        )
        view.dashboard.run_cli(["cancel", row.request_id], question)


class RequestsView(LedgerView[RequestRow]):
    NAME = "Requests"
    FILTER_HINT = "client, conversation, source, cause, tokens, outcome, checkpoint or build"
    BINDINGS: ClassVar[list[BindingType]] = [
        CANCEL,
        Binding("d", "diff", "Where it parted", tooltip="This shows prompt text"),
    ]
    CHANGING_ACTIONS = frozenset({"cancel"})

    def __init__(self, session: Session) -> None:
        super().__init__(session, request_columns(session.clock), _LISTS, _searched_text, row_key)

    def in_flight(self) -> list[RequestRow]:
        return open_rows(self.session)

    def folded(self, rows: list[RequestRow]) -> list[RequestRow]:
        return one_row_each(rows)

    @on(SecondPassed)
    def _count_on(self) -> None:
        if self.in_flight():
            self.show_and_read_more()

    def action_cancel(self) -> None:
        cancel(self, self.table.current)

    def diff_of(self, row: RequestRow) -> Callable[[], None] | None:
        # The list goes on moving under the details, so the key keeps to the row that they show.
        return (
            partial(self._show_diff, row)
            if row.live_tokens or (row.follows and row.source != "live")
            else None
        )

    def action_diff(self) -> None:
        if request := self.table.current:
            self._show_diff(request)

    def _show_diff(self, request: RequestRow) -> None:
        if request.state != "ended":
            self.warn("Only a request that the server has finished can be compared.")
        else:
            self.show_text("Where the prompt parted", partial(self._read_diff, request))

    async def _read_diff(self, request: RequestRow) -> Content:
        feed = self.session.feed
        events = await feed.read(partial(events_around, request=request))
        diff = await asyncio.to_thread(explain_miss, request, events, await feed.cache())
        if isinstance(diff, str):
            return lines(*token_summary(request), words(""), words(diff))
        sides = words("A is the conversation as it was before, and B is this prompt.", MUTED)
        return lines(*token_summary(request), words(""), sides, describe_diff(diff))


def _searched_text(request: RequestRow) -> str:
    facts = (
        request.client,
        request.request_id,
        request.conversation,
        name_of(request),
        request.prompt_tokens,
        request.outcome,
        request.file,
        request.build,
    )
    return " ".join((source_name(request.source), remark(request)[0], *(str(fact) for fact in facts if fact)))
