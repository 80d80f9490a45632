"""Moving nodes to one commit, one at a time."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from ds4ctl.api.builds import UpdateResult
from ds4ctl.api.status import (
    PinInfo,
    Status,
)
from ds4ctl.ds4.flags import flag_value
from ds4ctl.errors import Refused
from ds4ctl.fleet.peers import Peer
from ds4ctl.fleet.poll import ANSWER_SECONDS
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


class _Settings(Struct):
    args: list[str] | None = None
    preset: str | None = None


class _Config(Struct):
    server: _Settings
    presets: dict[str, _Settings] = {}


async def refuse_half_a_pair(peers: Sequence[Peer]) -> None:
    """A server that spans two machines needs one build on both, and its handshake does not check that.

    Nodes move one at a time, so a pair that runs would have two builds in between, or for good.
    """
    roles = await asyncio.gather(*map(_role, peers))
    members = [peer for peer, role in zip(peers, roles, strict=True) if role]
    names = ", ".join(peer.name for peer in members)
    skip = " ".join(f"--skip {peer.name}" for peer in members)
    if len(set(roles) - {None}) == 1:
        raise Refused(
            f"Refused: {names} would be updated without the other half of its two-machine server.",
            f"Put both halves in the fleet and skip neither, or leave both as they are: {skip}.",
        )
    if running := [peer.name for peer in members if await _is_running(peer)]:
        raise Refused(
            f"Refused: {names} make up a two-machine server, whose halves would run different builds.",
            f"Stop {' and '.join(running)}, repeat the command, and start them again. Or add {skip}.",
        )


async def _role(peer: Peer) -> str | None:
    """None also for a node that does not answer, at which the update then stops."""
    with suppress(NodeFailed, TimeoutError):
        config = await asyncio.wait_for(run_json(peer, ["config", "show", "--json"], _Config), ANSWER_SECONDS)
        preset = config.presets.get(config.server.preset or "", _Settings())
        args = (config.server.args if preset.args is None else preset.args) or []
        return flag_value(args, "--role") or ("coordinator" if "--tensor-parallel" in args else None)
    return None


async def _is_running(peer: Peer) -> bool:
    try:
        return (await run_json(peer, ["status", "--json"], Status)).server.state != "stopped"
    except NodeFailed as error:
        return error.cause != "no-daemon"
