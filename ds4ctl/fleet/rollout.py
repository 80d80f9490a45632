"""Moving nodes to one commit, one at a time."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ds4ctl.api.builds import UpdateResult
from ds4ctl.api.status import (
    PinInfo,
)
from ds4ctl.fleet.peers import Peer
from ds4ctl.fleet.remote import NodeFailed, run_json
from ds4ctl.units import short_commit


@dataclass
class Step:
    peer: Peer
    outcome: str = "untouched"
    """One of untouched, serving, built, failed and interrupted."""
    pin: str | None = None
    error: NodeFailed | None = None

    def to_json(self) -> dict[str, object]:
        error = self.error and self.error.to_json()
        return {"name": self.peer.name, "outcome": self.outcome, "pin": self.pin, "error": error}


class Rollout:
    def __init__(self, peers: Sequence[Peer], ref: str | None, now: bool) -> None:
        self.steps = [Step(peer) for peer in peers]
        self.commit: str | None = None
        self._ref, self._flags = ref, ["--json", "--now"] if now else ["--json"]

    async def run(self, progress: Callable[[str, str], None]) -> None:
        """The first node resolves the name, so that a branch that moves meanwhile cannot split the fleet."""
        for step in self.steps:
            target = self.commit or self._ref
            args = ["update", *self._flags] if target is None else ["pin", *self._flags, "--", target]
            report = partial(progress, step.peer.name)
            report(
                f"Moving to {short_commit(self.commit) if self.commit else target or 'the tip of source.ref'}"
            )
            step.outcome = "interrupted"
            try:
                result = await run_json(step.peer, args, UpdateResult, report)
            except NodeFailed as error:
                step.outcome, step.error = "failed", error
                return
            self.commit = step.pin = result.commit
            step.outcome = "serving" if result.serving else "built"

    async def find_other_pins(self, seconds: float) -> None:
        """Ask the nodes that did not move for their pins. `pin` answers without a daemon too."""

        async def ask(step: Step) -> None:
            with suppress(NodeFailed, TimeoutError):
                pin = await asyncio.wait_for(run_json(step.peer, ["pin", "--json"], PinInfo), seconds)
                step.pin = pin.commit

        await asyncio.gather(*(ask(step) for step in self.steps if step.pin is None))
