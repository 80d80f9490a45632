"""Runs a build and finds out whether it can generate."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from ds4ctl.build.store import Build
from ds4ctl.cache.ledger.events import Event
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.probe import request
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.text import one_line

_QUESTION = {"model": "deepseek-chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
# A server that drops the connection is probably dying, and its exit is the better evidence.
_EXIT_SECONDS = 2
_SHOWN_LINES = 20


class Verification:
    def __init__(self, node: Node, build: Build, fallback: Build) -> None:
        self._node, self._build, self._fallback = node, build, fallback
        self._subject = "the old build" if build.id == fallback.id else "the new build"
        self._launched = False
        self._ended = asyncio.Event()
        self.passed = False
        self.was_asked = False
        """Whether it got as far as the test completion."""
        self.failure: Failure | None = None
        """None if it passed, or if the operator stopped the server."""
        self.environment_at_fault = True
        """Whether the surroundings, and not the build, are why it did not pass."""

    async def run(self, reason: str) -> None:
        """Takes as long as the server does: being slow is no failure, and the vigil sees to a stall."""
        node = self._node
        launch = node.supervisor.launch
        self._launched = bool(
            launch and launch.build.id == self._build.id and node.phase.state != State.STOPPING
        )
        node.build, node.unhealthy = self._build, f"{self._subject} is being verified"
        node.on_input.add(self._witness)
        node.on_events.add(self._overhear)
        asking = asyncio.create_task(self._ask())
        try:
            if not self._launched:
                node.supervisor.dispatch(m.Restart(reason))
            while not self._ended.is_set():
                await node.changes.wait()
                self._look_for_tokens(node.recorded.view["requests"])
        finally:
            asking.cancel()
            node.on_input.discard(self._witness)
            node.on_events.discard(self._overhear)
            node.unhealthy, node.awaits_reply = None, False

    def _end(self, passed: bool, failure: Failure | None = None, environment_at_fault: bool = True) -> None:
        if not self._ended.is_set():
            self.passed, self.failure, self.environment_at_fault = passed, failure, environment_at_fault
            self._ended.set()
            self._node.changes.announce()
            if not passed and not environment_at_fault:
                # At once, so that the restart which follows a crash already runs the old build.
                self._node.build = self._fallback

    def _witness(self, happening: m.Input, before: SupervisorState) -> None:
        match happening:
            case m.Launched():
                self._launched = True
            case m.Stop():
                self._end(False)
            case m.Blocked(failure):
                self._end(False, failure)
            case m.Hung(failure) | m.Exited(failure) if self._launched and before.state != State.STOPPING:
                self._end(False, failure, environment_at_fault=failure.is_transient)

    def _overhear(self, events: list[Event]) -> None:
        self._look_for_tokens([event.detail for event in events if event.kind == "request"])

    def _look_for_tokens(self, requests: list[dict[str, Any]]) -> None:
        """A client's request that generates is as good as our own."""
        if not (self._launched and (run := self._node.record.run)):
            return
        for seen in requests:
            if seen["output_tokens"] and seen["outcome"] != "error" and seen["started_at"] >= run.started_at:
                self._end(True)

    async def _ask(self) -> None:
        node = self._node
        await node.changes.until(lambda: self._launched and node.phase.state == State.SERVING)
        launch = node.supervisor.launch
        assert launch
        if launch.flags.is_worker:
            return self._end(True)
        node.report(f"Verifying {self._subject} with a one-token completion")
        node.awaits_reply = self.was_asked = True
        try:
            complaint = _complaint(
                *await request(launch.flags, "/v1/chat/completions", json.dumps(_QUESTION).encode())
            )
        except OSError as error:
            complaint = f"the test completion got no reply: {error.strerror or error}"
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _EXIT_SECONDS)
        if not complaint:
            return self._end(True)
        # A client may have been served while we waited our turn.
        await node.with_indexer(lambda _: None)
        log = tuple(last_lines(node.supervisor.log, _SHOWN_LINES))
        return self._end(False, Failure(Cause.BAD_BUILD, complaint, "", log), environment_at_fault=False)


def _complaint(status: int, body: bytes) -> str | None:
    with suppress(ValueError, KeyError, IndexError, TypeError, AttributeError):
        reply = json.loads(body[body.find(b"{") : body.rfind(b"}") + 1])
        choice = reply["choices"][0]
        generated = reply.get("usage", {}).get("completion_tokens") or choice["message"].get("content")
        if status == 200 and generated and choice.get("finish_reason") != "error":
            return None
    answer = one_line(body[:300].decode(errors="replace")).strip()
    return f"the test completion {'gave no token' if status == 200 else f'got HTTP {status}'}: {answer}"
