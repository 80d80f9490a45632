"""The recent stores and evictions, to tell which checkpoint was lost and who needed it."""

from collections import OrderedDict, deque
from dataclasses import dataclass

from ds4ctl.api import events as ev
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.turns import LEAST_LOSS, Classification
from ds4ctl.units import MIB

# Some servers spare a new file for 60 s. This is a little less, because stamps are whole seconds.
_SOON_SECONDS = 58
_SOON_STORES = 24
_NEEDED_WITHIN_SECONDS = 3600
_MOST_STORES = 2048
_MOST_OF_ONE_LENGTH = 256
_MOST_LOSSES = 64
_MANY_OPENINGS = 3
_ROUND_TOKENS = 512
_LOGGED_SIZE_ERROR = 0.006 * MIB

Removal = ev.EvictionEvent | ev.ConsumedEvent | ev.DeletionEvent


@dataclass(slots=True)
class StoredCheckpoint:
    event: ev.StoreEvent
    number: int
    """The store's place among all stores."""
    conversation: int
    opening: str | None = None
    """That of the request that stored it on its way, if the proxy tells."""


@dataclass(slots=True)
class LostCheckpoint:
    event: Removal
    tokens: int
    stored: StoredCheckpoint | None
    """None if the store was before the log began, or has been forgotten."""
    is_young: bool = False
    """Whether it was evicted unused, soon after it was stored."""

    @property
    def lines(self) -> list[Line]:
        """The store and the removal as evidence."""
        events = [self.stored.event, self.event] if self.stored else [self.event]
        return [Line(event.time, _as_logged(event)) for event in events]


def _as_logged(event: ev.StoreEvent | Removal) -> str:
    size = f" size={event.size / MIB:.2f} MiB" if event.size else ""
    match event:
        case ev.StoreEvent():
            return f"kv cache stored tokens={event.tokens} reason={event.reason}{size}"
        case ev.EvictionEvent():
            hits = "" if event.hits is None else f" hits={event.hits}"
            return f"kv cache evicted tokens={event.tokens}{hits}{size}"
        case ev.ConsumedEvent():
            return f"kv cache hit tokens={event.tokens} consumed"
        case ev.DeletionEvent():
            return f"ds4ctl deleted tokens={event.tokens} reason={event.reason}{size}"


def _may_be_same(one: ev.Event, other: ev.Event) -> bool:
    if one.file and other.file:
        return one.file == other.file
    return not (one.size and other.size) or abs(one.size - other.size) <= _LOGGED_SIZE_ERROR


class Checkpoints:
    def __init__(self) -> None:
        self._conversation = 0
        """A number for the conversation in memory. It rises with each change of conversation."""
        self._on_disk: OrderedDict[int, list[StoredCheckpoint]] = OrderedDict()
        """By length in tokens, the least recently stored first."""
        self._remembered = 0
        self._losses: deque[LostCheckpoint] = deque(maxlen=_MOST_LOSSES)
        self._rebuilt: deque[tuple[ev.StoreEvent, LostCheckpoint]] = deque(maxlen=8)
        """Stores that wrote a lost checkpoint again, which shows that it was needed."""
        self._dead_ends: deque[int] = deque(maxlen=_MOST_LOSSES)
        """The lengths of conversations that were rewritten. Their checkpoints can never match again."""
        self._stores = 0
        self._on_the_way: deque[StoredCheckpoint] = deque(maxlen=_MOST_LOSSES)
        """The cold and continued stores since the last request ended."""

    def is_on_disk(self, tokens: int) -> bool | None:
        """Whether a checkpoint of this length exists. None if the log does not say."""
        if tokens in self._on_disk:
            return True
        return False if any(loss.tokens == tokens for loss in self._losses) else None

    def forget_losses(self) -> None:
        self._losses.clear()
        self._rebuilt.clear()

    def on_conversation_change(self) -> None:
        self._conversation += 1

    def _keeps_changing(self, tokens: int) -> bool:
        """Whether no two lost files of this length were the same, as when an opening holds the time."""
        names = [loss.event.file for loss in self._losses if loss.tokens == tokens and loss.event.file]
        return len(set(names)) == len(names) >= _MANY_OPENINGS

    def on_store(self, event: ev.StoreEvent) -> None:
        self._stores += 1
        if (tokens := event.tokens or 0) < LEAST_LOSS:
            return
        same_length = self._on_disk.pop(tokens, None) or []
        if event.reason == "continued" and event.file:
            self._rebuilt += [(event, loss) for loss in self._losses if loss.event.file == event.file]
        elif event.reason == "cold" and (event.file or not (same_length or self._keeps_changing(tokens))):
            for loss in [loss for loss in self._losses if loss.tokens == tokens]:
                # The server rounds lengths to its alignment, so unrelated prompts share round lengths.
                is_distinctive = loss.is_young or tokens % _ROUND_TOKENS or (event.file and loss.event.file)
                if is_distinctive and _may_be_same(event, loss.event):
                    self._rebuilt.append((event, loss))
        same_length.append(StoredCheckpoint(event, self._stores, self._conversation))
        self._on_disk[tokens] = same_length
        if event.reason in ("cold", "continued"):
            self._on_the_way.append(same_length[-1])
        if len(same_length) > _MOST_OF_ONE_LENGTH:
            del same_length[0]
        else:
            self._remembered += 1
        if self._remembered > _MOST_STORES:
            self._remembered -= len(self._on_disk.popitem(last=False)[1])

    def on_request(self, request: ev.RequestEvent) -> None:
        """Call it after the request's diagnosis, since its own stores could not have served it."""
        while self._on_the_way:
            stored = self._on_the_way.pop()
            tokens = stored.event.tokens or 0
            # A cold checkpoint of a round length was not cut at the question, and may hold a part of it.
            may_hold_question = stored.event.reason == "cold" and tokens % _ROUND_TOKENS == 0
            if request.cached_tokens < tokens <= request.reached_tokens and not may_hold_question:
                stored.opening = request.opening

    def on_removal(self, event: Removal, evicts_first: bool) -> LostCheckpoint | None:
        if (tokens := event.tokens or 0) < LEAST_LOSS:
            return None
        loss = LostCheckpoint(event, tokens, stored := self._take(tokens, event))
        if stored:
            age, later_stores = event.time - stored.event.time, self._stores - stored.number
            loss.is_young = (
                isinstance(event, ev.EvictionEvent)
                and not event.hits
                and 0 <= age < _SOON_SECONDS
                and later_stores < _SOON_STORES
                # A `continued` checkpoint is meant to be replaced by the conversation's next one.
                and (stored.event.reason != "continued" or not (later_stores or evicts_first))
            )
        self._losses.append(loss)
        return loss

    def _take(self, tokens: int, removal: Removal) -> StoredCheckpoint | None:
        """Forget and return the store of the removed file. Among like files, the server evicts the oldest."""
        same_length = self._on_disk.get(tokens, [])
        alike = [stored for stored in same_length if _may_be_same(stored.event, removal)]
        if not alike:
            return None
        # A store whose file is unknown must not stand in for the one that names this file.
        stored = next((each for each in alike if each.event.file == removal.file), alike[0])
        self._remembered -= 1
        same_length.remove(stored)
        if not same_length:
            del self._on_disk[tokens]
        return stored

    def needed_by(self, classified: Classification, missed_at: float) -> LostCheckpoint | None:
        """The longest checkpoint that would have served this turn, had it not just been removed."""
        turn = classified.turn
        if classified.kind == "rewrite":
            self._dead_ends.append(classified.known_tokens)
        elif classified.kind == "repeat" and turn.live:
            self._dead_ends.append(turn.live)
        rebuilt = [
            loss
            for event, loss in self._rebuilt
            if event.time >= turn.time and classified.kind != "rewrite"
            # Where the proxy tells whose opening it is, an equal length is too weak a sign.
            if not turn.opening or (event.file and loss.event.file)
        ]
        self._rebuilt.clear()
        own_length = classified.known_tokens if classified.kind == "return" else None
        if classified.resembles and turn.prompt < classified.resembles * 1.1:
            own_length = classified.resembles
        least, common = turn.cached + LEAST_LOSS, turn.common or 0
        candidates = [(loss, True) for loss in rebuilt]
        opening = classified.known_tokens if classified.form == "opening" else 0
        if max(own_length or 0, common, opening) >= least:
            for loss in self._losses:
                holds_opening = loss.tokens <= opening and loss.stored and loss.stored.opening == turn.opening
                candidates.append((loss, bool(holds_opening) or loss.tokens == own_length))
        best = None
        for loss, is_needed in candidates:
            event, stored = loss.event, loss.stored
            if loss.tokens in self._dead_ends and (not stored or stored.event.reason == "evict"):
                continue
            if not is_needed and loss.tokens <= common:
                is_ours = stored.conversation == self._conversation if stored else event.time >= missed_at
                is_needed = is_ours or isinstance(event, ev.ConsumedEvent)
            is_recent = 0 <= turn.time - event.time < _NEEDED_WITHIN_SECONDS
            if is_needed and is_recent and least <= loss.tokens <= turn.prompt:
                best, least = loss, loss.tokens
        return best
