"""Moving nodes to one commit, one at a time."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ds4ctl.fleet.peers import Peer
from ds4ctl.fleet.remote import NodeFailed, run_json


@dataclass
class Step:
    peer: Peer
    outcome: str = "untouched"
    """Or serving, built, failed or interrupted."""
    pin: str | None = None
    error: NodeFailed | None = None

    def to_json(self) -> dict[str, Any]:
        error = self.error and self.error.to_json()
        return {"name": self.peer.name, "outcome": self.outcome, "pin": self.pin, "error": error}


class Rollout:
    def __init__(self, peers: Sequence[Peer], ref: str | None, now: bool) -> None:
        self.steps = [Step(peer) for peer in peers]
        self.commit: str | None = None
        self._ref, self._flags = ref, ["--json", *["--now"] * now]

    async def run(self, progress: Callable[[str, str], None]) -> None:
        """The first node resolves the name, so that a branch that moves meanwhile cannot split the fleet."""
        for step in self.steps:
            target = self.commit or self._ref
            args = ["update", *self._flags] if target is None else ["pin", *self._flags, "--", target]
            report = partial(progress, step.peer.name)
            report(f"Moving to {self.commit[:10] if self.commit else target or 'the tip of source.ref'}")
            step.outcome = "interrupted"
            try:
                result = await run_json(step.peer, args, report)
                self.commit = step.pin = self._reached(result)
            except NodeFailed as error:
                step.outcome, step.error = "failed", error
                return
            step.outcome = "serving" if result.get("serving") else "built"

    def _reached(self, result: dict[str, Any]) -> str:
        commit = result.get("commit")
        if not isinstance(commit, str) or self.commit not in (None, commit):
            raise NodeFailed("failed", f"It reports the commit {commit}, which was not asked for.")
        return commit

    async def locate_rest(self, seconds: float) -> None:
        """Ask the nodes that did not move for their pins. `pin` answers without a daemon too."""

        async def locate(step: Step) -> None:
            with suppress(NodeFailed, TimeoutError):
                commit = (await asyncio.wait_for(run_json(step.peer, ["pin", "--json"]), seconds)).get(
                    "commit"
                )
                step.pin = commit if isinstance(commit, str) else None

        await asyncio.gather(*(locate(step) for step in self.steps if step.pin is None))
