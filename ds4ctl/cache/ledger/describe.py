"""A ledger event as one line of words."""

from typing import Any

from ds4ctl.units import format_duration, format_share, format_size

_STORE_REASONS = {
    "cold": "start of a new prompt",
    "continued": "along the way",
    "evict": "leaving memory",
    "shutdown": "at shutdown",
}
_EXCURSION_CAUSES = {
    "overshoot": "stored before evicting",
    "guard": "only fresh files were left",
    "not-evicted": "the server did not evict",
    "budget-lowered": "the budget was lowered",
    "files-added": "files came from outside",
}
_DELETION_REASONS = {
    "dead-branch": "its conversation went another way",
    "superseded": "a longer one does its job",
    "idle": "the least likely to be needed",
    "no-room": "no room for the next store",
    "guard-yielded": "fresh, but the server would have evicted",
    "unusable": "this server cannot load it",
}
_SOURCES = {"live": "from memory", "disk": "from disk"}


def describe_event(event: dict[str, Any]) -> str:
    """Takes the event's JSON form. The result is plain text, not markup."""
    match event["kind"]:
        case "request":
            return _request(event)
        case "miss":
            live, common = _count(event["live_tokens"]), _count(event["common_tokens"])
            return f"memory held {live} tokens, and the prompt shares {common}"
        case "store":
            return _checkpoint(event, _STORE_REASONS.get(event["reason"], event["reason"]))
        case "hit":
            return _checkpoint(event, event["seconds"] is not None and f"loaded in {event['seconds']:.2f}s")
        case "eviction":
            hits = event["hits"]
            return _checkpoint(event, "never hit" if hits == 0 else hits and f"hit {hits}x")
        case "deletion":
            return _checkpoint(
                event, f"by the {event['by']}: {_DELETION_REASONS.get(event['reason'], event['reason'])}"
            )
        case "policy":
            return (
                f"the {'governor' if event['policy'] == 'lineage' else 'server'} now chooses what to delete"
            )
        case "restored":
            return _checkpoint(event, "kept, so it is back")
        case "released":
            return _checkpoint(event, f"no longer kept: {event['reason']}")
        case "excursion" | "excursion-start":
            return _excursion(event)
        case "listening":
            budget = event["budget_bytes"]
            return f"{event['url']}, " + (
                f"cache budget {format_size(budget)}" if budget else "no disk cache"
            )
        case "server":
            return f"{event['state']}: {event['reason']}"
    return _checkpoint(event, event.get("message") or event.get("reason"))


def _count(number: int | None) -> str:
    return "n/a" if number is None else f"{number:,}"


def _checkpoint(event: dict[str, Any], remark: object) -> str:
    tokens, size, file = event["tokens"], event["size"], event["file"]
    parts = (tokens and f"{tokens:,} tokens", size and format_size(size), remark)
    words = ", ".join(str(part) for part in parts if part)
    return f"{file[:8]} {words}".strip() if file else words


def _request(event: dict[str, Any]) -> str:
    prompt, cached = event["prompt_tokens"], event["cached_tokens"]
    parts = [
        f"{prompt:,} tokens",
        f"{format_share(cached, prompt)} {_SOURCES[event['source']]}" if cached else "cold",
    ]
    if event["prefill_seconds"] is not None:
        parts.append(f"prefill {format_duration(event['prefill_seconds'])}")
    if event["outcome"] not in ("stop", "length", "tool_calls"):
        parts.append(event["error"] or event["outcome"])
    if cause := event.get("cause"):
        lost = event.get("seconds_lost")
        parts.append(f"{format_duration(lost)} lost to {cause}" if lost else cause)
    return ", ".join(parts)


def _excursion(event: dict[str, Any]) -> str:
    over = f"{format_size(event['peak_bytes'] - event['budget_bytes'])} over budget"
    if event["end"] is not None:
        over += f" for {format_duration(event['end'] - event['start'])}"
    return f"{over}: {_EXCURSION_CAUSES.get(event['cause'], event['cause'])}"
