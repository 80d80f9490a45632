"""Whatever the operator should act on: failures, warnings and findings."""

from textual.content import Content
from textual.geometry import Size

from ds4ctl.api.findings import Finding
from ds4ctl.api.status import Status
from ds4ctl.tui.feeds.feed import Outage
from ds4ctl.tui.wording import (
    ACCENT,
    COLOURS,
    MUTED,
    STATES,
    WARN,
    lines,
    needing_attention,
    remedy_on_screen,
    words,
    wrapped,
)
from ds4ctl.units import format_duration


def _notice(glyph: str, tone: str, message: str, hint: str | None = None) -> list[Content]:
    first, *rest = message.splitlines() or [""]
    return [
        words(f"{glyph} {first}", f"bold {COLOURS[tone]}"),
        *map(words, rest),
        *([words(f"→ {hint}")] if hint else []),
    ]


def outage_notice(outage: Outage) -> Content:
    hint = f"{outage.hint} This screen connects by itself.".strip()
    return lines(*_notice("✖", "bad", outage.message, hint))


def _finding(finding: Finding, room: Size | None) -> list[Content]:
    lost = finding.seconds_lost
    head = words(f"▲ About {format_duration(lost)} lost. " if lost else "▲ ", f"bold {WARN}")
    text = head + words(finding.summary)
    remedy = words(f"→ {remedy_on_screen(finding)}", ACCENT)
    if not room:
        return [text + words(f" ({finding.id})", MUTED), remedy]
    cause = _cut(text, room.width, room.height - 1)
    return [*cause, *_cut(remedy, room.width, room.height - len(cause))]


def _cut(text: Content, width: int, height: int) -> list[Content]:
    rows = wrapped(text, width)
    if len(rows) > height:
        rows[height - 1 :] = [rows[height - 1].rstrip().truncate(width - 1) + "…"]
    return rows


def minor_findings(status: Status) -> Content:
    minor = [words(f"· {f.summary} → {remedy_on_screen(f)}", MUTED) for f in status.findings if f.is_minor]
    return lines(words(""), words("Too small to act on", "bold"), *minor) if minor else Content()


def notices(status: Status, room: Size | None = None) -> Content:
    """Whatever the operator should act on, each with its next step. Empty if all is well.

    A finding is cut to fit in `room`, where its cause comes before its remedy.
    """
    server, found = status.server, []
    state, failure = server.state, server.failure
    if state in ("failed", "backoff"):
        hint = (failure and failure.hint) or "`ds4ctl logs` has the rest; `ds4ctl start` tries again."
        found += _notice(*STATES[state], server.reason, hint)
    elif state == "stopped" and status.daemon and not status.daemon.activity:
        found += _notice("○", "warn", "The server is stopped.", "Start it with `ds4ctl start`.")
    if server.pending:
        waiting = f"Pending until the server is idle: {', '.join(server.pending)}."
        found += _notice("▲", "warn", waiting, "`ds4ctl restart` applies it now.")
    for warning in filter(None, (status.pin.reason if status.pin else None, *status.warnings)):
        found += _notice("▲", "warn", warning)
    # The log comes after the hints and is cut short, so that it cannot push them off the screen.
    found += [words(f"│ {line}", MUTED) for line in (failure.log[-3:] if failure else ())]
    for finding in needing_attention(status):
        found += [words("")] if found and not room else []
        found += _finding(finding, room)
    return lines(*found)
