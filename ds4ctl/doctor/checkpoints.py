"""The recent stores and evictions, to tell which checkpoint was lost and who needed it."""

from collections import OrderedDict, deque
from dataclasses import dataclass

from ds4ctl.cache.ledger.events import Event
from ds4ctl.doctor.conversations import LEAST_LOSS, Classification
from ds4ctl.doctor.counts import Line
from ds4ctl.units import MIB

# Just under the 60 s for which a guarding server spares a file, since stamps are whole seconds.
SOON_SECONDS = 58
_SOON_STORES = 24
_NEEDED_WITHIN_SECONDS = 1800
_MOST_STORES = 2048
_MOST_TWINS = 256
_MOST_LOSSES = 64
_LOGGED_SIZE_ERROR = 0.006 * MIB


@dataclass(slots=True)
class Stored:
    event: Event
    number: int
    conversation: int


@dataclass(slots=True)
class Loss:
    event: Event
    tokens: int
    stored: Stored | None
    is_young: bool = False

    @property
    def lines(self) -> list[Line]:
        return [line_of(event) for event in (self.stored and self.stored.event, self.event) if event]


def line_of(event: Event) -> Line:
    detail = event.detail
    size = f" size={event.size / MIB:.2f} MiB" if event.size else ""
    match event.kind:
        case "store":
            text = f"kv cache stored tokens={event.tokens} reason={detail['reason']}{size}"
        case "eviction":
            hits = "" if detail["hits"] is None else f" hits={detail['hits']}"
            text = f"kv cache evicted tokens={event.tokens}{hits}{size}"
        case "consumed":
            text = f"kv cache hit tokens={event.tokens} consumed"
        case _:
            text = f"ds4ctl deleted tokens={event.tokens} reason={detail['reason']}{size}"
    return event.time, text


def _may_be_same(one: Event, other: Event) -> bool:
    if one.file and other.file:
        return one.file == other.file
    return not (one.size and other.size) or abs(one.size - other.size) <= _LOGGED_SIZE_ERROR


class Checkpoints:
    def __init__(self) -> None:
        self.conversation = 0
        """Counts the changes of conversation in memory."""
        self._on_disk: OrderedDict[int, list[Stored]] = OrderedDict()
        """By length in tokens, the least recently stored first."""
        self._remembered = 0
        self._losses: deque[Loss] = deque(maxlen=_MOST_LOSSES)
        self._rebuilt: deque[tuple[Event, Loss]] = deque(maxlen=8)
        self._stores = 0

    def stored(self, event: Event) -> None:
        self._stores += 1
        if (tokens := event.tokens or 0) < LEAST_LOSS:
            return
        twins = self._on_disk.pop(tokens, None) or []
        if event.detail["reason"] == "cold" and (event.file or not twins):
            for loss in [loss for loss in self._losses if loss.tokens == tokens]:
                # Lengths that are cut to the alignment are shared by unrelated prompts.
                is_telling = loss.is_young or tokens % 512 or (event.file and loss.event.file)
                if is_telling and _may_be_same(event, loss.event):
                    self._rebuilt.append((event, loss))
        twins.append(Stored(event, self._stores, self.conversation))
        self._on_disk[tokens] = twins
        if len(twins) > _MOST_TWINS:
            del twins[0]
        else:
            self._remembered += 1
        if self._remembered > _MOST_STORES:
            self._remembered -= len(self._on_disk.popitem(last=False)[1])

    def removed(self, event: Event, evicts_first: bool) -> Loss | None:
        if (tokens := event.tokens or 0) < LEAST_LOSS:
            return None
        loss = Loss(event, tokens, stored := self._take(tokens, event))
        if stored:
            age, later_stores = event.time - stored.event.time, self._stores - stored.number
            loss.is_young = (
                event.kind == "eviction"
                and not event.detail["hits"]
                and 0 <= age < SOON_SECONDS
                and later_stores < _SOON_STORES
                # A checkpoint from along the way is meant to give way to the next.
                and (stored.event.detail["reason"] != "continued" or not (later_stores or evicts_first))
            )
        self._losses.append(loss)
        return loss

    def _take(self, tokens: int, removal: Event) -> Stored | None:
        """Of files that look alike, the server evicts the oldest."""
        twins = self._on_disk.get(tokens, [])
        for at, twin in enumerate(twins):
            if _may_be_same(twin.event, removal):
                self._remembered -= 1
                del twins[at]
                if not twins:
                    del self._on_disk[tokens]
                return twin
        return None

    def needed_by(self, reading: Classification, missed_at: float) -> Loss | None:
        """The longest checkpoint that would have served this turn, had it not just been removed."""
        turn = reading.turn
        rebuilt = [
            loss for event, loss in self._rebuilt if event.time >= turn.time and reading.what != "rewrite"
        ]
        self._rebuilt.clear()
        own_length = reading.known if reading.what == "return" else None
        if reading.resembles and turn.prompt < reading.resembles * 1.1:
            own_length = reading.resembles
        least, common = turn.cached + LEAST_LOSS, turn.common or 0
        candidates = [(loss, True) for loss in rebuilt]
        if max(own_length or 0, common) >= least:
            candidates += [(loss, loss.tokens == own_length) for loss in self._losses if loss.tokens >= least]
        best = None
        for loss, is_needed in candidates:
            event, stored = loss.event, loss.stored
            if not is_needed and loss.tokens <= common:
                is_ours = stored.conversation == self.conversation if stored else event.time >= missed_at
                is_needed = is_ours or event.kind == "consumed"
            is_recent = 0 <= turn.time - event.time < _NEEDED_WITHIN_SECONDS
            if is_needed and is_recent and least <= loss.tokens <= turn.prompt:
                best, least = loss, loss.tokens
        return best
