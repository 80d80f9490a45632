"""The Builds view's table of patches, each with its state on the pin and on the tip."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ds4ctl.api.builds import PatchInfo
from ds4ctl.tui.widgets.table import Column
from ds4ctl.update.check import describe_moved

_GLYPHS = {"applied": ("✓", "good"), "merged": ("○", "muted"), "conflict": ("✖", "bad")}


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
