"""What the Builds view says about the pin and about each build."""

import time
from collections.abc import Sequence

from textual.content import Content

from ds4ctl.api.builds import BuildEntry, Commit
from ds4ctl.api.status import Status
from ds4ctl.ledger.speeds import CLEARLY_SLOWER, PHASES
from ds4ctl.tui.feeds.feed import Outage
from ds4ctl.tui.wording import ACCENT, GOOD, MUTED, WARN, facts, lines, on_top, words
from ds4ctl.units import counted, short_commit

_MOST_REASON_LINES = 4
_MODES = {
    "pinned": "it changes only when you change it",
    "override": "DS4_SUPPORT_PIN decides, so update and pin are refused",
    "frozen": "the checkout runs as it is, so update and pin are refused",
    "dev": "a dev tree is never moved; `ds4ctl build` rebuilds it",
    "packaged": "its package manager updates it",
}
_VERDICTS = {"verified": ("✓", "good"), "served": ("✓", "plain"), "bad": ("✖", "bad")}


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
