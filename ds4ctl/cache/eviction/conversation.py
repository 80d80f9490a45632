"""When each conversation will be back, and whether it will come back changed, judged by its requests so far.

Time is counted in turns, which are requests to the server. Conversations that take turns keep their order
when the server slows down or everybody goes to lunch, so in turns they keep their rhythm too.
"""

import math
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from ds4ctl.api.events import GUESS
from ds4ctl.cache.eviction.lineage import Lineage
from ds4ctl.proxy.conversations import MOST_CONVERSATIONS

USUAL_PAUSE_SECONDS = 30
USUAL_REPLY_TOKENS = 150
# A turn counts as this long when a conversation is compared with a file that no record tells of.
_TURN_SECONDS = 10
# A conversation has lost its rhythm once it has been away this many times as long as usual.
_PATIENCE = 2.5
# Until the first conversation returns, this many of the latest turns may be the start of a rotation.
_FIRST_ROUND_TURNS = 64
# The soonest that a conversation comes back: one other request, and then its own.
_NEXT_TURNS = 2
# Each observation leaves the earlier ones this much of their weight.
_MEMORY = 0.97
# What is known of all conversations counts as much as this many observations of one.
_COMMON_WEIGHT = 4
# The longer a reply, the likelier a coding agent is to send it back changed. Half of this length are.
_OFTEN_REWRITTEN_REPLY_TOKENS = 700
_LEAST_REWRITES, _MOST_REWRITES = 0.1, 0.97
# That rule counts as much as this many rewrites that were seen on the node.
_RULE_WEIGHT = 0.3
# The log's count of a conversation's tokens can leave out those that end its turn.
_END_OF_TURN_TOKENS = 16


class ServedRequest(NamedTuple):
    """A request that has ended, or that the server is working on."""

    conversation: str
    file: str | None
    """The last checkpoint that it loaded or saved."""
    cached_tokens: int
    prompt_tokens: int
    output_tokens: int
    is_rewrite: bool | None = None
    """Whether it changed what went before it. Only the proxy can tell."""


class _Ratio(NamedTuple):
    """A ratio of two sums in which older observations fade."""

    total: float = 0
    weight: float = 0

    def plus(self, value: float, weight: float = 1) -> "_Ratio":
        return _Ratio(self.total * _MEMORY + value, self.weight * _MEMORY + weight)

    def leaning_on(self, value: float, weight: float) -> float:
        return (self.total + value * weight) / (self.weight + weight)


class _Habits(NamedTuple):
    absence: _Ratio = _Ratio()
    """The mean logarithm of the turns that it takes to come back after others were served."""
    rewrites: _Ratio = _Ratio()
    """The rewrites that were seen, over those that the lengths of the replies led one to expect."""

    def after(self, turns: int, reply_tokens: int, is_rewrite: bool | None) -> "_Habits":
        return _Habits(
            self.absence.plus(math.log(turns)) if turns > 1 else self.absence,
            self.rewrites
            if is_rewrite is None
            else self.rewrites.plus(is_rewrite, rewrite_chance(reply_tokens)),
        )


class Conversation(NamedTuple):
    file: str | None = None
    """The last checkpoint that it loaded or saved."""
    tokens: int = 0
    reply_tokens: int = USUAL_REPLY_TOKENS
    turn: int = 0
    habits: _Habits = _Habits()

    def ends_at(self, tokens: int) -> bool:
        return abs(self.tokens - tokens) <= _END_OF_TURN_TOKENS


class Forecast(NamedTuple):
    conversation: Conversation
    seconds: float
    """Until its next request."""
    rewrite_chance: float
    is_expected: bool
    """Whether its request waits already, or it has kept to its rhythm."""
    is_in_memory: bool


def rewrite_chance(reply_tokens: int) -> float:
    return max(reply_tokens / (reply_tokens + _OFTEN_REWRITTEN_REPLY_TOKENS), _LEAST_REWRITES)


class Conversations:
    def __init__(self) -> None:
        self._by_name: dict[str, Conversation] = {}
        """The one that was last served is last."""
        self._in_memory: tuple[str, ...] = ()
        self._slots, self._turn, self._habits = 1, 0, _Habits()

    @property
    def in_memory(self) -> list[Conversation]:
        return [self._by_name[name] for name in self._in_memory]

    def served(self, request: ServedRequest) -> None:
        name, self._turn = request.conversation, self._turn + 1
        last = self._by_name.pop(name, Conversation())
        habits = last.habits
        if last.turn:
            seen = self._turn - last.turn, last.reply_tokens, request.is_rewrite
            habits, self._habits = habits.after(*seen), self._habits.after(*seen)
        # A hit in memory touches no file, so the conversation goes on from the same checkpoint.
        file = request.file or (last.file if request.cached_tokens else None)
        reply = request.output_tokens or last.reply_tokens
        tokens = request.prompt_tokens + reply
        self._by_name[name] = Conversation(file, tokens, reply, self._turn, habits)
        self._in_memory = (*(other for other in self._in_memory if other != name), name)[-self._slots :]
        # An older one would come back under a new name, since the proxy has forgotten it.
        if len(self._by_name) > MOST_CONVERSATIONS + self._slots:
            del self._by_name[next(iter(self._by_name))]

    def after(self, running: Sequence[ServedRequest]) -> "Conversations":
        """A copy in which these requests have been served."""
        later = copy(self)
        later._by_name = dict(self._by_name)
        for request in running:
            later.served(request._replace(conversation=later._name_of(request)))
        return later

    def _name_of(self, request: ServedRequest) -> str:
        """Until a request is named, it is taken to continue the conversation that it resumed from."""
        if request.conversation.startswith(GUESS) and request.cached_tokens:
            for name, each in reversed(self._by_name.items()):
                if each.file == request.file if request.file else each.ends_at(request.cached_tokens):
                    return name
        return request.conversation

    def left_memory(self, file: str, tokens: int) -> str | None:
        """Returns the name of the conversation that was saved whole. The log gives only its length."""
        for name in self._in_memory:
            if self._by_name[name].ends_at(tokens):
                self._by_name[name] = self._by_name[name]._replace(file=file)
                self._in_memory = tuple(other for other in self._in_memory if other != name)
                return name
        return None

    def restarted(self, slots: int) -> None:
        self._slots, self._in_memory = slots, ()

    def fall_back(self, lineage: Lineage) -> None:
        """Move each conversation whose file has gone to its nearest ancestor, while the lineage knows it."""
        for name, conversation in self._by_name.items():
            if conversation.file not in lineage.nodes and (nearest := lineage.nearest(conversation.file)):
                self._by_name[name] = conversation._replace(file=nearest.name)

    def forecasts(self, waiting: Sequence[str]) -> list[Forecast]:
        """There is one for each conversation that has had a checkpoint. `waiting` is the queue, in order."""
        return [self._forecast(name, waiting) for name, each in self._by_name.items() if each.file]

    def _forecast(self, name: str, waiting: Sequence[str]) -> Forecast:
        conversation = self._by_name[name]
        turns = self._turns_until(conversation)
        if name in waiting:
            turns = waiting.index(name) + 1
        elif turns:
            turns = max(turns, len(waiting) + 1)  # It has yet to join the queue.
        if turns:
            seconds = turns * _TURN_SECONDS
        else:
            # The longer it has been quiet, the longer it is likely to stay so.
            seconds = max(self._turn - conversation.turn, len(waiting)) * _TURN_SECONDS + USUAL_PAUSE_SECONDS
        tendency = conversation.habits.rewrites.leaning_on(
            self._habits.rewrites.leaning_on(1, _RULE_WEIGHT), _COMMON_WEIGHT
        )
        chance = min(rewrite_chance(conversation.reply_tokens) * tendency, _MOST_REWRITES)
        return Forecast(conversation, seconds, chance, bool(turns), name in self._in_memory)

    def _turns_until(self, conversation: Conversation) -> float | None:
        """None if it has lost its rhythm."""
        away, common = self._turn - conversation.turn, self._habits.absence
        if not common.weight:
            return away + _NEXT_TURNS if away < _FIRST_ROUND_TURNS else None
        usual = math.exp(conversation.habits.absence.leaning_on(common.total / common.weight, _COMMON_WEIGHT))
        # A rhythm is never exact, so each turn that passes brings it only half a turn nearer.
        return usual - min(away, usual) / 2 if away <= _PATIENCE * usual else None
