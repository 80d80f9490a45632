"""Which earlier conversation a prompt belongs to. The log has no ids, so token counts have to tell."""

from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from ds4ctl.cache.ledger.events import Event
from ds4ctl.doctor.counts import Line

TINY_PROMPT = 3072
LEAST_LOSS = 1024

_REMEMBERED = 32
# Tokenizing again moves a boundary by a few tokens.
_SLACK = 16
# Any two prompts share the chat template's opening.
_TEMPLATE_TOKENS = 4
_SHARED_OPENING = 256
_ALIGNMENT = 2048
_RETRY_SECONDS = 3600
_NO_TIME_SECONDS = 5


@dataclass(slots=True, eq=False)
class Turn:
    """A request, or in an excerpt a miss whose request is not shown."""

    time: float
    prompt: int
    cached: int = 0
    live: int | None = None
    common: int | None = None
    reached: int = 0
    """The length of the conversation in memory when this ended."""
    speed: float | None = None
    is_shown: bool = True
    """False if the log does not say how much was cached."""
    was_cut: bool = False
    was_hung_up_on: bool = False
    has_failed: bool = False
    shrank: bool = False
    """Whether it is shorter than the prompt that it displaced."""
    miss: Event | None = None
    request: dict[str, Any] | None = None
    hit: int | None = None
    """What a miss with no request went on to load."""

    @property
    def lines(self) -> list[Line]:
        """Few turns become evidence, so these are made on demand."""
        lines = []
        if self.miss:
            fields = ((name, self.miss.detail[f"{name}_tokens"]) for name in ("live", "prompt", "common"))
            said = "".join(f" {name}={number}" for name, number in fields if number is not None)
            lines.append((self.miss.time, f"live kv cache miss{said}"))
        if self.hit:
            lines.append((self.time, f"kv cache hit tokens={self.hit}"))
        if self.request:
            took = self.request["prefill_seconds"]
            ending = "prompt start" if took is None else f"prompt start, done in {took:.3f}s"
            lines.append((self.time, f"{span_of(self.request)} {ending}"))
        return lines


@dataclass(slots=True)
class Classification:
    turn: Turn
    what: Literal["repeat", "rewrite", "return", "new"]
    known: int
    """How much of the prompt the server had computed before."""
    form: str = ""
    earlier: Turn | None = None
    resembles: int | None = None
    """The length of an earlier conversation that a prompt read as new may yet belong to."""
    acquits: Turn | None = None
    """A turn that was read as a rewrite, and that this one shows to have been another conversation."""

    @property
    def loss(self) -> int:
        return max(min(self.known, self.turn.prompt) - self.turn.cached, 0)


class Conversations:
    def __init__(self) -> None:
        self._turns: deque[Turn] = deque(maxlen=_REMEMBERED)
        self._displacers: deque[Turn] = deque(maxlen=_REMEMBERED)
        """Turns that pushed a conversation of length `live` out of memory."""
        self._suspects: list[Classification] = []
        """Sizes can agree by chance, so these count only if the pattern goes on."""
        self._needed = 0
        self._were_chance: deque[bool] = deque(maxlen=12)
        """Of the last such patterns. The more came to nothing, the longer the next has to be."""
        self._rewriter: Turn | None = None
        self._opening: int | None = None
        """Where two conversations were last shown to part."""

    @property
    def are_all_tiny(self) -> bool:
        return len(self._turns) >= 3 and all(turn.prompt < TINY_PROMPT for turn in self._turns)

    def read(self, turn: Turn) -> list[Classification]:
        """The reading of this turn, after those of earlier turns that it confirms."""
        last = self._turns[-1] if self._turns else None
        continues = turn.live is None and turn.cached and last and turn.cached >= last.prompt
        readings = [] if continues or turn.prompt < TINY_PROMPT else self._read(turn, last)
        if turn.live and not (readings and readings[-1].what in ("repeat", "rewrite")):
            self._displacers.append(turn)
        self._turns.append(turn)
        return readings

    def restarted(self) -> None:
        """Memory is empty, so a cold prompt is now nobody's fault."""
        self._suspects.clear()

    def unrefuted(self) -> list[Classification]:
        """For the end of an excerpt, which is too short for a pattern to show."""
        suspects = self._suspects if len(self._suspects) <= self._needed else []
        self._suspects = []
        return [
            each
            for each in suspects
            if each.what == "rewrite"
            and (each.turn.common or 0) > _TEMPLATE_TOKENS
            and each.turn.prompt >= each.known
        ]

    def _read(self, turn: Turn, last: Turn | None) -> list[Classification]:
        if repeat := self._repeat(turn):
            return [repeat]
        if turn.live is None or turn.common is None:
            return self._without_miss_line(turn, last)
        rival = self._rewriter
        if rival and _comes_back_after(rival, turn, rival is last):
            self._rewriter, self._opening = None, turn.common
            self._displacers.append(rival)
        else:
            rival = None
        readings = self._read_miss(turn, turn.live, turn.common)
        readings[-1].acquits = rival
        if readings[-1].what == "rewrite":
            self._rewriter = turn
        return readings

    def _read_miss(self, turn: Turn, live: int, common: int) -> list[Classification]:
        prompt = turn.prompt
        if turn.cached > common + _SLACK:
            # The disk knew more of this prompt than memory did, so memory held another conversation.
            self._suspects.clear()
            return [self._return(turn) or Classification(turn, "return", turn.cached)]
        before = self._owner(live)
        growth = (prompt - live) / max(live, 1)
        grew = prompt >= before.prompt if before else growth > -0.1
        turn.shrank = not grew
        # A checkpoint that ends just where two prompts part is that of their system prompt.
        only_opening = self._is_shared_opening(common) or (
            turn.cached % _ALIGNMENT != 0 and abs(turn.cached - common) <= _SLACK < live - common
        )
        rewrite = Classification(turn, "rewrite", live, self._form(turn, before), before)
        if not only_opening and (
            (common >= live / 2 and (grew or common >= live * 0.8))
            or (common >= max(live / 4, TINY_PROMPT) and -0.4 < growth < 0.25)
        ):
            return self._confirm(rewrite, 0)
        back = self._return(turn)
        if back and not (grew and back.known <= live):
            # After a side request, a close fit can mean little else. Between equals, it may be chance.
            since = takewhile(lambda each: each is not back.earlier, reversed(self._turns))
            if live < back.known / 3 and all(each.prompt < back.known / 3 for each in since):
                return self._confirm(back, 0 if prompt < back.known * 1.1 else 1)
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
        # A client that retries may add a word on the timeout.
        if last and last.was_hung_up_on and agrees and abs(turn.prompt - last.prompt) <= last.prompt / 100:
            return Classification(turn, "repeat", last.reached, earlier=last)
        if not earlier or not 0 <= turn.time - earlier.time < _RETRY_SECONDS:
            return None
        if turn.live is not None and not (earlier.was_cut and earlier.reached != turn.live):
            return None  # Memory held that prompt or a rival, and the match in length is chance.
        if not earlier.was_cut and earlier is not self._turns[-1]:
            return None
        got_nowhere = earlier.has_failed or (
            earlier.was_cut and not earlier.speed and 0 < turn.time - earlier.time <= _NO_TIME_SECONDS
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

    def _confirm(self, reading: Classification, needed: int) -> list[Classification]:
        """`needed` is how many like turns must have come just before."""
        if not needed:
            self._suspects.clear()
            return [reading]
        recent = list(self._turns)[-4:]
        chain = self._suspects
        if not (chain and self._follows(chain[-1], reading, recent)):
            self._drop_suspects()
            self._needed = needed + max(sum(self._were_chance) - 1, 0)
        needed = self._needed
        chain.append(reading)
        if len(chain) <= needed:
            was_just_displaced = reading.what == "return" and reading.earlier is recent[-1]
            resembles = reading.known if was_just_displaced else None
            return [Classification(reading.turn, "new", reading.turn.common or 0, resembles=resembles)]
        confirmed = chain[:] if len(chain) == needed + 1 else [reading]
        del chain[: -needed - 2]
        for earlier in confirmed[:-1]:
            # What it shared with memory was accounted for when it was read as new.
            earlier.turn.cached = max(earlier.turn.cached, earlier.turn.common or 0)
        return confirmed

    def _drop_suspects(self) -> None:
        if self._suspects:
            self._were_chance.append(len(self._suspects) <= self._needed)
            self._suspects.clear()

    @staticmethod
    def _follows(suspect: Classification, reading: Classification, recent: list[Turn]) -> bool:
        if suspect.what != reading.what:
            return False
        if reading.what == "return":
            return any(turn is suspect.turn for turn in recent[-2 if reading.form == "side" else -1 :])
        if reading.turn.common is None:
            return suspect.turn is recent[-1]
        stuck = abs((suspect.turn.common or 0) - reading.turn.common) <= _SLACK
        return stuck and reading.turn.prompt > suspect.turn.prompt

    def _owner(self, live: int) -> Turn | None:
        """The turn that left this much in memory."""
        for each in reversed(self._turns):
            if -2 <= each.reached - live <= 2:
                return each
        return None

    def _is_shared_opening(self, common: int) -> bool:
        """Whether conversations known to differ have parted at this point, as after a system prompt."""
        if self._opening and abs(common - self._opening) <= _SLACK:
            return True
        least, most = common - _SLACK, common + _SLACK
        alike = [each for each in self._turns if each.common and least <= each.common <= most]
        if common >= _SHARED_OPENING and any(each.cached > common + 2 * _SLACK for each in alike):
            return True
        return sum(each.shrank for each in alike) >= 2

    @staticmethod
    def _form(turn: Turn, before: Turn | None) -> str:
        live, common = turn.live or 0, turn.common or 0
        if common >= (before.prompt - _SLACK if before else max(live * 0.97, live - 2048)):
            return "reply"
        return "early" if common < live / 2 else "late"


def span_of(request: dict[str, Any]) -> str:
    prompt, cached = request["prompt_tokens"], request["cached_tokens"]
    return f"ctx={cached}..{prompt}:{prompt - cached}"


def _comes_back_after(rival: Turn, turn: Turn, is_next: bool) -> bool:
    """Whether this goes on with the conversation that `rival` displaced. A rewritten one never comes back."""
    displaced, live, common = rival.live or 0, turn.live or 0, turn.common or 0
    if turn.cached == displaced > common + _SLACK:
        return True
    return (
        is_next
        and abs(common - (rival.common or 0)) <= _SLACK
        and 0 <= turn.prompt - displaced <= turn.prompt * 0.15
        and not 0.9 * live < turn.prompt < 1.25 * live
    )
