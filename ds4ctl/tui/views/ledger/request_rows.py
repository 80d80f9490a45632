"""A request as one row of a table, whether it waits, runs, was refused or has ended."""

import re
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from ds4ctl.api.events import GOOD_OUTCOMES, Event, ProxiedEvent, RequestEvent
from ds4ctl.api.status import RunningRequest, WaitingRequest, product_name
from ds4ctl.api.usage import split_time
from ds4ctl.api.words import conversation_name, source_name
from ds4ctl.ledger.speeds import prefill_speed_of
from ds4ctl.tui.session import Session
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import number, time_cell
from ds4ctl.units import counted, format_duration, format_share

_SLOW_PREFILL_SECONDS = 10
_NOTICED_WAIT_SECONDS = 0.1
ORDINARY_CAUSES = {
    "queued": "Most of the time went on waiting behind other requests.",
    "held": "Most of the time went on waiting for the server to start or to wake.",
    "long-prompt": "The prompt had much new text, which no cache could have held.",
    "long-reply": "Most of the time went on writing the reply.",
    "slow-prefill": "Prefill ran far below its usual speed. Look for other load on the GPU, or for swapping.",
}
_SOURCE_TONES = {"live": "good", "disk": "accent", "cold": "warn"}


class RequestRow(RequestEvent, kw_only=True):
    """Any request, in the shape of the event that the server's log gives for one that has ended."""

    state: Literal["waiting", "running", "ended", "unserved"] = "ended"
    """An unserved request ended before the server began it, so only the proxy knows of it."""
    progress: str = ""
    """Why it waits, or how far it has got."""
    was_resent: bool = False

    @property
    def is_open(self) -> bool:
        return self.state in ("waiting", "running")

    @property
    def has_begun(self) -> bool:
        return self.state in ("running", "ended")

    def describe(self) -> str:
        sender = product_name(self.client or "") + (f" ({name_of(self)})" if self.conversation else "")
        return ", ".join(filter(None, (sender, self.progress))) if self.is_open else super().describe()


def row_of(event: Event) -> RequestRow | None:
    if isinstance(event, RequestEvent):
        # The row stands for all of the request's starts, so its lost time includes the earlier ones.
        row = RequestRow(**asdict(event), was_resent=event.earlier_seconds is not None)
        return replace(row, earlier_seconds=0) if row.was_resent else row
    if isinstance(event, ProxiedEvent) and event.error:
        row = _not_begun(event.request_id, event.client, event.started_at, event.time)
        return replace(row, id=event.id, state="unserved", error=_refusal(event))
    return None


def _not_begun(request_id: str | None, client: str | None, arrived_at: float, until: float) -> RequestRow:
    return RequestRow(
        time=until,
        started_at=arrived_at,
        prompt_tokens=0,
        cached_tokens=0,
        source="",
        request_id=request_id,
        client=client,
        arrived_at=arrived_at,
        wait_seconds=max(until - arrived_at, 0),
        total_seconds=max(until - arrived_at, 0),
    )


def _refusal(event: ProxiedEvent) -> str:
    if event.prompt_tokens and event.context_tokens:
        return f"{event.prompt_tokens:,} tokens do not fit"
    why = "the client left" if event.error == "client-left" else (event.error or "").replace("-", " ")
    return f"{why} (HTTP {event.status})" if event.status and why != "cancelled" else why


def _waiting_row(request: WaitingRequest, now: float) -> RequestRow:
    row = _not_begun(request.request_id, request.client, request.arrived_at, now)
    reason = re.sub(r"/[^,]*", "", request.reason) if request.reason.startswith("queued") else request.reason
    return replace(row, state="waiting", progress=reason)


def eta(request: RunningRequest, now: float, usual_speed: float | None = None) -> str | None:
    """The server reports once a chunk, so the time since its last report is taken off."""
    if not (rate := request.prefill_speed or usual_speed):
        return None
    left = request.prompt_tokens - request.cached_tokens - request.prefilled_tokens
    seconds = left / rate - max(now - request.updated_at, 0)
    if seconds < -max(left / rate, 5):
        return "ETA passed"
    return f"ETA {format_duration(seconds) if seconds >= 10 else f'{max(round(seconds), 1)}s'}"


def _running_row(request: RunningRequest, now: float) -> RequestRow:
    if request.phase == "prefill":
        done = format_share(request.prefilled_tokens, max(request.prompt_tokens - request.cached_tokens, 1))
        progress = ", ".join(filter(None, (f"prefilling {done}", eta(request, now))))
    else:
        progress = (
            f"decoding, {counted(request.output_tokens, 'token')}" if request.output_tokens else "decoding"
        )
    ending = "cancelled" if request.is_cancelled else "its client left"
    seconds, arrived_at = max(now - request.started_at, 0), request.started_at - (request.wait_seconds or 0)
    return msgspec.convert(
        asdict(request)
        | {
            "time": request.started_at,
            "arrived_at": arrived_at,
            "seconds": seconds,
            "total_seconds": max(now - arrived_at, 0),
            "state": "running",
            "progress": f"{ending}; {progress}" if request.client_left else progress,
        },
        RequestRow,
    )


def open_rows(session: Session) -> list[RequestRow]:
    """Those that run, and then those that wait, in the order in which they will run."""
    status, now = session.status, session.clock()
    if not (status and session.connected):
        return []
    running = [_running_row(request, now) for request in status.requests]
    return running + [_waiting_row(request, now) for request in status.waiting]


def row_key(row: RequestRow) -> object:
    """The cursor stays on a request as that starts and ends."""
    return row.request_id or row.id or row.started_at


def one_row_each(rows: Iterable[RequestRow]) -> list[RequestRow]:
    """Keeps each request's first row, which is its latest. The proxy's row counts only if it is alone."""
    kept: dict[object, RequestRow] = {}
    for row in rows:
        later = kept.setdefault(row_key(row), row)
        if later.state == "unserved" and row.has_begun:
            kept[row_key(row)] = row
    return list(kept.values())


def is_slow(row: RequestRow) -> bool:
    return bool(row.cause) or (row.prefill_seconds or 0) >= _SLOW_PREFILL_SECONDS


def has_failed(row: RequestRow) -> bool:
    return not row.is_open and (row.outcome not in GOOD_OUTCOMES or row.client_left)


def failure_of(row: RequestRow) -> str | None:
    return row.error or ("the client left" if row.client_left else row.outcome)


def remark(row: RequestRow) -> tuple[str, str]:
    if row.state == "waiting":
        return f"‖ {row.progress}", "warn"
    if row.state == "running":
        return f"▸ {row.progress}", "warn" if row.client_left else "accent"
    if has_failed(row):
        return f"✖ {', '.join(filter(None, (failure_of(row), row.cause)))}", "bad"
    if row.is_verification:
        return "ds4ctl's verification", "muted"
    if row.was_resent:
        return "▲ sent again after a crash", "warn"
    if row.cause in ORDINARY_CAUSES:
        return f"◆ {row.cause_in_words}", "plain"
    if row.cause:
        return f"▲ {row.cause}" + (
            f" +{format_duration(row.seconds_lost)}" if row.seconds_lost else ""
        ), "warn"
    return "◆ long prefill" if is_slow(row) else "", "plain"


def name_of(row: RequestEvent) -> str:
    return conversation_name(row.conversation) if row.conversation else ""


def _source(row: RequestRow) -> tuple[str, str]:
    return source_name(row.source), _SOURCE_TONES.get(row.source, "plain")


def _cached(row: RequestRow) -> tuple[str, str]:
    share = format_share(row.cached_tokens, row.prompt_tokens) if row.has_begun else ""
    return share, _source(row)[1] if row.cached_tokens else "muted"


def _wait(row: RequestRow) -> tuple[str, str]:
    seconds = split_time(row).waiting or 0
    is_the_cause = row.state == "waiting" or row.cause in ("queued", "held")
    return format_duration(
        seconds
    ) if seconds >= _NOTICED_WAIT_SECONDS else "", "warn" if is_the_cause else "plain"


def _total(row: RequestRow) -> tuple[str, str]:
    return format_duration(whole_seconds(row)), "warn" if is_slow(row) else "plain"


def whole_seconds(row: RequestRow) -> float | None:
    """Without the proxy, only the time in the server is known."""
    return row.seconds if row.total_seconds is None else row.total_seconds


def _detail(
    title: str,
    least_width: int,
    value: Callable[[RequestRow], float | None],
    form: Callable[[float], str] = number,
) -> Column[RequestRow]:
    """A figure for which only a wider table has room."""

    def cell(row: RequestRow) -> tuple[str, str]:
        return form(figure) if row.has_begun and (figure := value(row)) is not None else "", "muted"

    return Column(title, 7, cell, right=True, min_table_width=least_width)


def request_columns(clock: Callable[[], float]) -> list[Column[RequestRow]]:
    return [
        Column("Arrived", 8, lambda row: time_cell(row.arrived_at or row.started_at, clock())),
        Column("Client", 10, lambda row: product_name(row.client or "")),
        Column("Conversation", 12, lambda row: (name_of(row), "muted"), min_table_width=96),
        _detail("Prompt", 105, lambda row: row.prompt_tokens),
        Column("Cached", 6, _cached, right=True),
        Column("Source", 6, _source, min_table_width=122),
        Column("Wait", 7, _wait, right=True),
        _detail("Prefill", 114, lambda row: row.prefill_seconds, format_duration),
        Column("Total", 7, _total, right=True),
        _detail("Output", 135, lambda row: row.output_tokens),
        _detail("In t/s", 155, prefill_speed_of),
        _detail("Out t/s", 155, lambda row: row.decode_speed),
        Column("State or cause", None, remark),
    ]
