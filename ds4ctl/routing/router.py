"""Ranks nodes for a request. Pure: reports, scores and the time come in as arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from ds4ctl.routing.affinity import AffinityTable, NodeState, PastRequest
from ds4ctl.routing.request import CheckpointMatch, RoutedRequest

if TYPE_CHECKING:
    from ds4ctl.routing.vllm import Score

# What it costs to share a node with one more request or conversation while another node is free. It is the
# longest system prompt that the server saves by default, so that none of those outweighs a free node.
CROWDING_TOKENS = 30_000
_BYTES_PER_TOKEN = 4


class Availability(IntEnum):
    READY = 0
    TIGHT = 1
    """The prompt seems too long for its context."""
    UNFIT = 2
    UNKNOWN = 3


@dataclass
class Rank:
    name: str
    standing: Availability = Availability.READY
    load: int = 0
    conversations: int = 0
    reusable_tokens: int = 0
    score: float = 0
    estimate: bool = False
    is_home: bool = False
    is_caller: bool = False
    is_shared: bool = False
    reasons: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        is_known = self.standing != Availability.UNKNOWN
        return {
            "name": self.name,
            "reusable_tokens": self.reusable_tokens,
            "score": round(self.score, 1),
            "estimate": self.estimate,
            "healthy": self.standing != Availability.UNFIT if is_known else None,
            "load": self.load if is_known else None,
            "explanation": "; ".join(self.reasons),
        }


def choose(ranks: Iterable[Rank]) -> Rank | None:
    """A node that we cannot hear from may well be serving, so it is the last resort."""
    return next((rank for rank in ranks if rank.standing != Availability.UNFIT), None)


class Router:
    def __init__(self) -> None:
        self.trails: dict[str, NodeState] = {}
        self.memory = AffinityTable()

    def rank(
        self,
        question: RoutedRequest,
        now: float,
        scores: Mapping[str, "Score"] | None = None,
        connections: Mapping[str, int] | None = None,
    ) -> list[Rank]:
        """Best first. `scores` are vLLM's; `connections` are a gateway's, to the nodes that it can use."""
        scores = scores or {}
        trails = {n: trail for n, trail in self.trails.items() if connections is None or n in connections}
        hits = question.hits({name: trail.warmth for name, trail in trails.items() if name not in scores})
        visit, density = self.memory.recall(question), _tokens_per_byte(hits, trails)
        ranks = []
        for name, trail in trails.items():
            load = max(trail.load(now), connections[name] if connections else 0)
            rank = Rank(name, load=load, conversations=self.memory.conversations(name, now))
            own_visit = visit if visit and visit.stay.node == name else None
            if name in scores:
                _judge_vllm(rank, scores[name], own_visit, visit is not None or question.is_new)
            else:
                _judge_health(rank, trail, int(question.size * density))
                _judge_cache(rank, question, trail, hits.get(name), own_visit, density)
            ranks.append(rank)
        if question.needs_caller and ranks and not any(rank.is_caller for rank in ranks):
            guess = max(ranks, key=lambda rank: self.memory.last_routed(rank.name))
            if self.memory.last_routed(guess.name):
                guess.is_caller = True
                guess.reasons.append("no node knows the tool call that this answers, and this one spoke last")
        _weigh_crowding(ranks)
        return sorted(ranks, key=self._order)

    def _order(self, rank: Rank) -> tuple[float, ...]:
        return (
            rank.standing,
            not rank.is_caller,
            -rank.score,
            not rank.is_home,
            rank.load,
            rank.conversations,
            self.memory.last_routed(rank.name),
        )

    def note(self, question: RoutedRequest, name: str, now: float) -> None:
        self.memory.note(question, name, self.trails[name], now)

    def knows_caller(self, question: RoutedRequest) -> bool:
        return any(question.answers in trail.warmth.calls for trail in self.trails.values())


def _tokens_per_byte(hits: Mapping[str, CheckpointMatch], trails: Mapping[str, NodeState]) -> float:
    """From this prompt's own checkpoints if there are any, so that estimates rank truly against them."""
    known = [hit.checkpoint for hit in hits.values()]
    known = known or [checkpoint for trail in trails.values() for checkpoint in trail.warmth.checkpoints]
    longest = max(known, key=lambda checkpoint: checkpoint.text_bytes, default=None)
    return (
        min(longest.tokens / longest.text_bytes, 1)
        if longest and longest.text_bytes
        else 1 / _BYTES_PER_TOKEN
    )


def _judge_health(rank: Rank, trail: NodeState, prompt_tokens: int) -> None:
    warmth = trail.warmth
    if trouble := warmth.unknown or warmth.unfit:
        rank.standing = Availability.UNKNOWN if warmth.unknown else Availability.UNFIT
        rank.reasons.append(trouble)
    elif warmth.ctx and prompt_tokens >= warmth.ctx:
        rank.standing = Availability.TIGHT
        rank.reasons.append(f"about {prompt_tokens:,} tokens will not fit its context of {warmth.ctx:,}")


def _judge_cache(
    rank: Rank,
    question: RoutedRequest,
    trail: NodeState,
    hit: CheckpointMatch | None,
    visit: PastRequest | None,
    density: float,
) -> None:
    reason = "" if trail.warmth.unknown else "nothing cached"
    if hit:
        rank.reusable_tokens, rank.is_shared = hit.checkpoint.tokens, hit.is_opening
        reason = f"checkpoint {hit.checkpoint.name[:8]}" + " holds the opening" * hit.is_opening
    guess, belief = 0, ""
    if question.answers in trail.warmth.calls:
        rank.is_home, rank.is_caller = True, question.needs_caller
        belief = "it made the tool call that this answers" + ", so no other can serve it" * rank.is_caller
        guess = 0 if rank.is_caller else int((visit.size if visit else question.size) * density)
    elif visit and (live := trail.in_memory(visit.stay)):
        rank.is_home, belief = True, "the conversation is in its memory"
        if live is visit and question.size > visit.size:
            guess = int(visit.size * density)
        else:
            belief = "the conversation was last here, and has been edited or repeated"
    elif visit and (saved := trail.saved_tokens(visit.stay)):
        rank.is_home, belief = True, "the conversation was saved here"
        guess = 0 if question.is_exact else min(saved, int(visit.size * density))
    elif visit and (not hit or hit.is_opening):
        belief = "it has lost the conversation"
    if guess > rank.reusable_tokens:
        rank.reusable_tokens, rank.estimate = guess, True
    rank.reasons += filter(None, [belief, reason if hit or not belief else ""])
    rank.score = 0 if rank.standing == Availability.UNFIT else rank.reusable_tokens


def _judge_vllm(rank: Rank, score: "Score", visit: PastRequest | None, may_be_shared: bool) -> None:
    rank.reusable_tokens, rank.score, rank.estimate = score.reusable_tokens, score.score, score.estimate
    rank.reasons.append(score.explanation)
    # A node that cannot be asked is believed to have what it was sent.
    rank.is_home = bool(visit and (score.score or score.prompt_tokens is None))
    rank.is_shared = may_be_shared
    if rank.is_home:
        rank.reasons.append("the conversation was last here")
    elif score.prompt_tokens is None:
        rank.standing = Availability.UNKNOWN


def _weigh_crowding(ranks: list[Rank]) -> None:
    best = min((rank.standing for rank in ranks), default=None)
    rivals = [rank for rank in ranks if rank.standing == best]
    has_home = any(rank.is_home for rank in rivals)
    least = min((rank.load + rank.conversations for rank in rivals), default=0)
    for rank in rivals:
        if rank.is_shared and rank.score and not rank.is_home:
            if has_home:
                rank.score = 0
                rank.reasons.append("the conversation belongs elsewhere")
            elif excess := rank.load + rank.conversations - least:
                rank.score = max(rank.score - CROWDING_TOKENS * excess / (least + 1), 0)
                rank.reasons.append("it is busier than another node")
    for rank in ranks:
        if rank.conversations:
            rank.reasons.append(f"{rank.conversations} recent conversation{'s' * (rank.conversations > 1)}")
