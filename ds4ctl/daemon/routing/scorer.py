"""The scorer: follows every node, and names the one that should get a request. Runs only with `[nodes]`."""

import asyncio
import gc
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ds4ctl.config.settings import NodeSettings
from ds4ctl.daemon.http import Response, Route
from ds4ctl.daemon.monitoring.health import HealthCheck
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.routing.reporter import reports
from ds4ctl.daemon.tasks import ChangeSignal, start_task
from ds4ctl.errors import BadInput
from ds4ctl.fleet.peers import LOCAL, Peer
from ds4ctl.prompt.rawjson import MAX_BYTES
from ds4ctl.routing import report_stream
from ds4ctl.routing.affinity import NodeState
from ds4ctl.routing.gateway import BUFFER_BYTES, SCORER_PATH, label, read_envelope
from ds4ctl.routing.node_report import NodeReport
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.routing.router import Rank, Router, choose
from ds4ctl.routing.vllm import Score, VllmNode
from ds4ctl.units import KIB, MIB

# A quick tool's result can overtake the report of its call.
_CALLER_SECONDS = 0.5
_FIRST_REPORT_SECONDS = 3
_MOST_UPLOADS = 4
_OBJECTS_OF_A_LONG_REQUEST = 20_000


class Scorer:
    def __init__(self, node: Node, health: HealthCheck, routes: dict[str, Route]) -> None:
        _make_room_for_requests()
        self._node, self._routes = node, routes
        self._router, self._heard = Router(), ChangeSignal()
        self._settings: dict[str, NodeSettings] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._vllm: dict[str, VllmNode] = {}
        self._uploads: dict[str, bytearray] = {}
        self._router.trails[LOCAL] = NodeState()
        self._followers[LOCAL] = start_task(self._follow_local(health))
        routes[SCORER_PATH] = Route("POST", self._name_node, BUFFER_BYTES + 64 * KIB)

    async def configure(self) -> None:
        """A node whose settings are the same keeps its stream and its index."""
        config = self._node.config
        for name in [name for name, old in self._settings.items() if config.nodes.get(name) != old]:
            await self._drop(name)
        for name, settings in config.nodes.items():
            if name not in self._settings:
                self._settings[name], self._router.trails[name] = settings, NodeState()
                if settings.vllm_events:
                    self._vllm[name] = VllmNode(name, settings, config.models, config.routing.strategy)
                    self._vllm[name].start()
                else:
                    following = report_stream.follow(Peer(name, settings), partial(self._hear, name))
                    self._followers[name] = start_task(following)
        for vllm in self._vllm.values():
            vllm.models, vllm.strategy = config.models, config.routing.strategy

    async def close(self) -> None:
        self._routes.pop(SCORER_PATH, None)
        await asyncio.gather(*map(self._drop, list(self._router.trails)))

    async def _drop(self, name: str) -> None:
        self._settings.pop(name, None)
        del self._router.trails[name]
        if follower := self._followers.pop(name, None):
            follower.cancel()
            await asyncio.gather(follower, return_exceptions=True)
        if vllm := self._vllm.pop(name, None):
            await vllm.close()

    def vllm_views(self) -> dict[str, Any]:
        return {name: vllm.view() for name, vllm in self._vllm.items()}

    async def _follow_local(self, health: HealthCheck) -> None:
        try:
            async for warmth in reports(self._node, health):
                self._hear(LOCAL, warmth)
        finally:
            self._hear(LOCAL, NodeReport(unknown="its reports have stopped; the daemon's log has the cause"))

    def _hear(self, name: str, warmth: NodeReport) -> None:
        if trail := self._router.trails.get(name):
            trail.hear(warmth)
            self._heard.announce()

    async def explain(self, ticket: str, piece: bytes, is_last: bool) -> list[dict[str, Any]] | None:
        """A dry run. The request comes in pieces, since the control socket takes short lines only."""
        body = self._uploads.pop(ticket, bytearray()) + piece
        if len(body) > MAX_BYTES:
            raise BadInput(f"The request is over {MAX_BYTES // MIB} MiB, which is the limit.")
        if not is_last:
            self._uploads = dict([*self._uploads.items(), (ticket, body)][-_MOST_UPLOADS:])
            return None
        trails = self._router.trails
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_REPORT_SECONDS):
                await self._heard.until(lambda: all(trails[name].is_heard for name in self._followers))
        question = await asyncio.to_thread(RoutedRequest, bytes(body))
        return [rank.to_json() for rank in await self._rank(question, None)]

    async def _name_node(self, message: bytes) -> Response:
        try:
            path, length, labels, body = read_envelope(message)
        except ValueError:
            return Response(400, "The first line is not the gateway's\n")
        # Reading a long request would hold up supervision.
        read = partial(RoutedRequest, body, path, length)
        question = await asyncio.to_thread(read) if len(body) > MIB else read()
        if question.needs_caller:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CALLER_SECONDS):
                    await self._heard.until(lambda: self._router.knows_caller(question))
        connections = None
        if labels is not None:
            connections = {name: labels[label(name)] for name in self._router.trails if label(name) in labels}
        ranks = await self._rank(question, connections)
        if not (best := choose(ranks)):
            return Response(503 if ranks else 404, "No node can take it\n")
        self._router.note(question, best.name, time.monotonic())
        return Response(200, f"{label(best.name)}\n")

    async def _rank(self, question: RoutedRequest, connections: Mapping[str, int] | None) -> list[Rank]:
        asked = {
            name: vllm for name, vllm in self._vllm.items() if connections is None or name in connections
        }
        scores = await _score_vllm(asked, question) if asked else {}
        # Nothing is awaited from here until the choice is noted, so each request of a burst sees the last.
        return self._router.rank(question, time.monotonic(), scores, connections)


def _make_room_for_requests() -> None:
    """Each request fills a few megabytes, and frees them all a moment later."""
    gc.set_threshold(_OBJECTS_OF_A_LONG_REQUEST)
    # glibc keeps twice the largest block that it has seen freed. Without that, each request's pages
    # go back to the kernel and have to be faulted in again.
    bytes(BUFFER_BYTES)


async def _score_vllm(nodes: Mapping[str, VllmNode], question: RoutedRequest) -> dict[str, Score]:
    if question.is_cut_off:
        return dict.fromkeys(nodes, Score(0, 0, None, "the request is too long to score"))
    scores = await asyncio.gather(*(node.score(question.fields, question.path) for node in nodes.values()))
    return dict(zip(nodes, scores, strict=True))
