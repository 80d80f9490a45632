"""Guesses the conversation of a request in a bare log, from token counts. Nothing else guesses that."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import permutations, takewhile
from typing import TypeVar

from ds4ctl.api.events import StoreEvent
from ds4ctl.doctor.turns import SLACK, TINY_PROMPT, Classification, Turn, new_name
from ds4ctl.proxy.conversations import MOST_CONVERSATIONS
from ds4ctl.requests.tracker import SHUT_DOWN, WENT_AWAY

T = TypeVar("T")

_REMEMBERED = 32
# Any two prompts share the chat template's opening.
_TEMPLATE_TOKENS = 4
_SHARED_OPENING = 256
_ALIGNMENT = 2048
# Few tool results are longer.
_LONGEST_STEP = 12_000
_HABIT_TURNS = 2
_LEAST_STEP_SHARE = 0.55
_RETRY_SECONDS = 3600
_IMMEDIATE_RETRY_SECONDS = 5


class Guesser:
    def __init__(self, is_on_disk: Callable[[int], bool | None] = lambda tokens: None) -> None:
        """`is_on_disk` tells whether a checkpoint of that length exists, or None if the log does not say."""
        self._is_on_disk = is_on_disk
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
        self._lengths: dict[str, int] = {}
        """By conversation."""
        self._users: dict[str, str] = {}
        """By file, the conversation that last stored or loaded it."""
        self._stored: deque[str] = deque(maxlen=8)
        self._is_batched = False

    @property
    def are_all_tiny(self) -> bool:
        return len(self._turns) >= 3 and all(turn.prompt < TINY_PROMPT for turn in self._turns)

    def classify(self, turn: Turn) -> list[Classification]:
        """The classifications of earlier turns that this turn confirms, and then its own if it needs one."""
        last = self._turns[-1] if self._turns else None
        continues = turn.live is None and turn.cached and last and turn.cached >= last.prompt
        turn.first_prompt = turn.prompt
        if turn.live and (before := self._turn_that_left(turn.live)):
            # A chain of displaced turns would keep the whole log in memory.
            turn.displaced = replace(before, displaced=None)
        classifications = [] if continues or turn.prompt < TINY_PROMPT else self._classify(turn, last)
        if continues:
            turn.follow(last)
        for each in classifications:
            _link(each)
        self._name(turn)
        is_repeat = classifications and classifications[-1].kind == "repeat"
        if turn.live and not is_repeat and (not turn.is_rewrite or _displaces(turn)):
            self._displacers.append(turn)
        self._turns.append(turn)
        return classifications

    def _name(self, turn: Turn) -> None:
        """The lengths and the files that the server reused say more than the lengths that merely fit."""
        files = [*self._stored, turn.event.file] if turn.event and turn.event.file else [*self._stored]
        users = [self._users[file] for file in files if self._users.get(file) in self._lengths]
        ended_there = (
            name for name, length in reversed(self._lengths.items()) if abs(length - turn.cached) <= 2
        )
        if turn.event and turn.event.conversation:
            turn.conversation = turn.event.conversation  # It keeps the name that the ledger has for it.
        elif name := turn.cached and next(ended_there, None):
            turn.conversation = name
        elif users and turn.conversation not in users:
            # Many conversations can share a file, but few have the length to be this one.
            fits = (name for name in users if -SLACK <= turn.prompt - self._lengths[name] <= turn.prompt / 8)
            turn.conversation = next(fits, new_name(turn.time, turn.number))
        self._stored.clear()
        remember(self._lengths, turn.conversation, turn.reached)
        for file in files:
            remember(self._users, file, turn.conversation)

    def on_store(self, store: StoreEvent) -> None:
        if store.file and store.reason in ("cold", "continued"):
            self._stored.append(store.file)

    def on_restart(self, slots: int) -> None:
        """A restart empties the memory, so the next cold prompt does not continue a suspected pattern."""
        self._suspects.clear()
        self._is_batched = slots > 1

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
            rival.is_rewrite = False
            self._displacers.append(rival)
        else:
            rival = None
        classifications = self._classify_miss(turn, turn.live, turn.common)
        classifications[-1].mistaken_rewrite = rival
        if classifications[-1].kind == "rewrite" and classifications[-1].known_tokens == turn.live:
            self._last_rewrite = turn
        return classifications

    def _classify_miss(self, turn: Turn, live: int, common: int) -> list[Classification]:
        prompt = turn.prompt
        if turn.cached > common + SLACK:
            # The disk knew more of this prompt than memory did, so memory held another conversation.
            return self._by_the_disk(self._return(turn) or Classification(turn, "return", turn.cached))
        before = self._turn_that_left(live)
        growth = (prompt - live) / max(live, 1)
        grew = prompt >= before.prompt if before else growth > -0.1
        turn.shrank = not grew
        # A checkpoint that ends just where two prompts diverge holds their shared system prompt.
        only_opening = self._is_shared_opening(common) or (
            turn.cached % _ALIGNMENT != 0 and abs(turn.cached - common) <= SLACK < live - common
        )
        rewrite = Classification(turn, "rewrite", live, self._rewrite_form(turn, before), before)
        # Every conversation of one client shares much of its first prompt, so only more than that is proof.
        is_past_opening = before is None or common >= before.first_prompt - SLACK
        is_as_long = before is not None and abs(prompt - before.prompt) <= SLACK
        takes_a_step = is_as_long or 0 <= prompt - live <= _LONGEST_STEP
        parts_at_same_place = before and before.is_rewrite and abs(common - (before.common or 0)) <= SLACK
        if parts_at_same_place and takes_a_step and (growth < 0.35 or common > SLACK):
            return self._confirm(rewrite, 0)
        if before and self._fits_habit(turn, before):
            return self._confirm(rewrite, 0)
        if (
            parts_at_same_place
            and before
            and prompt > before.first_prompt + _LONGEST_STEP / 2
            and -0.3 < growth < 0
        ):
            return self._confirm(rewrite, 0)
        if before and before.is_follow_up and common > before.first_prompt + SLACK and not only_opening:
            return self._confirm(rewrite, 0)
        shares_much = (common >= live / 2 and (grew or common >= live * 0.8)) or (
            common >= max(live / 4, TINY_PROMPT) and -0.4 < growth < 0.25
        )
        is_second_turn = before and not before.is_follow_up and (prompt >= live or is_as_long)
        if shares_much and not only_opening and (is_past_opening or is_second_turn):
            return self._confirm(rewrite, 0)
        back = self._return(turn)
        if back and (classifications := self._judge_return(back, grew and back.known_tokens <= live)):
            return classifications
        if before and before.is_follow_up and takes_a_step and growth < 0.35 and common > _TEMPLATE_TOKENS:
            # A new conversation would be about as long as this one was at first.
            is_well_along = live >= before.first_prompt + TINY_PROMPT
            return self._confirm(rewrite, 0 if is_well_along or not only_opening else 1)
        if grew and growth < 0.35 and live >= TINY_PROMPT:
            if common <= _TEMPLATE_TOKENS or only_opening:
                return self._confirm(rewrite, 2)
            return self._confirm(rewrite, 0 if growth < 0.05 and live >= 4 * TINY_PROMPT else 1)
        self._drop_suspects()
        is_like_first = before and abs(prompt - before.first_prompt) <= before.first_prompt / 10
        is_in_doubt = bool(before and before.is_follow_up and -0.4 < growth < 0.35 and not is_like_first)
        return [Classification(turn, "new", common, is_in_doubt=is_in_doubt)]

    def _fits_habit(self, turn: Turn, before: Turn) -> bool:
        """Whether the prompt parts just where this client keeps changing its text, and is no first prompt."""
        here = [each for each in self._turns if each.common == turn.common]
        alike = [each for each in here if each.is_rewrite and not _displaces(each)]
        # Unrelated prompts share an opening too, but few are just a little longer than the one before.
        steps = sum(_is_small_step(each) for each in here)
        if steps < _LEAST_STEP_SHARE * len(here):
            return False
        if len(alike) < _HABIT_TURNS or before.prompt < TINY_PROMPT or not self.misses_every_turn():
            return False
        shortest = min(each.first_prompt for each in alike)
        return turn.prompt > min(before.prompt, shortest + TINY_PROMPT)

    def misses_every_turn(self) -> bool:
        """Whether most recent turns that went on from an earlier one had changed it."""
        recent = [each for each in list(self._turns)[-16:] if each.prompt >= TINY_PROMPT]
        reused = sum(each.is_follow_up and not each.is_rewrite and not each.is_repeat for each in recent)
        return sum(each.is_rewrite for each in recent) >= reused + _HABIT_TURNS

    def _judge_return(self, back: Classification, fits_memory_better: bool) -> list[Classification]:
        """Returns nothing if the prompt is better explained in another way."""
        turn, displacer, length = back.turn, back.earlier, back.known_tokens
        live, common, is_on_disk = turn.live or 0, turn.common or 0, self._is_on_disk(length)
        was_under_way = displacer and displacer.displaced and displacer.displaced.is_follow_up
        if is_on_disk is False and self.misses_every_turn() and not fits_memory_better:
            return self._by_the_disk(back)
        if is_on_disk is False and was_under_way and not (fits_memory_better and self._rewrites_lately()):
            return self._confirm(back, 0)
        if fits_memory_better:
            return []
        if is_on_disk:
            return self._by_the_disk(back)
        # After a short side request, a matching length almost surely means a return. Between
        # conversations of similar length, it may be chance.
        since = takewhile(lambda each: each is not displacer, reversed(self._turns))
        if live < length / 3 and all(each.prompt < length / 3 for each in since):
            return self._confirm(back, 0 if turn.prompt < length * 1.1 else 1)
        return self._confirm(back, 1 if common >= _SHARED_OPENING else 2)

    def _by_the_disk(self, back: Classification) -> list[Classification]:
        """A conversation that came back unchanged would have loaded its checkpoint, if that is on disk."""
        turn, displacer, length = back.turn, back.earlier, back.known_tokens
        would_have_missed = self._is_on_disk(length) or self.misses_every_turn()
        if turn.cached >= length - SLACK or not turn.cached_is_known or not would_have_missed:
            return self._confirm(back, 0)
        earlier, last = displacer and displacer.displaced, self._rewrites_lately()
        form = (
            self._rewrite_form(last, last.displaced)
            if last
            else "early"
            if turn.cached < length / 2
            else "late"
        )
        # Straight after a side request, a prompt of a long conversation's length is that conversation, unless
        # it loaded the opening, as a new one would.
        follows_side = (
            earlier
            and displacer is self._turns[-1]
            and displacer.prompt < TINY_PROMPT <= earlier.first_prompt - turn.cached
        )
        is_likely = earlier and (
            earlier.is_rewrite
            or self.misses_every_turn()
            or ((last or follows_side) and length >= earlier.first_prompt + TINY_PROMPT)
        )
        classifications = self._confirm(
            Classification(turn, "rewrite", length, form, earlier), 0 if is_likely else 2
        )
        if displacer and classifications[-1].kind == "new":
            self._displacers.append(displacer)
        return classifications

    def _rewrites_lately(self) -> Turn | None:
        """The last of the recent turns that changed the conversation in memory."""
        recent = list(self._turns)[-12:]
        return next((each for each in reversed(recent) if each.is_rewrite and not _displaces(each)), None)

    def _repeat(self, turn: Turn) -> Classification | None:
        earlier, prompt = None, turn.prompt
        for each in self._turns:
            if each.prompt == prompt:
                earlier = each
        # A reply that comes back trimmed also agrees nearly to the end, but it makes the prompt longer.
        is_longer = (
            not earlier and turn.displaced and turn.prompt > max(turn.displaced.prompt, turn.common or 0)
        )
        if turn.common is not None and turn.common >= turn.prompt - SLACK and not is_longer:
            return Classification(turn, "repeat", turn.prompt, earlier=earlier)
        last = self._turns[-1] if self._turns else None
        agrees = turn.common is None or turn.common >= 0.98 * min(turn.prompt, turn.live or 0)
        # A client that retries may add a short note about the timeout to its prompt.
        if last and last.client_left and agrees and abs(turn.prompt - last.prompt) <= last.prompt / 100:
            return Classification(turn, "repeat", last.reached, earlier=last)
        if not earlier or not 0 <= turn.time - earlier.time < _RETRY_SECONDS:
            return None
        if self._is_batched and _overlap([each for each in (*self._turns, turn) if each.prompt == prompt]):
            return None  # Requests that run at the same time come from several clients.
        if turn.live is not None and not (earlier.ended_early and earlier.reached != turn.live):
            # The miss shows that the prompt differs from what memory held, so the equal length is chance.
            return None
        if not earlier.ended_early and earlier is not self._turns[-1]:
            return None
        lost_its_server = earlier.event and earlier.event.error in (SHUT_DOWN, WENT_AWAY)
        got_nowhere = (
            lost_its_server
            or earlier.has_failed
            or (
                earlier.ended_early
                and not earlier.speed
                and 0 < turn.time - earlier.time <= _IMMEDIATE_RETRY_SECONDS
            )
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
        has_hit = turn.cached > (turn.common or 0) + SLACK
        candidates = list(self._displacers)
        least, most = max(turn.cached, 1), turn.prompt + SLACK
        longest = exact = None
        is_unsteady = self.misses_every_turn()
        for age, each in enumerate(reversed(candidates)):
            live, reach = each.live or 0, turn.prompt * (0.25 if has_hit else 0.15)
            was_under_way = each.displaced and each.displaced.is_follow_up
            if is_unsteady and each.displaced:
                # The client may send back less of a reply than the server wrote.
                live = min(live, max(each.displaced.prompt + 1, turn.prompt))
            if was_under_way or is_unsteady:
                reach = max(reach, min(turn.prompt * 0.35, _LONGEST_STEP))
            if live == turn.cached:
                exact = exact or each
            is_recent = has_hit or age < (12 if was_under_way else 4)
            if is_recent and max(least, turn.prompt - reach) <= live <= most:
                longest, least = each, live + 1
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
            turn = classified.turn
            return [Classification(turn, "new", turn.common or 0, resembles=resembles, is_in_doubt=True)]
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
        if any(each.known_tokens != each.turn.live for each in (suspect, classified)):
            # Another request came between them, so `common` says nothing of where the text changed.
            return classified.earlier is not None and classified.earlier.prompt == suspect.turn.prompt
        stuck = abs((suspect.turn.common or 0) - classified.turn.common) <= SLACK
        return stuck and classified.turn.prompt > suspect.turn.prompt

    def _turn_that_left(self, live: int) -> Turn | None:
        """The turn that left this many tokens in memory."""
        for each in reversed(self._turns):
            if -2 <= each.reached - live <= 2:
                return each
        return None

    def _is_shared_opening(self, common: int) -> bool:
        """Whether different conversations have diverged at this length, as they do after a system prompt."""
        if self._opening and abs(common - self._opening) <= SLACK:
            return True
        least, most = common - SLACK, common + SLACK
        alike = [each for each in self._turns if each.common and least <= each.common <= most]
        if common >= _SHARED_OPENING and any(each.cached > common + 2 * SLACK for each in alike):
            return True
        return sum(each.shrank for each in alike) >= 2

    @staticmethod
    def _rewrite_form(turn: Turn, before: Turn | None) -> str:
        live, common = turn.live or 0, turn.common or 0
        if common >= (before.prompt - SLACK if before else max(live * 0.97, live - 2048)):
            return "reply"
        return "early" if common < live / 2 else "late"


def remember(known: dict[str, T], key: str, value: T) -> None:
    known.pop(key, None)
    known[key] = value
    if len(known) > MOST_CONVERSATIONS:
        del known[next(iter(known))]


def _link(classified: Classification) -> None:
    """Joins the turn to the conversation that it was found to belong to."""
    turn, earlier = classified.turn, classified.earlier
    if classified.kind == "return" and earlier:
        turn.follow(earlier.displaced, is_return=True)
    elif classified.kind == "rewrite":
        turn.follow(earlier)
        turn.is_rewrite, turn.rewritten_length = True, classified.known_tokens
    elif classified.kind == "repeat" and earlier:
        turn.is_repeat, turn.conversation = True, earlier.conversation
        turn.first_prompt, turn.is_follow_up = earlier.first_prompt, earlier.is_follow_up


def _overlap(turns: list[Turn]) -> bool:
    return any(
        one.event and one.time <= other.time <= one.event.time for one, other in permutations(turns, 2)
    )


def _is_small_step(turn: Turn) -> bool:
    return turn.displaced is not None and turn.displaced.prompt < turn.prompt < turn.displaced.prompt * 1.25


def _displaces(rewrite: Turn) -> bool:
    """Whether the conversation that it changed was on disk, and another was in memory."""
    return rewrite.live is not None and rewrite.rewritten_length != rewrite.live


def _comes_back_after(rival: Turn, turn: Turn, is_next: bool) -> bool:
    """Whether the turn continues the conversation that `rival` displaced, which rules out a rewrite."""
    displaced, live, common = rival.live or 0, turn.live or 0, turn.common or 0
    if turn.cached == displaced > common + SLACK:
        return True
    return (
        is_next
        and abs(common - (rival.common or 0)) <= SLACK
        and 0 <= turn.prompt - displaced <= turn.prompt * 0.15
        and not 0.9 * live < turn.prompt < 1.25 * live
    )
