"""Everything that is known of one event, in words."""

import time
from collections.abc import Callable
from typing import Any

from textual.content import Content

from ds4ctl.api.events import Event, RequestEvent
from ds4ctl.api.findings import Finding
from ds4ctl.ledger.speeds import prefill_speed_of
from ds4ctl.tui.terms import FINDINGS
from ds4ctl.tui.views.ledger.request_rows import (
    ORDINARY_CAUSES,
    OpenRequest,
    failure_of,
    has_failed,
    is_slow,
    remark,
)
from ds4ctl.tui.wording import ACCENT, BAD, WARN, fields, lines, number, remedy_on_screen, words
from ds4ctl.units import counted, format_duration, format_share, format_size

_OUTCOMES = {
    "stop": "finished its reply",
    "length": "reached the token limit",
    "tool_calls": "called a tool",
    "unfinished": "the log shows no end",
}
_GAP = words("")


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _brief_time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else format_duration(seconds)


# A field that is not listed here is shown as it is, so a new kind of event needs no entry.
_FORMS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("time", "start", "end"), _moment),
    **dict.fromkeys(("size", "peak_bytes", "budget_bytes"), format_size),
    **dict.fromkeys(("tokens", "live_tokens", "prompt_tokens", "common_tokens"), number),
    "seconds": _brief_time,
}


def _formatted(field: str, value: object) -> str:
    """A field of a damaged event can hold anything."""
    return _FORMS.get(field, str)(value) if isinstance(value, int | float) else str(value)


def _label(field: str) -> str:
    return "Took" if field == "seconds" else field.removesuffix("_bytes").replace("_", " ").capitalize()


def explain(event: Event, findings: list[Finding]) -> Content:
    if isinstance(event, RequestEvent):
        return lines(
            *token_summary(event), *_cause_lines(event, findings), _GAP, fields(_request_facts(event))
        )
    facts = [
        (_label(name), _formatted(name, value))
        for name, value in event.to_json().items()
        if value is not None and name not in ("id", "message")
    ]
    meaning = [words(event.meaning), _GAP] if event.meaning else []
    return lines(*meaning, words(event.describe(), "bold"), _GAP, fields(facts))


def token_summary(request: RequestEvent) -> list[Content]:
    prompt, cached = request.prompt_tokens, request.cached_tokens
    if cached:
        where = "were still in memory" if request.source == "live" else "came from a checkpoint on disk"
        summary = (
            f"Of {prompt:,} prompt tokens, {cached:,} ({format_share(cached, prompt)}) {where}, "
            f"which left {prompt - cached:,} to prefill."
        )
    else:
        summary = f"Nothing cached fitted, which left all {prompt:,} prompt tokens to prefill."
    live, common = request.live_tokens, request.common_tokens
    if live and common is not None:
        summary += f" Memory held {live:,} tokens, of which this prompt shares the first {common:,}."
    return [words(summary)]


def _cause_lines(request: RequestEvent, findings: list[Finding]) -> list[Content]:
    if isinstance(request, OpenRequest):
        return [_GAP, words(remark(request)[0], f"bold {ACCENT}")]
    shown = []
    if has_failed(request):
        shown += [_GAP, words(f"✖ {failure_of(request)}", f"bold {BAD}")]
    cause = request.cause
    if cause and cause in ORDINARY_CAUSES:
        shown += [_GAP, words(f"◆ {request.cause_in_words}", "bold"), words(ORDINARY_CAUSES[cause])]
    elif cause:
        lost = request.seconds_lost
        cost = f": about {format_duration(lost)} lost" if lost else ""
        shown += [_GAP, words(f"▲ {cause}{cost}", f"bold {WARN}")]
        if finding := next((finding for finding in findings if finding.id == cause), None):
            shown += [words(finding.summary), _GAP, words("→ ", ACCENT) + words(remedy_on_screen(finding))]
        else:
            shown.append(words(f"{FINDINGS.get(cause, '')} No finding is open for this now.".strip()))
    elif is_slow(request):
        shown += [_GAP, words("◆ A long prefill, with no cause on record.")]
    return shown


def _request_facts(request: RequestEvent) -> list[tuple[str, str]]:
    def duration(seconds: float | None) -> str | None:
        return None if seconds is None else _brief_time(seconds)

    def at_speed(amount: str | None, speed: float | None) -> str | None:
        return f"{amount} at {speed:,.1f} t/s" if amount and speed else amount

    output = None if request.output_tokens is None else counted(request.output_tokens, "token")
    facts = {
        "Client": request.client,
        "Started": _moment(request.started_at),
        "Wait": duration(request.wait_seconds),
        "Load": duration(request.load_seconds),
        "Prefill": at_speed(duration(request.prefill_seconds), prefill_speed_of(request)),
        "Output": at_speed(output, request.decode_speed),
        "Total": duration(request.total_seconds or request.seconds),
        "Outcome": _OUTCOMES.get(request.outcome or "", request.outcome),
        "Request": request.request_id,
        "Conversation": request.conversation,
        "Checkpoint": request.file,
        "Build": request.build,
    }
    return [(label, value) for label, value in facts.items() if value]
