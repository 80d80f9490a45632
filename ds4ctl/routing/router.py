"""Ranks nodes for a request. Pure: reports, scores and the time come in as arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from ds4ctl.api.routing import RankedNode
from ds4ctl.routing.affinity import AffinityTable, NodeState, PastRequest
from ds4ctl.routing.request import CheckpointMatch, RoutedRequest
from ds4ctl.routing.vllm import Score
from ds4ctl.units import counted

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
    availability: Availability = Availability.READY
    load: int = 0
    conversations: int = 0
    reusable_tokens: int = 0
    score: float = 0
    estimate: bool = False
    has_conversation: bool = False
    """Whether the request continues a conversation that this node holds."""
    is_caller: bool = False
    """Whether only this node can serve the request, since it made the tool call that is answered."""
    is_shared: bool = False
    """Whether the reusable tokens may be only an opening that other conversations have too."""
    may_be_warm: bool = False
    """Whether one of the node's checkpoints may be this conversation's, though none could be matched."""
    reasons: list[str] = field(default_factory=list)

    def to_api(self) -> RankedNode:
        is_known = self.availability != Availability.UNKNOWN
        return RankedNode(
            name=self.name,
            reusable_tokens=self.reusable_tokens,
            score=round(self.score, 1),
            estimate=self.estimate,
            healthy=self.availability != Availability.UNFIT if is_known else None,
            load=self.load if is_known else None,
            explanation="; ".join(self.reasons),
        )


def choose(ranks: Iterable[Rank]) -> Rank | None:
    """A node that sends no reports may well be serving, so it is the last resort."""
    return next((rank for rank in ranks if rank.availability != Availability.UNFIT), None)


class Router:
    def __init__(self) -> None:
        self.nodes: dict[str, NodeState] = {}
        self.affinity = AffinityTable()

    def add_node(self, name: str) -> None:
        self.nodes[name] = NodeState()

    def remove_node(self, name: str) -> None:
        del self.nodes[name]

    def rank(
        self,
        request: RoutedRequest,
        now: float,
        scores: Mapping[str, Score] | None = None,
        connections: Mapping[str, int] | None = None,
    ) -> list[Rank]:
        """Best first. `scores` are vLLM's; `connections` are a gateway's, to the nodes that it can use."""
        scores = scores or {}
        nodes = {n: state for n, state in self.nodes.items() if connections is None or n in connections}
        matches = request.matches({name: state.report for name, state in nodes.items() if name not in scores})
        past, density = self.affinity.find(request), _tokens_per_byte(matches, nodes)
        ranks = []
        for name, state in nodes.items():
            load = max(state.load(now), connections[name] if connections else 0)
            rank = Rank(name, load=load, conversations=self.affinity.conversations(name, now))
            own_past = past if past and past.placement.node == name else None
            if name in scores:
                _rate_vllm(rank, scores[name], own_past, past is not None or request.is_new)
            else:
                _rate_health(rank, state, int(request.size * density))
                _rate_cache(rank, request, state, matches.get(name), own_past, density)
            ranks.append(rank)
        if request.needs_caller and ranks and not any(rank.is_caller for rank in ranks):
            guess = max(ranks, key=lambda rank: self.affinity.last_routed(rank.name))
            if self.affinity.last_routed(guess.name):
                guess.is_caller = True
                guess.reasons.append("no node knows the tool call that this answers, and this one spoke last")
        _weigh_crowding(ranks)
        return sorted(ranks, key=self._order)

    def _order(self, rank: Rank) -> tuple[float, ...]:
        return (
            rank.availability,
            not rank.is_caller,
            -rank.score,
            not rank.has_conversation,
            not rank.may_be_warm,
            rank.load,
            rank.conversations,
            self.affinity.last_routed(rank.name),
        )

    def on_routed(self, request: RoutedRequest, name: str, now: float) -> None:
        self.affinity.add(request, name, self.nodes[name], now)

    def knows_caller(self, request: RoutedRequest) -> bool:
        return any(request.answers in state.report.calls for state in self.nodes.values())


def _tokens_per_byte(matches: Mapping[str, CheckpointMatch], nodes: Mapping[str, NodeState]) -> float:
    """Taken from this prompt's own checkpoints if it has any, so that estimates compare fairly with them."""
    known = [match.checkpoint for match in matches.values()]
    known = known or [checkpoint for state in nodes.values() for checkpoint in state.report.checkpoints]
    longest = max(known, key=lambda checkpoint: checkpoint.text_bytes, default=None)
    return (
        min(longest.tokens / longest.text_bytes, 1)
        if longest and longest.text_bytes
        else 1 / _BYTES_PER_TOKEN
    )


def _rate_health(rank: Rank, state: NodeState, prompt_tokens: int) -> None:
    report = state.report
    if problem := report.unknown or report.unfit:
        rank.availability = Availability.UNKNOWN if report.unknown else Availability.UNFIT
        rank.reasons.append(problem)
    elif report.ctx and prompt_tokens >= report.ctx:
        rank.availability = Availability.TIGHT
        rank.reasons.append(f"about {prompt_tokens:,} tokens will not fit its context of {report.ctx:,}")


def _rate_cache(
    rank: Rank,
    request: RoutedRequest,
    state: NodeState,
    match: CheckpointMatch | None,
    past: PastRequest | None,
    density: float,
) -> None:
    reason = "" if state.report.unknown else "nothing cached"
    doubt = request.why_unmatched(state.report)
    if doubt and not match:
        reason, rank.estimate = f"its checkpoints cannot be matched, since {doubt}", True
        rank.may_be_warm = bool(state.report.checkpoints) and not request.is_new
    if match:
        rank.reusable_tokens, rank.is_shared = match.checkpoint.tokens, match.is_opening
        reason = f"checkpoint {match.checkpoint.name[:8]}"
        if match.is_opening:
            reason += " holds the opening"
    guess, belief = 0, ""
    if request.answers in state.report.calls:
        rank.has_conversation, rank.is_caller = True, request.needs_caller
        belief = "it made the tool call that this answers"
        if rank.is_caller:
            belief += ", so no other can serve it"
        guess = 0 if rank.is_caller else int((past.size if past else request.size) * density)
    elif past and (live := state.in_memory(past.placement)):
        rank.has_conversation, belief = True, "the conversation is in its memory"
        if live is past and request.size > past.size:
            guess = int(past.size * density)
        else:
            belief = "the conversation was last here, and has been edited or repeated"
    elif past and state.report.checkpoints and (doubt or not request.is_exact):
        rank.has_conversation, belief = True, "the conversation was last here"
    elif past and (not match or match.is_opening):
        belief = "it has lost the conversation"
    if guess > rank.reusable_tokens:
        rank.reusable_tokens, rank.estimate = guess, True
    rank.reasons += filter(None, [belief, reason if match or not belief else ""])
    rank.score = 0 if rank.availability == Availability.UNFIT else rank.reusable_tokens


def _rate_vllm(rank: Rank, score: Score, past: PastRequest | None, may_be_shared: bool) -> None:
    rank.reusable_tokens, rank.score, rank.estimate = score.reusable_tokens, score.score, score.estimate
    rank.reasons.append(score.explanation)
    # A node that cannot be asked is believed to have what it was sent.
    rank.has_conversation = bool(past and (score.score or score.prompt_tokens is None))
    rank.is_shared = may_be_shared
    if rank.has_conversation:
        rank.reasons.append("the conversation was last here")
    elif score.prompt_tokens is None:
        rank.availability = Availability.UNKNOWN


def _weigh_crowding(ranks: list[Rank]) -> None:
    best = min((rank.availability for rank in ranks), default=None)
    rivals = [rank for rank in ranks if rank.availability == best]
    is_placed = any(rank.has_conversation for rank in rivals)
    least = min((rank.load + rank.conversations for rank in rivals), default=0)
    for rank in rivals:
        if rank.is_shared and rank.score and not rank.has_conversation:
            if is_placed:
                rank.score = 0
                rank.reasons.append("the conversation belongs elsewhere")
            elif excess := rank.load + rank.conversations - least:
                rank.score = max(rank.score - CROWDING_TOKENS * excess / (least + 1), 0)
                rank.reasons.append("it is busier than another node")
    for rank in ranks:
        if rank.conversations:
            rank.reasons.append(counted(rank.conversations, "recent conversation"))
