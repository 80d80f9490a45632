"""Runs a setup and finds out whether it can generate."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress

from ds4ctl.api.events import Event, RequestEvent
from ds4ctl.api.status import RunningRequest
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as supervision
from ds4ctl.daemon.supervision.probe import request
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.daemon.updates.loop import NotPassed
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.errors import Failed
from ds4ctl.proxy.journal import own_request
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.text import one_line
from ds4ctl.units import format_duration

_PATH = "/v1/chat/completions"
_QUESTION = {"model": "deepseek-chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
# A server that drops the connection is probably dying, and its exit is the better evidence.
_EXIT_SECONDS = 2
_SHOWN_LINES = 20

Further = Callable[[LaunchSpec, float], Awaitable[str | None]]
"""A test that follows the first token, and is told how long that took. It returns what is wrong."""


class Verification:
    def __init__(self, node: Node, name: str, further: Further | None = None) -> None:
        self._node, self._name, self._further = node, name, further
        self._launched = self.was_asked = self._has_token = False
        self.started_at = 0.0
        """When the server that was asked was launched."""
        self._outcome: asyncio.Future[NotPassed | None] = asyncio.get_running_loop().create_future()

    async def run(self, restart_reason: str | None) -> NotPassed | None:
        """With no reason to restart, it asks the server that runs. Returns None if the server passes."""
        node = self._node
        if not node.saved.wanted:
            return NotPassed(None)
        self._launched = not restart_reason
        node.on_input.add(self._on_transition)
        node.on_events.add(self._on_events)
        try:
            if restart_reason:
                node.supervisor.dispatch(supervision.Restart(restart_reason))
            async with asyncio.TaskGroup() as group:
                watchers = [group.create_task(watch()) for watch in (self._ask, self._enforce_deadline)]
                while not self._outcome.done():
                    await node.changes.wait()
                    self._look_for_tokens(node.index.requests)
                for watcher in watchers:
                    watcher.cancel()
            return self._outcome.result()
        finally:
            node.on_input.discard(self._on_transition)
            node.on_events.discard(self._on_events)

    def _end(self, outcome: NotPassed | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)
            self._node.changes.announce()

    def _blame(self, failure: Failure) -> None:
        index = self._node.index
        has_engine_fault = bool(index.verdict) and index.log == self._node.supervisor.log
        may_be_chance = has_engine_fault or failure.cause == Cause.OUT_OF_MEMORY
        self._end(NotPassed(failure, True, may_be_chance))

    def _blame_with_log(self, reason: str) -> None:
        log = tuple(last_lines(self._node.supervisor.log, _SHOWN_LINES))
        self._blame(Failure(Cause.BAD_BUILD, reason, "", log))

    def _on_transition(self, given: supervision.Input, before: SupervisorState) -> None:
        match given:
            case supervision.Launched():
                self._launched = True
            case supervision.Stop():
                self._end(NotPassed(None))
            case supervision.Blocked(failure):
                self._end(NotPassed(failure))
            case supervision.Hung(failure) | supervision.Exited(failure):
                if not self._launched or before.state == State.STOPPING:
                    return
                if failure.is_transient:
                    self._end(NotPassed(failure))
                else:
                    self._blame(failure)

    def _on_events(self, events: list[Event]) -> None:
        self._look_for_tokens(event for event in events if isinstance(event, RequestEvent))

    def _look_for_tokens(self, requests: Iterable[RunningRequest | RequestEvent]) -> None:
        """A client's request that generates proves as much as the test completion does."""
        if not (self._launched and (run := self._node.saved.run)):
            return
        for seen in requests:
            if seen.output_tokens and seen.outcome != "error" and seen.started_at >= run.started_at:
                self._has_token = True
        if self._has_token and not self._further:
            self._end(None)

    async def _enforce_deadline(self) -> None:
        """A load that spins for ever looks like work to hang detection, so only a deadline can end it."""
        await self._node.changes.until(lambda: self._launched)
        limit = self._node.timings.verify_timeout
        await asyncio.sleep(limit)
        missing = "did not finish the answer check" if self._has_token else "gave no token"
        self._blame_with_log(f"it {missing} within {format_duration(limit)} of its start")

    async def _ask(self) -> None:
        node = self._node
        await node.changes.until(lambda: self._launched and node.server.state == State.SERVING)
        launch = node.supervisor.launch
        assert launch and node.saved.run
        self.started_at = node.saved.run.started_at
        if launch.flags.is_worker:
            return self._end(None)
        node.report(f"Verifying {self._name} with a one-token completion")
        self.was_asked = True
        try:
            began = time.monotonic()
            problem = problem_with(*await complete(node, _QUESTION))
            if not problem and self._further:
                problem = await self._further(launch, time.monotonic() - began)
        except ConnectionError as error:
            problem = f"the test completion got no reply: {error.strerror or error}"
            await asyncio.wait([self._outcome], timeout=_EXIT_SECONDS)
        except (Failed, OSError) as error:
            return self._end(NotPassed(Failure(Cause.CACHE_UNUSABLE, f"it could not be checked: {error}")))
        if not problem:
            return self._end(None)
        # The log may show a client that was served meanwhile, or a fault of the GPU.
        await node.catch_up()
        return self._blame_with_log(problem)


async def complete(node: Node, body: Mapping[str, object]) -> tuple[int, bytes]:
    """Sends a completion of ds4ctl's own straight to the server."""
    if not (launch := node.supervisor.launch):
        raise ConnectionError("the server has exited")
    with node.supervisor.own_request(), own_request(node.home.journal, _PATH):
        return await request(launch.flags, _PATH, json.dumps(body).encode())


def problem_with(status: int, body: bytes) -> str | None:
    with suppress(ValueError, KeyError, IndexError, TypeError, AttributeError):
        reply = json.loads(body)
        choice = reply["choices"][0]
        generated = reply.get("usage", {}).get("completion_tokens") or choice["message"].get("content")
        if status == 200 and generated and choice.get("finish_reason") != "error":
            return None
    answer = one_line(body[:300].decode(errors="replace")).strip()
    return f"the test completion {'gave no token' if status == 200 else f'got HTTP {status}'}: {answer}"
