"""Pull requests to ds4 that say that they cure a finding. None has been tried with ds4ctl."""

from dataclasses import dataclass

from ds4ctl.doctor.server_setup import ServerSetup


@dataclass(frozen=True)
class UpstreamFix:
    number: int
    opened: str
    effect: str
    """What its author says that it does."""

    @property
    def source(self) -> str:
        return f"https://github.com/antirez/ds4/pull/{self.number}"

    def advice(self, setup: ServerSetup) -> str:
        if f"pr/{self.number}" in setup.patches:
            return f"This build carries {self.source}, which {self.effect}."
        under = "" if setup.managed else "under ds4ctl, "
        return (
            f"A pull request of {self.opened} {self.effect} ({self.source}). It is untried, and may not "
            f"apply to this commit: {under}`ds4ctl patch add pr/{self.number}`."
        )


UPSTREAM_FIXES = {
    "weights-off-gpu": UpstreamFix(
        622, "2026-07-28", "adds `--gpu-resident` to copy the weights to the card"
    ),
    "missing-checkpoints": UpstreamFix(
        903, "2026-08-30", "saves as soon as a prefill has crossed an interval"
    ),
}
"""By the finding's id. Each was still open when it was read, in December 2026."""
