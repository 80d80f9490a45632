"""The `status` document."""

import os
from collections.abc import Callable

from ds4ctl import __version__
from ds4ctl.api.host import HostReading
from ds4ctl.api.status import (
    ContextFill,
    DaemonInfo,
    DaemonStatus,
    ModelInfo,
    PinInfo,
    ProxyInfo,
    ServerFailure,
    ServerInfo,
    WaitingRequest,
)
from ds4ctl.build.store import Build
from ds4ctl.config.settings import Config
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.tasks import blocking_call
from ds4ctl.daemon.updates.updater import Updater
from ds4ctl.home import Home
from ds4ctl.pin.mode import SourceSpec, source_of
from ds4ctl.proxy.messages import Pending
from ds4ctl.server.addresses import client_url, network_urls
from ds4ctl.server.home_identity import moved_away

_HOME_SECONDS = 1


def _read_home(home: Home, config: Config) -> tuple[str | None, SourceSpec]:
    moved = moved_away(home)
    return str(moved) if moved else None, source_of(config, home, os.environ)


class StatusReader:
    """What has to come from the home's files is read in a thread, so that `status` outlasts a hung disk."""

    def __init__(self, node: Node, updater: Updater, host: Callable[[], HostReading]) -> None:
        self._node, self._updater, self._host = node, updater, host
        self._source = source_of(node.config, node.home, os.environ)

    async def read(self) -> DaemonStatus:
        node, updater = self._node, self._updater
        try:
            problem, self._source = await blocking_call(_HOME_SECONDS, _read_home, node.home, node.config)
        except TimeoutError:
            problem = f"The disk of the home {node.home.state} does not answer. Check that it is reachable."
        problems = problem, *node.warnings.values(), node.saved.problem, node.index.problem
        server = _server(node, updater)
        return DaemonStatus(
            daemon=DaemonInfo(os.getpid(), __version__, node.started_at, updater.builds.activity),
            server=server,
            context=ContextFill(node.index.context_tokens if server.pid else 0, server.ctx),
            proxy=_proxy(node),
            pin=_pin(node, updater, self._source),
            cache=node.index.cache,
            totals=node.index.totals,
            requests=node.index.requests,
            waiting=_waiting(node),
            host=self._host(),
            findings=node.findings.view(),
            warnings=list(dict.fromkeys(filter(None, problems))),
        )


def _server(node: Node, updater: Updater) -> ServerInfo:
    server, process, launch = node.server, node.supervisor.process, node.supervisor.launch
    build, flags = _build(node), node.flags
    failure = server.failure if server.state in (State.FAILED, State.BACKOFF) else None
    return ServerInfo(
        state=server.state,
        reason=server.reason,
        since=server.since,
        pid=process.pid if process else None,
        started_at=node.saved.run.started_at if node.saved.run else None,
        url=client_url(node.config, launch, node.home.state),
        commit=build.commit if build else None,
        backend=build.backend if build else None,
        restarts=server.restarts,
        healthy=server.takes_requests and not (updater.loop.is_unverified or node.fault),
        pending=updater.pending,
        failure=ServerFailure(failure.cause, failure.hint, failure.log) if failure else None,
        model=ModelInfo(str(flags.model), flags.model.name, node.families.get(flags.model)),
        ctx=flags.ctx,
        preset=node.preset,
        network_urls=network_urls(node.config, launch, node.home.state),
    )


def _build(node: Node) -> Build | None:
    holder = node.supervisor.launch or node.setup
    return holder.build if holder else None


def _proxy(node: Node) -> ProxyInfo | None:
    proxy = node.proxy
    key_file = proxy.key.file if proxy.key else None
    return ProxyInfo(proxy.pid, proxy.held, len(proxy.pending) - proxy.held, key_file) if proxy.pid else None


def _waiting(node: Node) -> list[WaitingRequest]:
    pending, at_work = node.proxy.pending, node.running_requests()
    sent = [request for request in pending if request.is_sent]
    # A request can wait inside the server too: behind one whose client has left, or for another's prefill.
    is_blocked = 0 < len(at_work) < len(sent) + sum(request.client_left for request in at_work)
    begun = {request.request_id for request in at_work}
    clients = [r.client for r in at_work] if is_blocked else [r.client for r in sent]

    def reason(request: Pending) -> str:
        if not request.is_held:
            ahead = dict.fromkeys(client or "another client" for client in (*clients, *request.behind))
            return f"queued behind {', '.join(ahead)}" if ahead else "queued"
        if request.preset and request.preset != node.preset:
            return f"held: it asks for the preset {request.preset}"
        return f"held: {node.proxy.why_held}"

    return [
        WaitingRequest(str(request.request_id), request.client, request.arrived, reason(request))
        for request in pending
        if not request.is_sent or (is_blocked and not request.is_answered and request.request_id not in begun)
    ]


def _pin(node: Node, updater: Updater, source: SourceSpec) -> PinInfo:
    prepared = updater.builds.prepared
    build = _build(node)
    refusal = updater.refusal or (updater.builds.error and str(updater.builds.error))
    reasons = (source.reason, refusal or (prepared and prepared.warning))
    return PinInfo(
        commit=prepared.commit if prepared else source.pin,
        mode=source.mode,
        reason="\n".join(reason for reason in reasons if reason) or None,
        pinned_by=source.pinned_by,
        patches=build.patches if build else (),
        edits=build.edits if build else None,
        binary=node.config.server.binary,
    )
