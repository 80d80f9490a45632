"""The routes of `metrics.listen`."""

import json
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ds4ctl.api.status import DaemonStatus
from ds4ctl.daemon.monitoring.metrics import CONTENT_TYPE, render_metrics
from ds4ctl.daemon.monitoring.monitor import Monitor
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.routing.loader import ScorerLoader
from ds4ctl.routing.envelope import LONGEST_ENVELOPE, SCORER_PATH, label, read_envelope


def build_app(
    node: Node, monitor: Monitor, routing: ScorerLoader, status: Callable[[], DaemonStatus]
) -> Starlette:
    async def health(_request: Request) -> Response:
        reason = monitor.health.unhealthy_reason()
        body = json.dumps({"healthy": reason is None, "state": node.server.state, "reason": reason})
        return Response(f"{body}\n", 200 if reason is None else 503, media_type="application/json")

    async def metrics(_request: Request) -> Response:
        healthy = monitor.health.unhealthy_reason() is None
        text = render_metrics(status(), healthy, list(node.warnings), monitor.alert_counts)
        return Response(text, media_type=CONTENT_TYPE)

    async def route(request: Request) -> Response:
        if not (scorer := await routing.current()):
            return PlainTextResponse("The config has no [nodes]\n", 404)
        try:
            envelope = read_envelope(await request.body())
        except (ValueError, ClientDisconnect):
            return PlainTextResponse("The first line is not the gateway's\n", 400)
        chosen, is_any_known = await scorer.route(envelope)
        if not chosen:
            return PlainTextResponse("No node can take it\n", 503 if is_any_known else 404)
        return PlainTextResponse(f"{label(chosen)}\n")

    async def not_found(_request: Request, _error: Exception) -> Response:
        return PlainTextResponse("Try /health or /metrics\n", 404)

    routes = [
        Route("/health", health, max_body_size=0),
        Route("/metrics", metrics, max_body_size=0),
        Route(SCORER_PATH, route, methods=["POST"], max_body_size=LONGEST_ENVELOPE),
    ]
    app = Starlette(routes=routes, exception_handlers={404: not_found})
    # A load balancer takes a redirect for a passed check.
    app.router.redirect_slashes = False
    return app
