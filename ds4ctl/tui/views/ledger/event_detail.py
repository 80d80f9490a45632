"""Everything that is known of one event, in words."""

import time
from collections.abc import Callable
from typing import Any

from textual.content import Content

from ds4ctl.api.events import Event, RequestEvent
from ds4ctl.api.findings import Finding
from ds4ctl.api.usage import split_time
from ds4ctl.ledger.speeds import prefill_speed_of
from ds4ctl.tui.terms import FINDINGS
from ds4ctl.tui.time_bar import time_bar, time_legend
from ds4ctl.tui.views.ledger.request_rows import (
    ORDINARY_CAUSES,
    RequestRow,
    failure_of,
    has_failed,
    is_slow,
    name_of,
    remark,
    row_of,
    whole_seconds,
)
from ds4ctl.tui.wording import (
    ACCENT,
    BAD,
    MUTED,
    WARN,
    brief_time,
    fields,
    lines,
    number,
    remedy_on_screen,
    words,
)
from ds4ctl.units import counted, format_duration, format_share, format_size

_OUTCOMES = {
    "stop": "finished its reply",
    "length": "reached the token limit",
    "tool_calls": "called a tool",
    "unfinished": "the log shows no end",
}
_GAP = words("")
_BAR_WIDTH = 58


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


# A field that is not listed here is shown as it is, so a new kind of event needs no entry.
_FORMS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("time", "start", "end"), _moment),
    **dict.fromkeys(("size", "peak_bytes", "budget_bytes"), format_size),
    **dict.fromkeys(("tokens", "live_tokens", "prompt_tokens", "common_tokens"), number),
    "seconds": brief_time,
}


def _formatted(field: str, value: object) -> str:
    """A field of a damaged event can hold anything."""
    return _FORMS.get(field, str)(value) if isinstance(value, int | float) else str(value)


def _label(field: str) -> str:
    return "Took" if field == "seconds" else field.removesuffix("_bytes").replace("_", " ").capitalize()


def explain(event: Event, findings: list[Finding]) -> Content:
    if isinstance(event, RequestEvent) and (row := event if isinstance(event, RequestRow) else row_of(event)):
        sections = (
            _time_lines(row),
            _cause_lines(row, findings),
            token_summary(row) if row.has_begun else [],
        )
        return lines(
            *(line for each in sections if each for line in (*each, _GAP)), fields(_request_facts(row))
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


def _time_lines(row: RequestRow) -> list[Content]:
    split = split_time(row)
    if not (parts := time_legend(split)):
        return []
    whole = format_duration(whole_seconds(row) or split.whole)
    head = words(f"{whole} {'so far' if row.is_open else 'in all'}", "bold")
    if row.wait_seconds is None:
        head += words(", without any wait, which only the proxy sees", MUTED)
    legend = [
        Content().join(part.truncate(24, pad=True) for part in parts[at : at + 2])
        for at in range(0, len(parts), 2)
    ]
    return [head, time_bar(split, _BAR_WIDTH), _GAP, *legend]


def _cause_lines(row: RequestRow, findings: list[Finding]) -> list[Content]:
    if row.is_open:
        return [words(remark(row)[0], f"bold {ACCENT}")]
    shown, cause = [], row.cause
    if has_failed(row):
        shown.append(words(f"✖ {failure_of(row)}", f"bold {BAD}"))
    if row.state == "unserved":
        shown.append(words("The server's log shows no start, so only the proxy knows of it."))
    if row.was_resent:
        shown.append(
            words("▲ The server died, so it was sent again. The wait includes its earlier start.", WARN)
        )
    if cause and cause in ORDINARY_CAUSES:
        shown += [words(f"◆ {row.cause_in_words}", "bold"), words(ORDINARY_CAUSES[cause])]
    elif cause:
        cost = f": about {format_duration(row.seconds_lost)} lost" if row.seconds_lost else ""
        shown.append(words(f"▲ {cause}{cost}", f"bold {WARN}"))
        if finding := next((finding for finding in findings if finding.id == cause), None):
            shown += [words(finding.summary), words("→ ", ACCENT) + words(remedy_on_screen(finding))]
        elif cause in FINDINGS:
            shown.append(words(FINDINGS[cause]))
    elif is_slow(row):
        shown.append(words("◆ A long prefill, with no cause on record."))
    return shown


def _request_facts(row: RequestRow) -> list[tuple[str, str]]:
    def at_speed(tokens: int | None, speed: float | None) -> str | None:
        return counted(tokens, "token") + (f" at {speed:,.1f} t/s" if speed else "") if tokens else None

    facts = {
        "Client": row.client,
        "Conversation": row.conversation and f"{name_of(row)} ({row.conversation})",
        "Arrived": _moment(row.arrived_at or row.started_at),
        "Behind": ", ".join(row.behind),
        "Prefill": at_speed(row.uncached_tokens, prefill_speed_of(row)),
        "Output": at_speed(row.output_tokens, row.decode_speed),
        "Outcome": _OUTCOMES.get(row.outcome or "", row.outcome),
        "Request": row.request_id,
        "Checkpoint": row.file,
        "Build": row.build,
    }
    return [(label, value) for label, value in facts.items() if value]
