"""Asks a new build questions before it serves, and asks the old one those that it got wrong."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ds4ctl.build.history import edit_history
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.updates.own_cache import apart_from_the_cache, clear_slots
from ds4ctl.daemon.updates.questions import (
    FEWEST_TOKENS,
    Document,
    Question,
    Reply,
    affordable_tokens,
    ask_all,
)
from ds4ctl.daemon.updates.verification import complete
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.server.launch import LaunchSpec

_BEYOND_THE_CHUNK = 256
# A server that took this long over its first token would spend the whole check on finding its speed.
_SLOWEST_TOKEN_SECONDS = 30


class AnswerCheck:
    """One check of one build. Its methods return what is wrong with the server that runs, if anything."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._seeds = [secrets.randbelow(10**9) for _ in range(2)]
        self._tokens = 0
        self._wrong: set[Question] = set()
        self.is_model_to_blame = False
        """Whether the old build has got wrong all that the new one did."""

    async def of_new_build(self, launch: LaunchSpec, token_seconds: float) -> str | None:
        node = self._node
        wanted = await node.on_disk(_wanted_tokens, launch)
        if token_seconds < _SLOWEST_TOKEN_SECONDS and wanted >= FEWEST_TOKENS:
            async with self._apart_from_the_cache(launch):
                self._tokens = await affordable_tokens(self._ask, wanted)
                if self._tokens:
                    return await self._ask_new_build(launch)
        node.report("The answers were not checked, since the server is too slow or its context too small")
        return None

    async def _ask_new_build(self, launch: LaunchSpec) -> str | None:
        node, (seed, second_seed) = self._node, self._seeds
        node.report(f"Checking the answers, with a prompt of about {self._tokens:,} tokens")
        results = await ask_all(self._ask, self._tokens, seed)
        excused = await self._note(launch, {question for question in results if results[question]}, set())
        if wrong := {question for question in results if not results[question]} - excused:
            node.report(f"It failed to {_listed(wrong)}, and is asked again")
            results = await ask_all(self._ask, self._tokens, second_seed)
            self._wrong = {question for question in wrong if not results[question]}
        return f"twice it failed to {_listed(self._wrong)}" if self._wrong else None

    async def of_old_build(self, launch: LaunchSpec, _token_seconds: float) -> None:
        """It gets the very same prompts, and has to get a question right both times for that to count."""
        if not self._tokens:
            return
        self._node.report(f"Asking {launch.build.name} the same questions")
        async with self._apart_from_the_cache(launch):
            rounds = [await ask_all(self._ask, self._tokens, seed) for seed in self._seeds]
        missed = {question for results in rounds for question in results if not results[question]}
        await self._note(launch, set(), missed)
        self.is_model_to_blame = bool(self._wrong) and self._wrong <= missed

    async def _ask(self, body: Document) -> Reply:
        return Reply.read((await complete(self._node, body))[1])

    async def _note(self, launch: LaunchSpec, right: set[Question], missed: set[Question]) -> set[Question]:
        """Returns the questions that the model is known to miss with a good build."""

        def edit() -> set[Question]:
            with edit_history(self._node.home.build_history) as history:
                weights = (launch.weights or "")[:16]
                known = {
                    question for question in Question if question.name in history.missed.get(weights, ())
                }
                history.note_missed(weights, sorted(question.name for question in known - right | missed))
                return known - right

        return await asyncio.to_thread(edit)

    @asynccontextmanager
    async def _apart_from_the_cache(self, launch: LaunchSpec) -> AsyncIterator[None]:
        async with apart_from_the_cache(self._node, launch):
            yield
            if self._tokens:
                await clear_slots(self._node, launch)


def _wanted_tokens(launch: LaunchSpec) -> int:
    model, flags = inspect_model(launch.flags.model), launch.flags
    chunk = SaveSchedule.of(flags, model.family, model.variant).prefill_chunk
    return min(chunk + _BEYOND_THE_CHUNK, flags.ctx * 3 // 4 - _BEYOND_THE_CHUNK)


def _listed(questions: set[Question]) -> str:
    return ", and to ".join(question for question in Question if question in questions)
