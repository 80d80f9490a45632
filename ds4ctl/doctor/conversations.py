"""Finds the earlier conversation that a prompt belongs to. The log has no ids, so this uses token counts."""

from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from ds4ctl.api.events import MissEvent, RequestEvent
from ds4ctl.doctor.counts import Line

TINY_PROMPT = 3072
"""A shorter prompt is too cheap to classify."""
LEAST_LOSS = 1024
"""Fewer repeated tokens than this are not charged to any finding."""

_REMEMBERED = 32
# Tokenizing again moves a boundary by a few tokens.
_SLACK = 16
# Any two prompts share the chat template's opening.
_TEMPLATE_TOKENS = 4
_SHARED_OPENING = 256
_ALIGNMENT = 2048
_RETRY_SECONDS = 3600
_IMMEDIATE_RETRY_SECONDS = 5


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
    speed: float | None = None
    cached_is_known: bool = True
    ended_early: bool = False
    client_left: bool = False
    has_failed: bool = False
    shrank: bool = False
    """Whether the prompt is shorter than the prompt that it displaced."""
    miss: MissEvent | None = None
    request: RequestEvent | None = None
    hit_tokens: int | None = None
    """For a miss with no request, the length of the checkpoint that the server then loaded."""

    @classmethod
    def from_request(cls, request: RequestEvent, miss: MissEvent | None, has_failed: bool) -> "Turn":
        prefilled = request.prompt_tokens
        if request.prefill_seconds is None and request.output_tokens is None and request.prefilled_tokens:
            prefilled = request.cached_tokens + request.prefilled_tokens
        return cls(
            time=request.started_at,
            prompt=request.prompt_tokens,
            cached=request.cached_tokens,
            live=request.live_tokens,
            common=request.common_tokens,
            reached=prefilled + (request.output_tokens or 0),
            speed=request.prefill_speed,
            ended_early=request.outcome in ("aborted", "unfinished", "error"),
            client_left=request.outcome == "aborted" and not has_failed,
            has_failed=has_failed,
            miss=miss,
            # A request that was served from memory is no evidence of anything.
            request=request if miss or request.uncached_tokens >= LEAST_LOSS else None,
        )

    @classmethod
    def from_miss(cls, miss: MissEvent, hit_tokens: int | None) -> "Turn":
        return cls(
            time=miss.time,
            prompt=miss.prompt_tokens or 0,
            cached=hit_tokens or 0,
            live=miss.live_tokens,
            common=miss.common_tokens,
            reached=miss.prompt_tokens or 0,
            cached_is_known=hit_tokens is not None,
            miss=miss,
            hit_tokens=hit_tokens,
        )

    @property
    def lost_cache_to_images(self) -> bool:
        """With a hit on disk, the images were those of the conversation that this turn displaced."""
        return self.miss is not None and self.miss.images_differ and not self.cached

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
        if self.hit_tokens:
            lines.append(Line(self.time, f"kv cache hit tokens={self.hit_tokens}"))
        if self.request:
            took = self.request.prefill_seconds
            ending = "prompt start" if took is None else f"prompt start, done in {took:.3f}s"
            lines.append(Line(self.time, f"{span_of(self.request)} {ending}"))
        return lines


@dataclass(slots=True)
class Classification:
    turn: Turn
    kind: Literal["repeat", "rewrite", "return", "new"]
    """The same prompt again, the conversation in memory with a change, a displaced conversation, or none."""
    known_tokens: int
    """How much of the prompt the server had computed before."""
    form: str = ""
    """For a rewrite, where the text changed. For a return, `side` or `rival`: what had displaced it."""
    earlier: Turn | None = None
    """The turn that was repeated or rewritten. For a return, the turn that had displaced the conversation."""
    resembles: int | None = None
    """For a new prompt, the length of a displaced conversation to which it may yet prove to belong."""
    mistaken_rewrite: Turn | None = None
    """A turn that was classified as a rewrite, and that this turn shows to be another conversation."""

    @property
    def repeated_tokens(self) -> int:
        return max(min(self.known_tokens, self.turn.prompt) - self.turn.cached, 0)


class Conversations:
    def __init__(self) -> None:
        self._turns: deque[Turn] = deque(maxlen=_REMEMBERED)
        self._displacers: deque[Turn] = deque(maxlen=_REMEMBERED)
        """Turns that pushed a conversation of length `live` out of memory."""
        self._suspects: list[Classification] = []
        """Classifications from lengths that may agree by chance. They count if the pattern goes on."""
        self._needed = 0
        """How many suspects must precede a turn of the same pattern for the pattern to be believed."""
        self._coincidences: deque[bool] = deque(maxlen=12)
        """Whether each recent suspected pattern was a coincidence. More coincidences raise `_needed`."""
        self._last_rewrite: Turn | None = None
        self._opening: int | None = None
        """The length of the opening that two different conversations were last seen to share."""

    @property
    def are_all_tiny(self) -> bool:
        return len(self._turns) >= 3 and all(turn.prompt < TINY_PROMPT for turn in self._turns)

    def classify(self, turn: Turn) -> list[Classification]:
        """The classifications of earlier turns that this turn confirms, and then its own if it needs one."""
        last = self._turns[-1] if self._turns else None
        continues = turn.live is None and turn.cached and last and turn.cached >= last.prompt
        classifications = [] if continues or turn.prompt < TINY_PROMPT else self._classify(turn, last)
        if turn.live and not (classifications and classifications[-1].kind in ("repeat", "rewrite")):
            self._displacers.append(turn)
        self._turns.append(turn)
        return classifications

    def on_restart(self) -> None:
        """A restart empties the memory, so the next cold prompt does not continue a suspected pattern."""
        self._suspects.clear()

    def take_likely_rewrites(self) -> list[Classification]:
        """The suspected rewrites to believe at the end of an excerpt, which is too short for a pattern."""
        suspects = self._suspects if len(self._suspects) <= self._needed else []
        self._suspects = []
        return [
            each
            for each in suspects
            if each.kind == "rewrite"
            and (each.turn.common or 0) > _TEMPLATE_TOKENS
            and each.turn.prompt >= each.known_tokens
        ]

    def _classify(self, turn: Turn, last: Turn | None) -> list[Classification]:
        if repeat := self._repeat(turn):
            return [repeat]
        if turn.live is None or turn.common is None:
            return self._without_miss_line(turn, last)
        rival = self._last_rewrite
        if rival and _comes_back_after(rival, turn, rival is last):
            self._last_rewrite, self._opening = None, turn.common
            self._displacers.append(rival)
        else:
            rival = None
        classifications = self._classify_miss(turn, turn.live, turn.common)
        classifications[-1].mistaken_rewrite = rival
        if classifications[-1].kind == "rewrite":
            self._last_rewrite = turn
        return classifications

    def _classify_miss(self, turn: Turn, live: int, common: int) -> list[Classification]:
        prompt = turn.prompt
        if turn.cached > common + _SLACK:
            # The disk knew more of this prompt than memory did, so memory held another conversation.
            self._suspects.clear()
            return [self._return(turn) or Classification(turn, "return", turn.cached)]
        before = self._turn_that_left(live)
        growth = (prompt - live) / max(live, 1)
        grew = prompt >= before.prompt if before else growth > -0.1
        turn.shrank = not grew
        # A checkpoint that ends just where two prompts diverge holds their shared system prompt.
        only_opening = self._is_shared_opening(common) or (
            turn.cached % _ALIGNMENT != 0 and abs(turn.cached - common) <= _SLACK < live - common
        )
        rewrite = Classification(turn, "rewrite", live, self._rewrite_form(turn, before), before)
        if not only_opening and (
            (common >= live / 2 and (grew or common >= live * 0.8))
            or (common >= max(live / 4, TINY_PROMPT) and -0.4 < growth < 0.25)
        ):
            return self._confirm(rewrite, 0)
        back = self._return(turn)
        if back and not (grew and back.known_tokens <= live):
            # After a short side request, a matching length almost surely means a return. Between
            # conversations of similar length, it may be chance.
            since = takewhile(lambda each: each is not back.earlier, reversed(self._turns))
            if live < back.known_tokens / 3 and all(each.prompt < back.known_tokens / 3 for each in since):
                return self._confirm(back, 0 if prompt < back.known_tokens * 1.1 else 1)
            return self._confirm(back, 1 if common >= _SHARED_OPENING else 2)
        if grew and growth < 0.35 and live >= TINY_PROMPT:
            if common <= _TEMPLATE_TOKENS or only_opening:
                return self._confirm(rewrite, 2)
            return self._confirm(rewrite, 0 if growth < 0.05 and live >= 4 * TINY_PROMPT else 1)
        self._drop_suspects()
        return [Classification(turn, "new", common)]

    def _repeat(self, turn: Turn) -> Classification | None:
        earlier, prompt = None, turn.prompt
        for each in self._turns:
            if each.prompt == prompt:
                earlier = each
        if turn.common is not None and turn.common >= turn.prompt - _SLACK:
            return Classification(turn, "repeat", turn.prompt, earlier=earlier)
        last = self._turns[-1] if self._turns else None
        agrees = turn.common is None or turn.common >= 0.98 * min(turn.prompt, turn.live or 0)
        # A client that retries may add a short note about the timeout to its prompt.
        if last and last.client_left and agrees and abs(turn.prompt - last.prompt) <= last.prompt / 100:
            return Classification(turn, "repeat", last.reached, earlier=last)
        if not earlier or not 0 <= turn.time - earlier.time < _RETRY_SECONDS:
            return None
        if turn.live is not None and not (earlier.ended_early and earlier.reached != turn.live):
            # The miss shows that the prompt differs from what memory held, so the equal length is chance.
            return None
        if not earlier.ended_early and earlier is not self._turns[-1]:
            return None
        got_nowhere = earlier.has_failed or (
            earlier.ended_early
            and not earlier.speed
            and 0 < turn.time - earlier.time <= _IMMEDIATE_RETRY_SECONDS
        )
        return Classification(turn, "repeat", 0 if got_nowhere else earlier.reached, earlier=earlier)

    def _without_miss_line(self, turn: Turn, last: Turn | None) -> list[Classification]:
        """Early servers log no misses, and pastes leave them out."""
        if last and not last.has_failed and last.prompt < turn.prompt < last.reached * 1.35:
            return self._confirm(Classification(turn, "rewrite", last.reached, earlier=last), 1)
        if last and len(self._turns) > 1 and not last.has_failed:
            before = self._turns[-2]
            if last.prompt * 2 < before.prompt <= turn.prompt < before.reached * 1.25:
                return self._confirm(Classification(turn, "return", before.reached, "side", last), 1)
        return [Classification(turn, "new", 0)]

    def _return(self, turn: Turn) -> Classification | None:
        has_hit = turn.cached > (turn.common or 0) + _SLACK
        candidates = list(self._displacers)[-(_REMEMBERED if has_hit else 4) :]
        reach = turn.prompt * (0.25 if has_hit else 0.15)
        least, most = max(turn.cached, turn.prompt - reach, 1), turn.prompt + _SLACK
        longest = exact = None
        for each in candidates:
            live = each.live or 0
            if live == turn.cached:
                exact = each
            if least <= live <= most:
                longest, least = each, live
        displacer = exact if not longest or exact in candidates[-3:] else longest
        if not displacer or not displacer.live:
            return None
        self._displacers.remove(displacer)
        form = "side" if displacer.prompt * 4 < displacer.live else "rival"
        return Classification(turn, "return", displacer.live, form, displacer)

    def _confirm(self, classified: Classification, needed: int) -> list[Classification]:
        """Classifies the turn as new unless `needed` turns of the same pattern came just before it."""
        if not needed:
            self._suspects.clear()
            return [classified]
        recent = list(self._turns)[-4:]
        chain = self._suspects
        if not (chain and self._follows(chain[-1], classified, recent)):
            self._drop_suspects()
            self._needed = needed + max(sum(self._coincidences) - 1, 0)
        needed = self._needed
        chain.append(classified)
        if len(chain) <= needed:
            was_just_displaced = classified.kind == "return" and classified.earlier is recent[-1]
            resembles = classified.known_tokens if was_just_displaced else None
            return [Classification(classified.turn, "new", classified.turn.common or 0, resembles=resembles)]
        confirmed = chain[:] if len(chain) == needed + 1 else [classified]
        del chain[: -needed - 2]
        for earlier in confirmed[:-1]:
            # The tokens that the turn shared with memory were charged when it was classified as new.
            earlier.turn.cached = max(earlier.turn.cached, earlier.turn.common or 0)
        return confirmed

    def _drop_suspects(self) -> None:
        if self._suspects:
            self._coincidences.append(len(self._suspects) <= self._needed)
            self._suspects.clear()

    @staticmethod
    def _follows(suspect: Classification, classified: Classification, recent: list[Turn]) -> bool:
        if suspect.kind != classified.kind:
            return False
        if classified.kind == "return":
            return any(turn is suspect.turn for turn in recent[-2 if classified.form == "side" else -1 :])
        if classified.turn.common is None:
            return suspect.turn is recent[-1]
        stuck = abs((suspect.turn.common or 0) - classified.turn.common) <= _SLACK
        return stuck and classified.turn.prompt > suspect.turn.prompt

    def _turn_that_left(self, live: int) -> Turn | None:
        """The turn that left this many tokens in memory."""
        for each in reversed(self._turns):
            if -2 <= each.reached - live <= 2:
                return each
        return None

    def _is_shared_opening(self, common: int) -> bool:
        """Whether different conversations have diverged at this length, as they do after a system prompt."""
        if self._opening and abs(common - self._opening) <= _SLACK:
            return True
        least, most = common - _SLACK, common + _SLACK
        alike = [each for each in self._turns if each.common and least <= each.common <= most]
        if common >= _SHARED_OPENING and any(each.cached > common + 2 * _SLACK for each in alike):
            return True
        return sum(each.shrank for each in alike) >= 2

    @staticmethod
    def _rewrite_form(turn: Turn, before: Turn | None) -> str:
        live, common = turn.live or 0, turn.common or 0
        if common >= (before.prompt - _SLACK if before else max(live * 0.97, live - 2048)):
            return "reply"
        return "early" if common < live / 2 else "late"


def span_of(request: RequestEvent) -> str:
    return f"ctx={request.cached_tokens}..{request.prompt_tokens}:{request.uncached_tokens}"


def _comes_back_after(rival: Turn, turn: Turn, is_next: bool) -> bool:
    """Whether the turn continues the conversation that `rival` displaced, which rules out a rewrite."""
    displaced, live, common = rival.live or 0, turn.live or 0, turn.common or 0
    if turn.cached == displaced > common + _SLACK:
        return True
    return (
        is_next
        and abs(common - (rival.common or 0)) <= _SLACK
        and 0 <= turn.prompt - displaced <= turn.prompt * 0.15
        and not 0.9 * live < turn.prompt < 1.25 * live
    )
