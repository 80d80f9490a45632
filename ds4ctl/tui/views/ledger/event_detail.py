"""Everything that is known of one event, in words."""

import time
from collections.abc import Callable
from typing import Any

from textual.content import Content

from ds4ctl.cache.ledger.describe import describe_event
from ds4ctl.tui.feeds.feed import Json
from ds4ctl.tui.views.ledger.request_rows import GOOD_ENDS, ORDINARY_CAUSES, is_slow, remark
from ds4ctl.tui.wording import ACCENT, BAD, MUTED, WARN, fields, lines, number, words
from ds4ctl.units import counted, format_duration, format_share, format_size

_MEANINGS = {
    "miss": "The conversation in memory did not fit the prompt, so the server turned to the disk.",
    "hit": "A checkpoint was loaded from disk, which spared prefilling its tokens.",
    "store": "The server wrote a checkpoint.",
    "store-skipped": "The server chose not to write a checkpoint.",
    "store-failed": "The server could not write a checkpoint. `ds4ctl doctor` says what to change.",
    "load-failed": "A checkpoint would not load. `ds4ctl cache verify` checks the files.",
    "eviction": "The server deleted a checkpoint to keep to its budget.",
    "consumed": "The server deleted a long checkpoint on loading it, as older servers do.",
    "discarded": "The server deleted a checkpoint that it could not use.",
    "replaced": "The server deleted a checkpoint to write another in its place.",
    "deletion": "ds4ctl deleted a file from the cache.",
    "restored": "A kept checkpoint was taken, and ds4ctl put it back.",
    "released": "ds4ctl stopped keeping a checkpoint.",
    "excursion-start": "The cache went over its budget, and stayed there.",
    "excursion": "The cache was over its budget, and is within it again.",
    "engine-error": "The engine reported a failure. The Log view has the lines around it.",
    "listening": "The server opened its port.",
    "server": "The server's state changed.",
}
_ENDS = {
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


_FORMS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("time", "start", "end"), _moment),
    **dict.fromkeys(("size", "peak_bytes", "budget_bytes"), format_size),
    **dict.fromkeys(("tokens", "live_tokens", "prompt_tokens", "common_tokens"), number),
    "seconds": _brief_time,
}


def _label(field: str) -> str:
    return "Took" if field == "seconds" else field.removesuffix("_bytes").replace("_", " ").capitalize()


def explain(event: Json, findings: list[Json]) -> Content:
    if event["kind"] == "request":
        return lines(*_story(event), *_verdict(event, findings), _GAP, fields(_request_facts(event)))
    facts = [
        (_label(name), _FORMS.get(name, str)(value))
        for name, value in event.items()
        if value is not None and name not in ("id", "message")
    ]
    meaning = [words(_MEANINGS[event["kind"]]), _GAP] if event["kind"] in _MEANINGS else []
    return lines(*meaning, words(describe_event(event), "bold"), _GAP, fields(facts))


def _story(request: Json) -> list[Content]:
    prompt, cached = request["prompt_tokens"], request["cached_tokens"]
    if cached:
        where = "were still in memory" if request["source"] == "live" else "came from a checkpoint on disk"
        story = (
            f"Of {prompt:,} prompt tokens, {cached:,} ({format_share(cached, prompt)}) {where}, "
            f"which left {prompt - cached:,} to prefill."
        )
    else:
        story = f"Nothing cached fitted, which left all {prompt:,} prompt tokens to prefill."
    live, common = request.get("live_tokens"), request.get("common_tokens")
    if live and common is not None:
        story += f" Memory held {live:,} tokens, of which this prompt shares the first {common:,}."
    return [words(story)]


def _verdict(request: Json, findings: list[Json]) -> list[Content]:
    if "phase" in request:
        return [_GAP, words(remark(request)[0], f"bold {ACCENT}")]
    said = []
    if request["outcome"] not in GOOD_ENDS:
        said += [_GAP, words(f"✖ {request['error'] or request['outcome']}", f"bold {BAD}")]
    if (cause := request.get("cause")) in ORDINARY_CAUSES:
        said += [_GAP, words(f"◆ {cause}", "bold"), words(ORDINARY_CAUSES[cause])]
    elif cause:
        lost = request.get("seconds_lost")
        cost = f": about {format_duration(lost)} lost" if lost else ""
        said += [_GAP, words(f"▲ {cause}{cost}", f"bold {WARN}")]
        if finding := next((finding for finding in findings if finding["id"] == cause), None):
            said += [words(finding["summary"]), _GAP, words("→ ", ACCENT) + words(finding["remedy"])]
        else:
            said.append(words("No finding is open for this. Try `ds4ctl doctor`.", MUTED))
    elif is_slow(request):
        said += [_GAP, words("◆ A long prefill, with no cause on record.")]
    return said


def _request_facts(request: Json) -> list[tuple[str, str]]:
    def timed(field: str, form: Callable[[Any], str]) -> str | None:
        return None if request.get(field) is None else form(request[field])

    def at_speed(amount: str | None, field: str) -> str | None:
        return f"{amount} at {request[field]:,.1f} t/s" if amount and request.get(field) else amount

    facts = {
        "Started": timed("started_at", _moment),
        "Load": timed("load_seconds", _brief_time),
        "Prefill": at_speed(timed("prefill_seconds", _brief_time), "prefill_speed"),
        "Output": at_speed(timed("output_tokens", lambda tokens: counted(tokens, "token")), "decode_speed"),
        "Total": timed("seconds", _brief_time),
        "Outcome": _ENDS.get(request.get("outcome") or "", request.get("outcome")),
        "Checkpoint": request.get("file"),
        "Build": request.get("build"),
    }
    return [(label, value) for label, value in facts.items() if value]
