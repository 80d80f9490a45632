"""A status as the words on screen. Text enters only through `words`, which never reads it as markup."""

from dataclasses import dataclass

from textual.content import Content

from ds4ctl.text import one_line
from ds4ctl.tui.feed import Json, Outage
from ds4ctl.units import format_duration, format_share, format_size

GOOD, WARN, BAD, ACCENT, MUTED = "$success", "$warning", "$error", "$primary", "$muted"
_STATES = {
    "serving": ("●", GOOD),
    "starting": ("◐", WARN),
    "stopping": ("◑", WARN),
    "backoff": ("▲", WARN),
    "failed": ("✖", BAD),
    "disconnected": ("✖", BAD),
}
_SOURCES = {"live": "from memory", "disk": "from disk"}
_SHORT_COMMIT = 10


@dataclass(frozen=True)
class Figure:
    value: str
    remark: str


def words(text: str, style: str = "") -> Content:
    return Content.styled(one_line(text), style) if style else Content(one_line(text))


def lines(*parts: Content) -> Content:
    return Content("\n").join(parts)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _age(seconds: float) -> str:
    """Past the first minute it changes once a minute, so that an idle screen is rarely drawn."""
    if seconds < 60:
        return f"{max(int(seconds), 0)}s"
    return f"{int(seconds // 60)}m" if seconds < 3600 else format_duration(seconds)


def _facts(*facts: object) -> str:
    return " · ".join(str(fact) for fact in facts if fact)


def state_word(state: str) -> Content:
    glyph, colour = _STATES.get(state, ("○", MUTED))
    return words(f"{glyph} {state}", f"bold {colour}")


def server_lines(status: Json, now: float) -> Content:
    server = status["server"]
    head = state_word(server["state"])
    if server["since"] is not None:
        head += words(f" for {_age(now - server['since'])}")
    head += words(f"  {server['reason']}", MUTED)
    restarts = server["restarts"] and count(server["restarts"], "restart")
    facts = _facts(server["url"], server["pid"] and f"pid {server['pid']}", restarts)
    return lines(head, words(facts), _doing(status))


def _doing(status: Json) -> Content:
    requests = status["requests"]
    if activity := status["daemon"] and status["daemon"]["activity"]:
        return words(f"▸ {activity}", ACCENT)
    if not requests:
        return words("no request in flight" if status["totals"] else "", MUTED)
    request = requests[0]
    if request["phase"] == "prefill":
        new = request["prompt_tokens"] - request["cached_tokens"]
        doing, speed = f"prefill {request['prefilled_tokens']:,} of {new:,}", request["prefill_speed"]
    else:
        doing, speed = "generating", request["decode_speed"]
    others = len(requests) > 1 and f"{len(requests) - 1} more"
    details = _facts(others, _SOURCES.get(request["source"], "cold"), speed and f"{speed:,.0f} t/s")
    return words(f"▸ {doing}", ACCENT) + words(f" · {details}", MUTED)


def disconnected_lines(last: Json | None) -> Content:
    seen = f"the server was last seen {last['server']['state']}" if last else "no daemon has answered yet"
    return lines(state_word("disconnected"), words(seen), words("figures below are old" * bool(last), MUTED))


def pin_lines(status: Json) -> Content:
    pin, server = status["pin"], status["server"]
    if pin is None:
        return lines(words("n/a", "bold"), words("not run by ds4ctl", MUTED))
    commit = words((pin["commit"] or "none yet")[:_SHORT_COMMIT], "bold")
    differs = server["commit"] not in (None, pin["commit"])
    return lines(
        commit,
        words(_facts(pin["mode"], server["backend"]), MUTED),
        words(f"▲ build {server['commit'][:_SHORT_COMMIT]}" if differs else "", WARN),
    )


def gauge(cache: Json, width: int) -> Content:
    """Use against the budget. What is over the budget is drawn past a mark, in a pattern of its own."""
    used, budget = cache["bytes"], cache["budget_bytes"]
    if used is None:
        advice = "" if cache["dir"] else "; add --dir DIR to see it"
        return words(f"n/a of {format_size(budget)}", "bold") + words(advice, MUTED)
    if not budget:
        return words(format_size(used), "bold") + words("  the budget is not known", MUTED)
    over = used > budget
    label = words(f" {format_size(used)} of {format_size(budget)} ") + words(
        f"{format_share(used, budget):>4}" + " OVER BUDGET" * over, f"bold {BAD}" if over else "bold"
    )
    room = max(width - label.cell_length, 4)
    if over:
        within = min(round((room - 1) * budget / used), room - 2)
        return words("█" * within, WARN) + words("┃") + words("▒" * (room - 1 - within), BAD) + label
    filled = max(round(room * used / budget), used > 0)
    return words("█" * filled, ACCENT) + words("─" * (room - filled), MUTED) + label


def cache_contents(cache: Json) -> Content:
    if cache["entries"] is None:
        return words("")
    ignored = cache["ignored_files"] and (
        f"{format_size(cache['ignored_bytes'])} in {count(cache['ignored_files'], 'ignored file')}"
    )
    return words(_facts(count(cache["entries"], "checkpoint"), ignored))


def figures(status: Json) -> dict[str, Figure]:
    totals, cache = status["totals"], status["cache"]
    if totals is None:
        return dict.fromkeys(("hit-rate", "hits", "evictions", "excursions"), Figure("n/a", "needs --log"))
    live, disk = totals["live_hits"], totals["disk_hits"]
    return {
        "hit-rate": Figure(
            format_share(totals["cached_tokens"], totals["prompt_tokens"]),
            f"of {_brief(totals['prompt_tokens'])} tokens",
        ),
        "hits": Figure(f"{live + disk:,}", f"{_brief(live)} memory, {_brief(disk)} disk"),
        "evictions": Figure(f"{totals['evictions']:,}", f"of {_brief(totals['stores'])} stores"),
        "excursions": Figure(
            f"{cache['excursions']:,}", "▲ over now" if cache["excursion"] else "times over"
        ),
    }


def _brief(number: float) -> str:
    for unit in ("", "k", "M"):
        if number < 999.5:
            return f"{number:.1f}{unit}" if unit and number < 9.95 else f"{number:.0f}{unit}"
        number /= 1000
    return f"{number:.1f}G"


def _notice(glyph: str, colour: str, message: str, hint: str | None = None) -> list[Content]:
    first, *rest = message.splitlines() or [""]
    return [
        words(f"{glyph} {first}", f"bold {colour}"),
        *map(words, rest),
        *([words(f"→ {hint}")] if hint else []),
    ]


def outage_notice(outage: Outage) -> Content:
    hint = f"{outage.hint} This screen connects by itself.".strip()
    return lines(*_notice("✖", BAD, outage.message, hint))


def notices(status: Json) -> Content:
    """Whatever the operator should act on, each with its next step. Empty if all is well."""
    server, found = status["server"], []
    state, failure = server["state"], server["failure"]
    if state in ("failed", "backoff"):
        hint = (failure and failure["hint"]) or "`ds4ctl logs` has the rest; `ds4ctl start` tries again."
        found += _notice(*_STATES[state], server["reason"], hint)
    elif state == "stopped" and status["daemon"] and not status["daemon"]["activity"]:
        found += _notice("○", WARN, "The server is stopped.", "Start it with `ds4ctl start`.")
    if server["pending"]:
        waiting = f"Pending until the server is idle: {', '.join(server['pending'])}."
        found += _notice("▲", WARN, waiting, "`ds4ctl restart` applies it now.")
    for warning in filter(None, (status["pin"] and status["pin"]["reason"], *status["warnings"])):
        found += _notice("▲", WARN, warning)
    # Last, and only its end: the next steps must not be pushed out of sight.
    found += [words(f"│ {line}", MUTED) for line in (failure["log"][-3:] if failure else ())]
    return lines(*found)


def no_events_hint(status: Json) -> str:
    if status["totals"] is None:
        return "Events come from the server's log. Add --log FILE to see them."
    return f"No events yet. Send a request to {status['server']['url'] or 'the server'}."
