"""Each request: where its tokens came from, how long it took, and why."""

from ds4ctl.api.events import RequestEvent
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.ledger.request_rows import (
    OpenRequest,
    has_failed,
    is_slow,
    remark,
    request_columns,
    source,
)
from ds4ctl.tui.views.ledger.view import LedgerView
from ds4ctl.tui.views.ledger.window import Preset

_KINDS = ("request",)
_PRESETS = (
    Preset("All requests", RequestEvent, _KINDS),
    Preset("Slow", RequestEvent, _KINDS, is_slow),
    Preset("Failed", RequestEvent, _KINDS, has_failed),
)


class RequestsView(LedgerView[RequestEvent]):
    NAME = "Requests"
    FILTER_HINT = "source, cause, tokens, outcome, checkpoint or build"

    def __init__(self, session: Session) -> None:
        super().__init__(session, request_columns(session.clock), _PRESETS, _searched_text)

    def in_flight(self) -> list[RequestEvent]:
        requests = self.session.status.requests if self.session.status and self.session.connected else []
        rows: list[RequestEvent] = [OpenRequest.of(request, n) for n, request in enumerate(requests, 1)]
        return rows[::-1]


def _searched_text(request: RequestEvent) -> str:
    facts = (request.prompt_tokens, request.outcome, request.file, request.build)
    return " ".join((source(request)[0], remark(request)[0], *(str(fact) for fact in facts if fact)))
