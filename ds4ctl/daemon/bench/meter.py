"""Sends fresh prompts to one launch, and reads their speeds from its log."""

import asyncio
import random
from collections.abc import Callable, Sequence

from ds4ctl.api.events import Event, RequestEvent
from ds4ctl.daemon.bench.plan import QUESTION_TOKENS, Pace
from ds4ctl.daemon.bench.verdict import Measurement, mean_speed
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.updates.questions import completion, filler
from ds4ctl.daemon.updates.verification import complete, problem_with
from ds4ctl.errors import Failed
from ds4ctl.ledger.speeds import LEAST_DECODED, decode_speed_of, prefill_speed_of
from ds4ctl.server.unfit_checkpoints import CHECK_MARK

_DEEPEST_PROBE = 2048
_PROBE_SHARE = 0.1
_QUESTION = "Write a long Python program."
_QUESTION_WORDS = 14


class Meter:
    """It raises TimeoutError rather than begin a request that the time does not allow."""

    def __init__(self, node: Node, seconds_left: Callable[[], float], check: Callable[[], None]) -> None:
        """`check` raises if the launch is not the one to be measured."""
        self._node, self._seconds_left, self._check = node, seconds_left, check
        self.pace = Pace(0, 0)
        # Until a prompt has shown better, each letter may be a token.
        self._tokens_a_word = 4

    async def warm_up(self, token_seconds: float) -> RequestEvent:
        """This is so short that even the slowest server has time for it."""
        if not self.pace.decode:
            self.pace = Pace(token_seconds, token_seconds)
        return await self._send("Hi!", LEAST_DECODED, 2 * LEAST_DECODED * self.pace.decode)

    async def find_pace(self, last: RequestEvent, deepest: int) -> Pace:
        """An older server cannot drop a prefill, so each probe is sized by the one before it."""
        asked = 0
        while True:
            prefill = 1 / (last.prefill_speed or 1e6)
            self.pace = Pace(prefill, 1 / last.decode_speed if last.decode_speed else prefill)
            affordable = int(self._seconds_left() * _PROBE_SHARE / prefill) - QUESTION_TOKENS
            depth = min(8 * last.prompt_tokens, affordable, deepest, _DEEPEST_PROBE)
            if depth < 2 * max(last.prompt_tokens, asked):
                return self.pace
            asked, last = depth, await self.ask(depth, LEAST_DECODED)

    async def ask(self, depth: int, reply: int) -> RequestEvent:
        words = depth // self._tokens_a_word
        text = f"{CHECK_MARK} {filler(words, random.Random())}\n{_QUESTION}"
        request = await self._send(text, reply, self.pace.seconds_for(depth, reply))
        self._tokens_a_word = max(round(request.prompt_tokens / (words + _QUESTION_WORDS)), 1)
        return request

    async def _send(self, text: str, reply: int, expected_seconds: float) -> RequestEvent:
        node, logged = self._node, list[RequestEvent]()

        def note(events: list[Event]) -> None:
            logged.extend(e for e in events if isinstance(e, RequestEvent) and e.is_verification)

        if expected_seconds > self._seconds_left():
            raise TimeoutError
        await node.catch_up()
        self._check()
        node.on_events.add(note)
        try:
            async with asyncio.timeout(self._seconds_left()):
                answer = await complete(node, completion([{"role": "user", "content": text}], reply))
            if problem := problem_with(*answer):
                raise Failed(f"The server could not be measured: {problem}.", "See `ds4ctl logs`.")
            # The event of the one token that cleared the slot may come late.
            await node.changes.until(
                lambda: logged and logged[-1].output_tokens != 1, node.timings.disk_timeout
            )
        finally:
            node.on_events.discard(note)
        if not logged:
            raise Failed("The server answered, but its log shows no speeds.", "See `ds4ctl logs`.")
        return logged[-1]


def measurement_of(requests: Sequence[RequestEvent]) -> Measurement:
    return mean_speed(map(prefill_speed_of, requests)), mean_speed(map(decode_speed_of, requests))
