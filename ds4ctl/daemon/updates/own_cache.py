"""Keeps ds4ctl's own long prompts away from the operator's checkpoints."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import uninterrupted
from ds4ctl.daemon.updates.questions import completion
from ds4ctl.daemon.updates.verification import complete
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.unfit_checkpoints import begin_check, end_check

GREETING_TOKENS = 5
"""The least work that clearing a slot takes."""


async def clear_slots(node: Node, launch: LaunchSpec) -> None:
    """Has the server save what it holds in memory, and hold something too short to be saved."""
    for slot in range(launch.flags.slots):
        await complete(node, completion([{"role": "user", "content": f"Hi {slot}"}], 1))
    await node.catch_up()


@asynccontextmanager
async def apart_from_the_cache(node: Node, launch: LaunchSpec) -> AsyncIterator[None]:
    """The server sees an empty cache meanwhile, so it evicts nothing for our checkpoints.

    End with `clear_slots`, or the last prompt is saved when the first client takes its place.
    """
    try:
        await node.hide_cache(True)
        await uninterrupted(node.on_disk(begin_check, launch))
        yield
    finally:
        await uninterrupted(_end(node, launch))


async def _end(node: Node, launch: LaunchSpec) -> None:
    try:
        await node.on_disk(end_check, node.home, launch)
    finally:
        await node.hide_cache(False)
