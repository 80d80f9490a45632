"""What is learnt from a completion's body before it joins the queue, and what is changed in it."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ds4ctl.proxy.digests import RequestDigest, digest_request
from ds4ctl.proxy.late_system_messages import inline_late_system_messages
from ds4ctl.proxy.messages import Orders
from ds4ctl.proxy.reading import read
from ds4ctl.proxy.reasoning import Key, ReasoningMemory, may_fit, put_back
from ds4ctl.proxy.request import ClientRequest
from ds4ctl.units import MIB

# How User-Agent starts for the agents that add system messages late. Codex has a name for each front end.
_AGENTS = ("claude-cli", "claude-code", "codex")
# The recorder has one thread, so a larger body would keep the other requests out of the journal.
_LARGE_BYTES = 4 * MIB
# Large bodies are read one at a time, which bounds the memory, and the others do not wait for them.
_THREAD, _THREAD_FOR_LARGE = ThreadPoolExecutor(1), ThreadPoolExecutor(1)


@dataclass
class Rewritten:
    preset: str | None = None
    digest: Callable[[], RequestDigest | None] | None = None
    """Set once the body has been read, so that the recorder does not read it again."""
    body: bytes | None = None
    """None if nothing was changed."""
    restored: Sequence[Key] = ()
    """The replies whose reasoning was put back."""
    without_reasoning: Sequence[bytes] = ()
    """The pieces of the body to send if the server finds it too long with that."""


def needs_reading(request: ClientRequest, orders: Orders, memory: ReasoningMemory) -> bool:
    """Any other body goes to the server at once, and the recorder reads it meanwhile."""
    may_change = _is_inlined(request, orders) or memory.has_text_for(request.entry.client)
    return request.is_completion and (may_change or bool(orders.presets) or request.body_bytes > _LARGE_BYTES)


async def rewrite(request: ClientRequest, orders: Orders, memory: ReasoningMemory) -> Rewritten:
    thread = _THREAD_FOR_LARGE if request.body_bytes > _LARGE_BYTES else _THREAD
    return await asyncio.get_running_loop().run_in_executor(thread, _rewrite, request, orders, memory)


def _rewrite(request: ClientRequest, orders: Orders, memory: ReasoningMemory) -> Rewritten:
    result = Rewritten(digest=lambda: None)
    if not (reading := read(request.path, b"".join(request.body))):
        return result
    if isinstance(name := reading.fields.get("model"), str) and name in orders.presets:
        result.preset = name
    if _is_inlined(request, orders):
        inline_late_system_messages(reading)
    result.body = reading.encode() if reading.is_edited else None
    result.digest = lambda: digest_request(reading)
    if not memory.has_text_for(request.entry.client) and request.body_bytes <= _LARGE_BYTES:
        return result
    digest = digest_request(reading)
    result.digest = lambda: digest
    if not (digest and digest.tools and (dropped := memory.dropped_from(request.entry.client, digest))):
        return result
    for reply, kept in dropped.values():
        put_back(reading, reply.first, kept.text)
    body, ctx = reading.encode(), orders.presets.get(result.preset or "", orders.ctx)
    if ctx and not may_fit(len(body), kept, reading.fields, ctx):
        # They are forgotten so that the later turns agree with this one.
        memory.forget(dropped)
        return result
    restored = replace(digest, restored={key.before for key in dropped})
    result.digest = lambda: restored
    result.without_reasoning = [result.body] if result.body else request.body
    result.body, result.restored = body, list(dropped)
    return result


def _is_inlined(request: ClientRequest, orders: Orders) -> bool:
    is_agent = (request.entry.client or "").lower().startswith(_AGENTS)
    return orders.inline_late_system_messages or (orders.inline_for_agents and is_agent)
