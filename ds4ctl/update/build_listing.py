"""The `builds` document."""

from contextlib import suppress

from ds4ctl.api.builds import BuildEntry
from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import BuildStore
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.ledger.speeds import CLEARLY_SLOWER, PHASES, Speeds

_SAMPLED_REQUESTS = 500


def list_builds(home: Home) -> list[BuildEntry]:
    """Newest first."""
    history, builds = BuildHistory.read(home.build_history), BuildStore(home.builds).all()
    speeds = {name: Speeds(()) for build in builds for name in (build.id, history.replaced.get(build.id, ""))}
    with suppress(Failed), open_ledger(home.database) as ledger:
        speeds |= {name: Speeds(ledger.requests_of(name, _SAMPLED_REQUESTS)) for name in speeds if name}
    rows = []
    for build in builds:
        own, before = speeds[build.id], speeds[history.replaced.get(build.id, "")]
        ratios = {phase: own.relative_to(before, phase) for phase in PHASES}
        rows.append(
            BuildEntry(
                id=build.id,
                commit=build.commit,
                subject=build.subject,
                backend=build.backend,
                built_at=build.built_at,
                current=build.id == history.current,
                previous=build.id == history.previous,
                verdict=history.verdicts.get(build.id, "untried"),
                reason=history.bad.get(build.source_key),
                prefill_speed=own.typical("prefill"),
                decode_speed=own.typical("decode"),
                prefill_ratio=ratios["prefill"],
                decode_ratio=ratios["decode"],
                slower=any(ratio and ratio < CLEARLY_SLOWER for ratio in ratios.values()),
                pinned_by=None if build.edits else history.pinned_by.get(build.commit or ""),
                patches=build.patches,
                edits=build.edits,
            )
        )
    return rows
