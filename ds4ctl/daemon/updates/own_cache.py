"""Keeps ds4ctl's own prompts away from the operator's checkpoints."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager

from ds4ctl.api.events import Event, RequestEvent, StoreEvent
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import start_task, uninterrupted
from ds4ctl.daemon.updates.questions import completion
from ds4ctl.daemon.updates.verification import complete
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.unfit_checkpoints import LONGEST_GREETING, begin_check, end_check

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


class SavedGreetings:
    """Finds the checkpoints of ds4ctl's greetings. The last is saved when a client takes its slot."""

    def __init__(self) -> None:
        self._during_request: list[StoreEvent] = []
        self._in_slot: list[int] = []
        """The lengths that the last request can have in memory, if it was a greeting."""

    def files_in(self, events: Iterable[Event]) -> Iterator[str]:
        for event in events:
            if isinstance(event, StoreEvent) and (event.tokens or 0) <= LONGEST_GREETING:
                if event.reason in ("cold", "continued"):
                    self._during_request.append(event)
                elif event.file and event.tokens in self._in_slot:
                    yield event.file
            elif isinstance(event, RequestEvent):
                stores, self._during_request = self._during_request, []
                if event.is_verification and event.prompt_tokens <= LONGEST_GREETING:
                    # The server does not always take the reply's last token into its state.
                    self._in_slot = [event.prompt_tokens, event.prompt_tokens + (event.output_tokens or 0)]
                    yield from (s.file for s in stores if s.file and s.time >= event.started_at)
                else:
                    self._in_slot = []


def delete_saved_greetings(node: Node) -> None:
    greetings = SavedGreetings()

    def on_events(events: list[Event]) -> None:
        for name in greetings.files_in(events):
            if directory := node.index.target.directory:
                start_task(node.on_disk((directory / name).unlink, True))

    node.on_events.add(on_events)
