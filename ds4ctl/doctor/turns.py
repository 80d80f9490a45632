"""A request as the analysis sees it, and what it was found to be."""

import zlib
from dataclasses import dataclass, field
from typing import Literal

from ds4ctl.api.events import GUESS, MissEvent, RequestEvent
from ds4ctl.doctor.counts import Charge, Line

TINY_PROMPT = 3072
"""A shorter prompt is too cheap to classify."""
LEAST_LOSS = 1024
"""Fewer repeated tokens than this are not charged to any finding."""
SLACK = 16
"""Tokenizing again moves a boundary by a few tokens."""
_USUAL_GROWTH = 0.15
_ONE_MESSAGE_TOKENS = 2048


@dataclass(slots=True, eq=False)
class Turn:
    """A request, or a miss whose request the log does not show. Lengths are in tokens."""

    time: float
    prompt: int
    cached: int
    live: int | None
    """On a miss in memory, the length of the conversation that was there."""
    common: int | None
    """On a miss in memory, how far that conversation and this prompt agree."""
    reached: int
    """The length of the conversation in memory when this turn ended."""
    number: int = 0
    """Its place among the turns that have been analyzed."""
    speed: float | None = None
    cached_is_known: bool = True
    ended_early: bool = False
    client_left: bool = False
    has_failed: bool = False
    shrank: bool = False
    """Whether the prompt is shorter than the prompt that it displaced."""
    miss: MissEvent | None = None
    event: RequestEvent | None = None
    conversation: str = ""
    previous: RequestEvent | None = None
    """If the proxy knows that this turn repeats a request, or follows one that ended early: that request."""
    first_prompt: int = 0
    """The length of the first prompt that the log shows of this turn's conversation."""
    first_opening: str | None = None
    is_follow_up: bool = False
    """Whether the turn is known to go on from an earlier one."""
    is_rewrite: bool = False
    is_repeat: bool = False
    is_explained: bool = False
    """Whether its loss has been charged to something that happened to an earlier request."""
    rewritten_length: int = 0
    displaced: "Turn | None" = None
    """On a miss in memory, the last turn of the conversation that was there."""
    returns: tuple[bool, ...] = ()
    """For the conversation's last few turns, whether each came back from being displaced."""
    charges: dict[str, Charge] = field(default_factory=dict)
    """What the turn has lost, by the finding's id."""

    @classmethod
    def from_request(
        cls, request: RequestEvent, miss: MissEvent | None, has_failed: bool, number: int
    ) -> "Turn":
        return cls(
            time=request.started_at,
            prompt=request.prompt_tokens,
            cached=request.cached_tokens,
            live=request.live_tokens,
            common=request.common_tokens,
            reached=request.reached_tokens,
            speed=request.prefill_speed,
            ended_early=request.outcome in ("aborted", "unfinished", "error"),
            client_left=request.outcome == "aborted" and not has_failed,
            has_failed=has_failed,
            miss=miss,
            event=request,
            conversation=request.conversation or new_name(request.started_at, number),
            number=number,
        )

    @classmethod
    def from_miss(cls, miss: MissEvent, hit_tokens: int | None, number: int) -> "Turn":
        return cls(
            time=miss.time,
            prompt=miss.prompt_tokens or 0,
            cached=hit_tokens or 0,
            live=miss.live_tokens,
            common=miss.common_tokens,
            reached=miss.prompt_tokens or 0,
            cached_is_known=hit_tokens is not None,
            miss=miss,
            conversation=new_name(miss.time, number),
            number=number,
        )

    def follow(self, earlier: "Turn | None", is_return: bool = False) -> None:
        self.is_follow_up = True
        if earlier:
            self.first_prompt, self.conversation = earlier.first_prompt, earlier.conversation
            self.first_opening = earlier.first_opening or earlier.opening
            self.returns = (*earlier.returns[-5:], is_return)

    @property
    def is_known(self) -> bool:
        """Whether the proxy has named its conversation."""
        return not self.conversation.startswith(GUESS)

    @property
    def client(self) -> str | None:
        return self.event.client if self.event else None

    @property
    def opening(self) -> str | None:
        return self.event.opening if self.event else None

    def may_follow(self, request: RequestEvent | None) -> bool:
        """False if the proxy knows that this is not that request's conversation, as it was."""
        is_same = request is not None and request.conversation == self.conversation and not self.is_rewrite
        return is_same or not self.is_known

    @property
    def lost_cache_to_images(self) -> bool:
        """With a hit on disk, the images were those of the conversation that this turn displaced."""
        return self.miss is not None and self.miss.images_differ and not self.cached and self.common != 0

    @property
    def lines(self) -> list[Line]:
        """The turn as evidence."""
        lines = []
        if miss := self.miss:
            fields = {"live": miss.live_tokens, "prompt": miss.prompt_tokens, "common": miss.common_tokens}
            text = "".join(f" {name}={number}" for name, number in fields.items() if number is not None)
            if miss.images_differ:
                text += " vision=mismatch"
            lines.append(Line(miss.time, f"live kv cache miss{text}"))
        if self.cached and self.cached_is_known and not self.event:
            lines.append(Line(self.time, f"kv cache hit tokens={self.cached}"))
        # A request that was served from memory is no evidence of anything.
        if (request := self.event) and (self.miss or request.uncached_tokens >= LEAST_LOSS):
            took = request.prefill_seconds
            ending = "prompt start" if took is None else f"prompt start, done in {took:.3f}s"
            lines.append(Line(self.time, f"{span_of(request)} {ending}"))
        return lines


@dataclass(slots=True)
class Classification:
    turn: Turn
    kind: Literal["repeat", "rewrite", "return", "new"]
    """The same prompt again, the conversation in memory with a change, a displaced conversation, or none."""
    known_tokens: int
    """How much of the prompt the server had computed before."""
    form: str = ""
    """For a rewrite, where the text changed. For a return, `side` or `rival`: what had displaced it.

    For a new conversation, `opening` if the proxy knows that an earlier one had the same opening.
    """
    earlier: Turn | None = None
    """The turn that was repeated or rewritten. For a return, the turn that had displaced the conversation."""
    resembles: int | None = None
    """For a new prompt, the length of a displaced conversation to which it may yet prove to belong."""
    is_in_doubt: bool = False
    """For a new prompt, whether its length also fits an earlier conversation."""
    mistaken_rewrite: Turn | None = None
    """A turn that was classified as a rewrite, and that this turn shows to be another conversation."""

    @property
    def repeated_tokens(self) -> int:
        return max(min(self.known_tokens, self.turn.prompt) - self.turn.cached, 0)


def new_name(time: float, number: int) -> str:
    """Stamps are whole seconds, so only the turn's number tells apart conversations that begin together."""
    return f"{GUESS}{zlib.crc32(repr((time, number)).encode()):08x}"


def span_of(request: RequestEvent) -> str:
    return f"ctx={request.cached_tokens}..{request.prompt_tokens}:{request.uncached_tokens}"


def may_continue(prompt: int, earlier_prompt: int, earlier_length: int) -> bool:
    """Whether a prompt has the length of that conversation's next turn, with or without its last reply."""
    return earlier_prompt - SLACK <= prompt <= earlier_length * (1 + _USUAL_GROWTH) + _ONE_MESSAGE_TOKENS
