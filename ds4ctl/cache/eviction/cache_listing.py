"""Every file of a cache directory, with its place in the lineage and in the order of deletion."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ds4ctl.api.cache import CacheEntry, CacheListing
from ds4ctl.cache.eviction.policy_input import PolicyInput
from ds4ctl.cache.kept import Kept
from ds4ctl.cache.listing import cache_entry, count_files
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.eviction import eviction_order
from ds4ctl.ds4.kv import CacheFile


class _ServerCandidate(NamedTuple):
    name: str
    tokens: int
    size: int
    hits: int
    reason: str
    last_used: float


def build_listing(policy_input: PolicyInput, by_worth: bool = False) -> CacheListing:
    """The order of deletion is that of the policy in force. With `by_worth`, it is always the governor's."""
    index, target = policy_input.index, policy_input.target
    counts = count_files(index.files.values(), target.traits)
    return CacheListing(
        dir=str(index.directory or ""),
        entries=counts.entries,
        bytes=counts.bytes,
        ignored_files=counts.ignored_files,
        ignored_bytes=counts.ignored_bytes,
        budget_bytes=target.budget,
        policy=target.policy,
        files=_entries(policy_input, by_worth),
    )


def _entries(policy_input: PolicyInput, by_worth: bool) -> list[CacheEntry]:
    index, target, policy, now = policy_input.index, policy_input.target, policy_input.policy, time.time()
    kept = Kept(index.directory).files() if index.directory else {}
    ranking, nodes = policy.ranking(now), policy.lineage.nodes
    guards = {name: until for name, node in nodes.items() if (until := policy.guarded_until(node)) > now}
    roles = dict.fromkeys(policy_input.unusable, "unusable")
    if by_worth or target.governed:
        order = [name for name in roles if name not in kept]
        for victim in policy.order(ranking, {node for node in nodes.values() if node.name not in kept}, now):
            ranking.give_up(victim.checkpoint)
            order.append(victim.checkpoint.name)
    else:
        order = _server_order(index.files.values(), target, now)
    ranks = {name: rank for rank, name in enumerate(order, 1)}
    roles |= {name: ranking.role(node) for name, node in nodes.items()}
    parents = {name: node.parent.name for name, node in nodes.items() if node.parent}
    return [
        replace(
            cache_entry(file, target.traits),
            role="agent" if file.is_agents else roles.get(name),
            parent=parents.get(name),
            kept=name in kept,
            guarded_until=guards.get(name) if target.governed else None,
            victim_rank=ranks.get(name),
        )
        for name, file in index.files.items()
    ]


def _server_order(files: Iterable[CacheFile], target: CacheTarget, now: float) -> list[str]:
    """The order in which the server would evict. A server of unknown source is taken to be a current one."""
    candidates = [
        _ServerCandidate(
            file.name,
            header.tokens,
            file.size,
            header.hits,
            header.reason,
            header.last_used or header.created_at,
        )
        for file in files
        if (header := file.header) and target.traits.counts(file)
    ]
    return [file.name for file in eviction_order(target.traits.eviction or "upstream", candidates, now)]
