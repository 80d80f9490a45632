"""HAProxy's config for a gateway in front of the nodes."""

import math
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ds4ctl.config.settings import Config, NodeSettings, ProxySettings
from ds4ctl.errors import BadInput
from ds4ctl.fleet.peers import LOCAL
from ds4ctl.proxy.web_guard import is_loopback
from ds4ctl.routing.envelope import BUFFER_BYTES, label
from ds4ctl.routing.node_report import NodeReport
from ds4ctl.server.addresses import Address

_HOST = re.compile(r"[A-Za-z0-9_.:-]+")
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "localhost": "127.0.0.1", "::": "::1"}

_CONFIG = """\
# Printed by `ds4ctl gateway`, for HAProxy 2.6 or later with Lua. Print it again when the nodes change.

.if !feature(LUA)
    .alert "This HAProxy was built without Lua, as Homebrew's is. See docs/routing.md in ds4ctl."
.endif

global
.if version_atleast(3.1)
    tune.lua.bool-sample-conversion normal
.endif
    lua-load {hook}
    # The scorer sees this much of a body, and the node gets all. An open request holds a few buffers.
    tune.bufsize {buffer}
    maxconn 128
    # The hook's running time adds up over a request's whole wait.
    tune.lua.session-timeout 1m

defaults
    mode http
    timeout connect 5s
    timeout http-request 2m
    timeout http-keep-alive 30s
    # A reply may be silent through a queue of prefills of half an hour each.
    timeout client 4h
    timeout server 4h
    timeout check 3s
    # Only a request that no node has seen is tried again.
    retries 2
    retry-on conn-failure
    option redispatch 1
    option http-server-close
    http-reuse never
    # A client that hangs up cancels its request, and each token is passed on at once.
    option abortonclose
    option http-no-delay
    default-server check inter 1s fall 2 rise 1 init-addr libc,none

frontend gateway
    bind {listen}
    option http-buffer-request
    # Seconds that a request waits when no node can take it, from proxy.hold_seconds.
    http-request set-var(txn.hold_seconds) int({hold_seconds})
    http-request lua.ds4ctl_route {scorer}
    acl no_node var(txn.node) -m len 0
    http-request return status 503 hdr Retry-After 5 content-type application/json \
string '{refusal}' if no_node
    default_backend nodes

backend nodes
    balance leastconn
    option httpchk GET /v1/models
    # A vLLM node may want a key, which only the clients have.
    http-check expect status 200,401
"""
# The clients of all three APIs can read this shape.
_REFUSAL = (
    '{"type":"error","error":{"type":"overloaded_error",'
    '"message":"No node could take the request within proxy.hold_seconds. Run `ds4ctl fleet` to see why."}}'
)
_HEALTH = """
# It takes no traffic. The hook reads its check, since /v1/models goes on answering through a hang.
backend health-{name}
    option httpchk GET /health
    server {name} {address}
"""


class Server(NamedTuple):
    name: str
    address: Address
    is_secure: bool = False
    health: Address | None = None
    """Where HAProxy can ask its daemon."""


def hook() -> bytes:
    return files(__package__).joinpath("gateway.lua").read_bytes()


def local_address(listen: Address) -> Address:
    """Where a client on the same machine connects."""
    return _LOOPBACK_OF.get(listen[0], listen[0]), listen[1]


def scorer_address(listen: Address) -> Address:
    """HAProxy's Lua cannot look a name up."""
    host, port = local_address(listen)
    with suppress(OSError, ValueError):
        return str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]), port
    raise BadInput(f"Cannot look up {host}.", "Give metrics.listen as an IP address and a port.")


def choose_servers(
    config: Config, reports: Mapping[str, NodeReport], listen: Address, note: Callable[[str], None]
) -> list[Server]:
    """The servers behind a gateway on `listen`. `note` is told what the operator should know."""
    servers = list[Server]()
    for name, settings in {LOCAL: NodeSettings(), **config.nodes}.items():
        report = reports.get(name, NodeReport())
        if report.ctx and not report.url:
            note(f"{name} is left out: it is a worker, and takes no requests.")
            continue
        # The daemon may not have been told of the setting yet.
        health = config.metrics.listen if name == LOCAL else report.listen
        servers.append(server := describe_server(name, settings, report.url, health))
        if local_address(listen) in (server.address, server.health):
            raise BadInput(f"Node {name} has port {listen[1]}.", "Choose another with --listen HOST:PORT.")
        if not server.health and not settings.vllm_events:
            fix = (
                f"It is {report.unknown}. Print this config again once it is back."
                if report.unknown and not report.ctx
                else "Set its metrics.listen to an address that this machine reaches."
            )
            note(f"While the scorer is down, HAProxy cannot tell whether {name} is hung. {fix}")
    if not config.nodes:
        note("The config has no [nodes.NAME], so every request goes to this node.")
    return servers


def describe_server(name: str, settings: NodeSettings, url: str | None, listen: Address | None) -> Server:
    """`url` and `listen` are the node's own, as it sees them."""
    is_local = not (settings.ssh or settings.vllm_events)
    url = settings.url or (url if is_local else None)
    fix = f"Set it as this machine reaches it: `ds4ctl config set nodes.{label(name)}.url http://HOST:8000`."
    if not url:
        raise BadInput(f"The address of node {name}'s server is not known.", fix)
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        if parts.path.rstrip("/") not in ("", "/v1") or parts.username or not _HOST.fullmatch(host):
            raise ValueError
    except ValueError:
        raise BadInput(
            f"The gateway cannot use node {name}'s url: it takes a host and a port.", fix
        ) from None
    health = None
    if listen and (not listen[0] or _HOST.fullmatch(listen[0])):
        if is_local:
            health = local_address(listen)
        elif listen[0] in ("", "0.0.0.0", "::"):
            # Through a tunnel, that port on loopback would be some other daemon's.
            health = None if is_loopback(host) else (host, listen[1])
        elif not is_loopback(listen[0]):
            health = listen
    return Server(label(name), (host, port), parts.scheme == "https", health)


def render_config(
    listen: Address,
    scorer: Address,
    hook_file: Path,
    servers: Sequence[Server],
    hold_seconds: float = ProxySettings.hold_seconds,
) -> str:
    if not _HOST.fullmatch(listen[0]):
        raise BadInput(f"{listen[0]!r} is not a host.", "Give --listen as HOST:PORT, such as 0.0.0.0:8080.")
    lines = []
    for server in servers:
        tls = ""
        if server.is_secure:
            tls = f" ssl verify required ca-file @system-ca sni str({server.address[0]})"
        lines.append(f"    use-server {server.name} if {{ var(txn.node) -m str {server.name} }}\n")
        lines.append(f"    server {server.name} {_haproxy_address(server.address)}{tls}\n")
    lines += [_HEALTH.format(name=s.name, address=_haproxy_address(s.health)) for s in servers if s.health]
    places = {
        "hook": _quoted(hook_file),
        "listen": _haproxy_address(listen),
        "scorer": _haproxy_address(scorer),
        "hold_seconds": math.ceil(hold_seconds),
    }
    return _CONFIG.format(buffer=BUFFER_BYTES, refusal=_REFUSAL, **places) + "".join(lines)


def _haproxy_address(address: Address) -> str:
    return f"{'ipv6@' * (':' in address[0])}{address[0]}:{address[1]}"


def _quoted(path: Path) -> str:
    if not str(path).isprintable():
        raise BadInput(
            f"HAProxy's config cannot name the file {str(path)!r}.", "Use a home with a plain name."
        )
    return "'" + str(path).replace("'", "'\\''") + "'"
