"""The scorer: follows every node, and names the one that should get a request. It needs `[nodes]`."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ds4ctl.api.routing import RankedNode, VllmStatus
from ds4ctl.config.settings import Config, NodeSettings
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.routing.reporter import reports
from ds4ctl.daemon.tasks import ChangeSignal
from ds4ctl.fleet.peers import LOCAL, Peer
from ds4ctl.prompt import source
from ds4ctl.routing import report_stream
from ds4ctl.routing.envelope import Envelope, label
from ds4ctl.routing.node_report import NodeReport
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.routing.router import Rank, Router, choose
from ds4ctl.routing.vllm import Score, VllmNode

# A quick tool's result can overtake the report of its call.
_CALLER_SECONDS = 0.5
_FIRST_REPORT_SECONDS = 3


class Scorer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._router, self._reported = Router(), ChangeSignal()
        self._settings: dict[str, NodeSettings] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._vllm: dict[str, VllmNode] = {}
        self._lock = asyncio.Lock()
        self._applied: Config | None = None
        self._task = node.tasks.repeat("routing", self._follow_config)

    async def has_nodes(self) -> bool:
        """Brings the followed nodes into line with the loaded config first."""
        async with self._lock:
            if (config := self._node.config) is not self._applied and not self._task.done():
                await (self._configure(config) if config.nodes else self._drop_all())
                self._applied = config
        return bool(self._router.nodes)

    async def _follow_config(self) -> None:
        await self.has_nodes()
        await self._node.changes.until(lambda: self._node.config is not self._applied)

    async def _configure(self, config: Config) -> None:
        """A node whose settings are the same keeps its stream and its index."""
        if LOCAL not in self._followers:
            self._router.add_node(LOCAL)
            self._followers[LOCAL] = self._node.tasks.repeat("report for routing", self._follow_local)
        for name in [name for name, old in self._settings.items() if config.nodes.get(name) != old]:
            await self._drop(name)
        for name, settings in config.nodes.items():
            if name not in self._settings:
                self._settings[name] = settings
                self._router.add_node(name)
                if settings.vllm_events:
                    self._vllm[name] = VllmNode(name, settings, config.models, config.routing.strategy)
                    self._vllm[name].start()
                else:
                    follow = partial(
                        report_stream.follow, Peer(name, settings), partial(self._on_report, name)
                    )
                    self._followers[name] = self._node.tasks.repeat(f"link to node {name}", follow)
        for vllm in self._vllm.values():
            vllm.configure(config.models, config.routing.strategy)

    async def close(self) -> None:
        async with self._lock:
            self._task.cancel()
            await asyncio.wait([self._task])
            await self._drop_all()

    async def _drop_all(self) -> None:
        await asyncio.gather(*map(self._drop, list(self._router.nodes)))

    async def _drop(self, name: str) -> None:
        self._settings.pop(name, None)
        self._router.remove_node(name)
        if follower := self._followers.pop(name, None):
            follower.cancel()
            await asyncio.gather(follower, return_exceptions=True)
        if vllm := self._vllm.pop(name, None):
            await vllm.close()

    def vllm_statuses(self) -> dict[str, VllmStatus]:
        return {name: vllm.status() for name, vllm in self._vllm.items()}

    async def _follow_local(self) -> None:
        try:
            async for report in reports(self._node):
                self._on_report(LOCAL, report)
        finally:
            self._on_report(
                LOCAL, NodeReport(unknown="its reports have stopped; the daemon's log has the cause")
            )

    def _on_report(self, name: str, report: NodeReport) -> None:
        if state := self._router.nodes.get(name):
            state.on_report(report)
            self._reported.announce()

    async def explain(self, file: Path) -> list[RankedNode]:
        """Rank the nodes for the request in a file, as a dry run."""
        nodes = self._router.nodes
        await self._reported.until(
            lambda: all(nodes[name].has_reported for name in self._followers), _FIRST_REPORT_SECONDS
        )
        request = await asyncio.to_thread(_read_request, file)
        return [rank.to_api() for rank in await self._rank(request, None)]

    async def route(self, envelope: Envelope) -> tuple[str | None, bool]:
        """The node that gets the request, and whether the scorer knows any of the gateway's nodes."""
        path, length, labels, body = envelope
        # Reading a long request would hold up supervision.
        request = await asyncio.to_thread(RoutedRequest, body, path, length)
        if request.needs_caller:
            await self._reported.until(lambda: self._router.knows_caller(request), _CALLER_SECONDS)
        connections = None
        if labels is not None:
            connections = {name: labels[label(name)] for name in self._router.nodes if label(name) in labels}
        ranks = await self._rank(request, connections)
        if not (best := choose(ranks)):
            return None, bool(ranks)
        self._router.on_routed(request, best.name, time.monotonic())
        return best.name, True

    async def _rank(self, request: RoutedRequest, connections: Mapping[str, int] | None) -> list[Rank]:
        asked = {
            name: vllm for name, vllm in self._vllm.items() if connections is None or name in connections
        }
        scores = await _score_vllm(asked, request) if asked else {}
        # Nothing is awaited from here until the choice is recorded, so each request of a burst sees the last.
        return self._router.rank(request, time.monotonic(), scores, connections)


def _read_request(file: Path) -> RoutedRequest:
    with source.opened(str(file)) as text:
        return RoutedRequest(source.whole(text))


async def _score_vllm(nodes: Mapping[str, VllmNode], request: RoutedRequest) -> dict[str, Score]:
    if request.is_cut_off:
        return dict.fromkeys(nodes, Score(0, 0, None, "the request is too long to score"))
    scores = await asyncio.gather(*(node.score(request.fields, request.path) for node in nodes.values()))
    return dict(zip(nodes, scores, strict=True))
