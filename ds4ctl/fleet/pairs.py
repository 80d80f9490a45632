"""A server that spans two machines needs one build on both, and its handshake does not check that."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from ds4ctl.api.status import Status
from ds4ctl.ds4.flags import flag_value
from ds4ctl.errors import Refused
from ds4ctl.fleet.peers import Peer
from ds4ctl.fleet.poll import ANSWER_SECONDS
from ds4ctl.fleet.remote import NodeFailed, run_json


class _Settings(Struct):
    args: list[str] | None = None
    preset: str | None = None


class _Config(Struct):
    server: _Settings
    presets: dict[str, _Settings] = {}


async def refuse_half_a_pair(peers: Sequence[Peer]) -> None:
    """Nodes move one at a time, so a pair that runs would have two builds in between, or for good."""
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
