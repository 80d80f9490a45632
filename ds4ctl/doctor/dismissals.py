"""The findings that the operator has dismissed. They are kept in a file, so that no daemon is needed."""

import time
from collections.abc import Iterable, Mapping

import msgspec

from ds4ctl.api.findings import ClosedFinding, Finding
from ds4ctl.doctor.rules import RULES
from ds4ctl.errors import Failed
from ds4ctl.files import exclusive_lock, write_atomically
from ds4ctl.home import Home

DISMISSED_DAYS = 7
_BREAKAGES = {rule.id for rule in RULES if rule.is_breakage}


def read_dismissals(home: Home) -> dict[str, float]:
    """When each finding was dismissed, by its id. An unreadable file hides nothing."""
    try:
        return msgspec.json.decode(home.dismissals.read_bytes(), type=dict[str, float])
    except (OSError, msgspec.DecodeError):
        return {}


def dismiss(home: Home, finding_id: str) -> str:
    """Returns a sentence that says when the finding comes back."""
    now = time.time()
    home.create()
    try:
        with exclusive_lock(home.state):
            write_atomically(home.dismissals, msgspec.json.encode(read_dismissals(home) | {finding_id: now}))
    except OSError as error:
        hint = "Check the folder's permissions and free space."
        raise Failed(f"Cannot write {home.dismissals}: {error.strerror}.", hint) from error
    return _when_it_comes_back(finding_id, now)


def without_dismissed(
    findings: Iterable[Finding], dismissals: Mapping[str, float], now: float
) -> tuple[list[Finding], list[ClosedFinding]]:
    """The findings to show, and those that are hidden."""
    shown, hidden = [], []
    for finding in findings:
        at = dismissals.get(finding.id)
        if at and now < at + DISMISSED_DAYS * 86400 and not _broke_again(finding, at):
            reason = f"It was dismissed. {_when_it_comes_back(finding.id, at)}"
            hidden.append(ClosedFinding(finding.id, at, reason))
        else:
            shown.append(finding)
    return shown, hidden


def _broke_again(finding: Finding, dismissed_at: float) -> bool:
    return finding.id in _BREAKAGES and (finding.last_seen or 0) > dismissed_at


def _when_it_comes_back(finding_id: str, dismissed_at: float) -> str:
    day = time.strftime("%Y-%m-%d", time.localtime(dismissed_at + DISMISSED_DAYS * 86400))
    sooner = " as soon as it happens again, or" if finding_id in _BREAKAGES else ""
    return f"It comes back{sooner} on {day} if it still holds."
