"""What the Builds view says about the pin, and about each build and patch."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from textual.content import Content

from ds4ctl.api.builds import BuildEntry, Commit, PatchInfo
from ds4ctl.api.status import Status
from ds4ctl.ledger.speeds import CLEARLY_SLOWER, PHASES
from ds4ctl.tui.feeds.feed import Outage
from ds4ctl.tui.widgets.table import Column
from ds4ctl.tui.wording import ACCENT, GOOD, MUTED, WARN, facts, lines, on_top, words
from ds4ctl.units import counted, short_commit
from ds4ctl.update.check import describe_moved

_MOST_REASON_LINES = 4
_MODES = {
    "pinned": "it changes only when you change it",
    "override": "DS4_SUPPORT_PIN decides, so update and pin are refused",
    "frozen": "the checkout runs as it is, so update and pin are refused",
    "dev": "a dev tree is never moved; `ds4ctl build` rebuilds it",
    "packaged": "its package manager updates it",
}
_VERDICTS = {"verified": ("✓", "good"), "served": ("✓", "plain"), "bad": ("✖", "bad")}
_GLYPHS = {"applied": ("✓", "good"), "merged": ("○", "muted"), "conflict": ("✖", "bad")}


def date(when: float, with_time: bool = False) -> str:
    return time.strftime("%F %H:%M" if with_time else "%F", time.localtime(when))


def pin_lines(status: Status | None, outage: Outage | None) -> Content:
    shown = []
    if status and status.pin and status.daemon:
        pin, server = status.pin, status.server
        shown.append(
            words(short_commit(pin.commit), "bold")
            + words(f" from {pin.pinned_by}" if pin.pinned_by else "")
            + words(f"  {pin.mode}", f"bold {GOOD if pin.mode == 'pinned' else WARN}")
            + words(f"  {_MODES.get(pin.mode, '')}", MUTED)
        )
        if server.commit not in (None, pin.commit):
            shown.append(words(f"▲ The server's build is {short_commit(server.commit)}, not the pin.", WARN))
        if pin.edits:
            shown.append(words(f"▲ The server's build has local edits ({pin.edits}).", WARN))
        if pin.binary and pin.mode != "packaged":
            shown.append(words(f"It runs the program {pin.binary}."))
        reasons = (pin.reason or "").splitlines()
        shown += (words(("  " if at else "▲ ") + line, WARN) for at, line in enumerate(reasons))
        if len(reasons) > _MOST_REASON_LINES + 1:
            shown[_MOST_REASON_LINES - len(reasons) :] = [words("  `ds4ctl pin` has the rest.", MUTED)]
        if not outage:
            if server.pending:
                shown.append(words(f"▲ Pending until the server is idle: {', '.join(server.pending)}", WARN))
            if activity := status.daemon.activity:
                shown.append(words(f"▸ {activity}", ACCENT))
    if outage:
        shown.append(words("▲ No daemon. Commands still build and pin; `ds4ctl up` runs the result.", WARN))
    return lines(*shown) if shown else words("Waiting for the daemon…", MUTED)


def place(build: BuildEntry) -> tuple[str, str]:
    if build.current:
        return "● current", "good"
    return "previous" if build.previous else "", "muted"


def subject(build: BuildEntry) -> str:
    name = build.pinned_by and f"from {build.pinned_by}"
    outcome = build.bench and build.bench.outcome and f"bench: {build.bench.outcome}"
    return facts(on_top(build.patches, build.edits), name, outcome, build.subject)


def verdict(build: BuildEntry) -> tuple[str, str]:
    glyph, tone = _VERDICTS.get(build.verdict, ("○", "muted"))
    return f"{glyph} {build.verdict}", tone


def speed(build: BuildEntry, phase: str) -> tuple[str, str]:
    value, ratio = build.speeds[phase]
    if value is None:
        return "n/a", "muted"
    figure = f"{value:,.1f}" if value < 1000 else f"{value:,.0f}"
    return (f"▼ {figure}", "warn") if (ratio or 1) < CLEARLY_SLOWER else (figure, "plain")


def change(build: BuildEntry, phase: str) -> tuple[str, str]:
    if (ratio := build.speeds[phase][1]) is None:
        return "n/a", "muted"
    return f"{ratio - 1:+z.0%}", "warn" if ratio < CLEARLY_SLOWER else "muted"


def problem(build: BuildEntry) -> str | None:
    if build.reason:
        return f"bad: {build.reason}"
    if build.bench and build.bench.is_slower:
        return f"bench: {build.bench.outcome}"
    return build.slowdown


def build_fields(build: BuildEntry) -> list[tuple[str, str]]:
    return [
        ("Commit", build.commit or "none"),
        ("Subject", build.subject),
        ("Pinned by", build.pinned_by or "its hash"),
        ("Patches", ", ".join(f"{patch.name} ({patch.state})" for patch in build.patches) or "none"),
        ("Local edits", build.edits or "none"),
        ("Built", f"{date(build.built_at, with_time=True)}, for {build.backend}"),
        ("Verdict", ": ".join(filter(None, (build.verdict, build.reason)))),
        *(
            (f"{phase.capitalize()} t/s", f"{speed(build, phase)[0]}; change {change(build, phase)[0]}")
            for phase in PHASES
        ),
        ("Bench", _bench(build)),
        ("Build id", build.id),
    ]


def _bench(build: BuildEntry) -> str:
    bench = build.bench
    return facts(date(bench.time, with_time=True), bench.model, bench.outcome) if bench else "not run"


def commit_subject(commit: Commit) -> str | tuple[str, str]:
    if commit.bad:
        return f"✖ bad · {commit.subject}", "bad"
    return (f"▼ {commit.slow} · {commit.subject}", "warn") if commit.slow else commit.subject


def upstream_title(commits: Sequence[Commit]) -> str:
    if commits and commits[0].bad:
        return "Upstream: the tip is marked bad, so update skips it"
    return f"Upstream: {counted(len(commits), 'commit')} waiting"


@dataclass(frozen=True)
class PatchRow:
    on_pin: PatchInfo
    on_tip: PatchInfo | None
    """None until a check has looked at this patch."""


def patch_rows(carried: Sequence[PatchInfo], checked: Sequence[PatchInfo]) -> list[PatchRow]:
    on_tip = {patch.entry: patch for patch in checked}
    return [PatchRow(patch, on_tip.get(patch.entry)) for patch in carried]


def _state(patch: PatchInfo | None, applied: str) -> tuple[str, str]:
    if not patch:
        return "not checked", "muted"
    glyph, tone = _GLYPHS.get(patch.state, ("?", "muted"))
    return f"{glyph} {applied if patch.state == 'applied' else patch.state}", tone


def _note(row: PatchRow) -> tuple[str, str]:
    """What needs attention comes before the subject."""
    notes = []
    if row.on_tip and row.on_tip.files:
        notes.append(f"in {', '.join(row.on_tip.files)}")
    if row.on_tip and row.on_tip.moved_to:
        notes.append("▲ has a new head")
    return " · ".join(filter(None, (*notes, row.on_pin.subject))), "warn" if notes else "plain"


PATCH_COLUMNS: list[Column[PatchRow]] = [
    Column("Patch", 16, lambda row: row.on_pin.name),
    Column("On the pin", 10, lambda row: _state(row.on_pin, "applied")),
    Column("On the tip", 11, lambda row: _state(row.on_tip, "applies")),
    Column("Subject", None, _note),
]


def patch_summary(rows: Sequence[PatchRow]) -> str | None:
    """It stands on the border, since a long list scrolls."""
    states = Counter(row.on_tip.state for row in rows if row.on_tip)
    counts = [f"{states[state]} {state}" for state in ("conflict", "merged") if states[state]]
    return f"on the tip: {', '.join(counts) or 'all apply'}" if states else None


def patch_fields(row: PatchRow) -> list[tuple[str, str]]:
    patch, on_tip = row.on_pin, row.on_tip
    facts = [
        ("Patch", patch.entry),
        ("Subject", patch.subject or "none"),
        ("On the pin", patch.state),
        ("On the tip", on_tip.state_with_files if on_tip else "not checked; press c"),
    ]
    if on_tip and on_tip.moved_to:
        facts.append(("Moved", describe_moved(patch.name, on_tip.moved_to)))
    return facts
