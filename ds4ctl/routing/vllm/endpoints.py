"""Where a node's event streams are, from its settings."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from ds4ctl.config.settings import NodeSettings
from ds4ctl.errors import BadInput


@dataclass(frozen=True)
class Endpoints:
    events: str
    replay: str | None
    binds: bool


def _shifted(endpoint: str, by: int) -> str:
    if not by:
        return endpoint
    if not endpoint.startswith("tcp://"):
        raise BadInput("Data-parallel ranks need tcp:// endpoints.", "Use those, or unset vllm_ranks.")
    address, _, port = endpoint.rpartition(":")
    if int(port) + by > 65535:
        raise BadInput(f"{endpoint} leaves no room for the ports after it.", "Choose a lower port.")
    return f"{address}:{int(port) + by}"


def _usual_replay(node: NodeSettings, events: str, binds: bool) -> str | None:
    if events.startswith("ipc://"):
        return f"{events}-replay"
    after_the_ranks = _shifted(events, node.vllm_ranks)
    if not binds or events.startswith(("tcp://127.", "tcp://[::1]")):
        return after_the_ranks
    # The address is this machine's, and only the URL says where the node is.
    try:
        host = urlsplit(node.url or "").hostname
    except ValueError:
        host = None
    if not host:
        return None
    return f"tcp://{f'[{host}]' if ':' in host else host}:{after_the_ranks.rpartition(':')[2]}"


def endpoints(node: NodeSettings) -> list[Endpoints]:
    """One for each data-parallel rank."""
    events = node.vllm_events or ""
    binds = node.vllm_subscriber == "bind" or events.startswith("tcp://*:")
    if binds and events.startswith("ipc://"):
        raise BadInput("vLLM binds an ipc:// endpoint itself.", "Unset vllm_subscriber.")
    replay = None if node.vllm_replay == "off" else node.vllm_replay or _usual_replay(node, events, binds)
    return [
        Endpoints(_shifted(events, rank), replay and _shifted(replay, rank), binds)
        for rank in range(node.vllm_ranks)
    ]
