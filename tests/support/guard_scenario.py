"""The case of upstream PR 159: short new conversations take turns in a cache full of mature files."""

import time

from ds4ctl.cache.simulation.simulator import DEFAULT_MODEL
from ds4ctl.demo.traffic import chat, filler
from tests.support.checkpoints import MIB, write_checkpoint

BUDGET = 4096 * MIB
CONVERSATIONS, FOLLOW_UPS = 5, 20
_MATURE_TOKENS = 10_240


def prepare(node, policy, overdraft="0"):
    """Configure the node and fill its cache, which is returned."""
    cache = node.folder / "kv"
    cache.mkdir()
    for key, value in {"dir": str(cache), "budget": "4GiB", "policy": policy, "overdraft": overdraft}.items():
        node.set(f"cache.{key}", value)
    size = DEFAULT_MODEL.file_size(_MATURE_TOKENS)
    for number in range(BUDGET // size):
        write_checkpoint(cache, f"mature {number}", _MATURE_TOKENS, size, created=time.time() - 3600)
    return cache


def follow_up_hits(url, between=lambda: None):
    """Each follow-up replays an edited reply, so only the snapshot of the first 2,048 tokens can match."""
    talks = [[{"role": "user", "content": filler(2500, number)}] for number in range(CONVERSATIONS)]
    hits = 0
    for turn in range(1 + FOLLOW_UPS // CONVERSATIONS):
        for messages in talks:
            reply = chat(url, messages, max_tokens=40)
            hits += bool(turn and reply.cached_tokens)
            messages += [{"role": "assistant", "content": f"Edited: {reply.text}"}]
            messages += [{"role": "user", "content": filler(30, turn)}]
            between()
    return hits
