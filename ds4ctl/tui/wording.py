"""The words on screen. Text enters only through `words`, which never reads it as markup."""

from dataclasses import dataclass

from textual.content import Content

from ds4ctl.text import one_line
from ds4ctl.tui.feed import Json
from ds4ctl.units import format_share, format_size

GOOD, WARN, BAD, ACCENT, MUTED = "$success", "$warning", "$error", "$primary", "$muted"
STATES = {
    "serving": ("●", GOOD),
    "starting": ("◐", WARN),
    "stopping": ("◑", WARN),
    "backoff": ("▲", WARN),
    "failed": ("✖", BAD),
    "disconnected": ("✖", BAD),
}


@dataclass(frozen=True)
class Figure:
    value: str
    remark: str


def words(text: str, style: str = "") -> Content:
    return Content.styled(one_line(text), style) if style else Content(one_line(text))


def lines(*parts: Content) -> Content:
    return Content("\n").join(parts)


def facts(*parts: object) -> str:
    return " · ".join(str(part) for part in parts if part)


def state_word(state: str) -> Content:
    glyph, colour = STATES.get(state, ("○", MUTED))
    return words(f"{glyph} {state}", f"bold {colour}")


def brief(number: float) -> str:
    for unit in ("", "k", "M"):
        if number < 999.5:
            return f"{number:.1f}{unit}" if unit and number < 9.95 else f"{number:.0f}{unit}"
        number /= 1000
    return f"{number:.1f}G"


def speed(tokens_a_second: float | None) -> str:
    if tokens_a_second is None:
        return "n/a"
    return f"{tokens_a_second:,.{0 if tokens_a_second >= 100 else 1}f} t/s"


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


def no_events_hint(status: Json) -> str:
    if status["totals"] is None:
        return "Events come from the server's log. Add --log FILE to see them."
    return f"No events yet. Send a request to {status['server']['url'] or 'the server'}."
