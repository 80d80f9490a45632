"""Whether the system lets this daemon open the model and the cache."""

import sys

from ds4ctl.control.messages import Refusal
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.tasks import BlockingCalls
from ds4ctl.host.privacy import disk_access_hint
from ds4ctl.server.launch import configured_flags
from ds4ctl.server.preflight import access_refusal
from ds4ctl.units import format_duration

_calls = BlockingCalls()


async def find_refusal(node: Node) -> Refusal | None:
    flags, timeout = configured_flags(node.config, node.home.state), node.timings.disk_timeout
    try:
        failure = await _calls.run(timeout, access_refusal, flags.model, flags.cache_dir or node.home.caches)
    except TimeoutError:
        hint = "Check that their disks are mounted and reachable."
        if sys.platform == "darwin":
            hint += f" macOS may be waiting for your consent on its screen. {disk_access_hint()}"
        return Refusal(f"opening the model or the cache has taken over {format_duration(timeout)}", hint)
    return Refusal(failure.reason, failure.hint) if failure else None
