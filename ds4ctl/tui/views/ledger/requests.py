"""Each request: where its tokens came from, how long it took, and why."""

from ds4ctl.tui.feeds.feed import Json
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.ledger.request_rows import GOOD_ENDS, is_slow, remark, request_columns, source
from ds4ctl.tui.views.ledger.view import LedgerView
from ds4ctl.tui.views.ledger.window import Preset

_KINDS = ("request",)


class RequestsView(LedgerView):
    NAME = "Requests"
    FILTER_HINT = "source, cause, tokens, outcome, checkpoint or build"
    NOUN = "requests"
    PRESETS = (
        Preset("All requests", _KINDS),
        Preset("Slow", _KINDS, is_slow),
        Preset("Failed", _KINDS, lambda request: request.get("outcome") not in (None, *GOOD_ENDS)),
    )

    def __init__(self, session: Session) -> None:
        super().__init__(session, request_columns(session.clock), _searched_text)

    def in_flight(self) -> list[Json]:
        requests = self.session.status["requests"] if self.session.status and self.session.connected else []
        return [
            request | {"id": -number, "kind": "request", "time": request["started_at"]}
            for number, request in enumerate(requests, 1)
        ][::-1]


def _searched_text(request: Json) -> str:
    facts = (request.get(name) or "" for name in ("prompt_tokens", "outcome", "file", "build"))
    return " ".join((source(request)[0], remark(request)[0], *map(str, facts)))
