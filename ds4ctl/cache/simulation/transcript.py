"""The simulator's stand-in for text: token counts, and where each stretch of them was first written."""

from bisect import bisect_left
from collections.abc import Sequence

from ds4ctl.cache.eviction.lineage import BLOCK
from ds4ctl.cache.simulation.workload import WorkloadRequest

_BYTES_PER_TOKEN = 4
_SHARED = 0
_POSITIONS = 2**32


class Transcript:
    """A conversation at one moment. Two agree up to a position if the same stretch covers it in both."""

    def __init__(
        self, ends: list[int], stretches: list[int], opening: int, blocks: list[int], kept: int = 0
    ) -> None:
        self._ends, self._stretches = ends, stretches
        self.kept = kept
        """Tokens that it has in common with the transcript that it follows."""
        self.opening = opening
        """Tokens up to the model's first turn."""
        self.tokens = ends[-1]
        self.blocks = blocks + [self.digest(k * BLOCK) for k in range(len(blocks), self._bytes // BLOCK + 1)]

    @property
    def _bytes(self) -> int:
        return self.tokens * _BYTES_PER_TOKEN

    def digest(self, length: int) -> int:
        stretch = (
            self._stretches[bisect_left(self._ends, -(-length // _BYTES_PER_TOKEN))] if length else _SHARED
        )
        return stretch * _POSITIONS + length

    def key(self, tokens: int) -> int:
        return self.digest(tokens * _BYTES_PER_TOKEN)

    def common(self, other: "Transcript") -> int:
        """How many leading tokens the two have in common."""
        lengths = range(1, min(self.tokens, other.tokens) + 1)
        return bisect_left(lengths, True, key=lambda tokens: self.key(tokens) != other.key(tokens))

    def then(self, turn: WorkloadRequest, stretch: int) -> "Transcript":
        """The conversation after this request and its reply."""
        kept = min(turn.kept, turn.prompt, self.tokens)
        shared = min(turn.shared, turn.prompt)
        if kept <= shared:
            ends, stretches, blocks = [shared], [_SHARED], []
        else:
            last = bisect_left(self._ends, kept)
            ends, stretches = [*self._ends[:last], kept], self._stretches[: last + 1]
            blocks = self.blocks[: kept * _BYTES_PER_TOKEN // BLOCK + 1]
        opening = self.opening if 0 < self.opening <= kept else turn.prompt
        return Transcript([*ends, turn.prompt + turn.output], [*stretches, stretch], opening, blocks, kept)


class Transcripts:
    def __init__(self) -> None:
        self._latest: dict[str, Transcript] = {}
        self._all: list[Transcript] = []

    def after(self, turn: WorkloadRequest) -> Transcript:
        before = self._latest.get(turn.conversation) or Transcript([0], [_SHARED], 0, [])
        if turn.follows is not None:
            before = self._all[turn.follows]
        text = self._latest[turn.conversation] = before.then(turn, _SHARED + 1 + len(self._all))
        self._all.append(text)
        return text


class Excerpt:
    """The text of a checkpoint: the start of a transcript, as the lineage sees it."""

    def __init__(self, transcript: Transcript, tokens: int) -> None:
        self._transcript = transcript
        self.length = tokens * _BYTES_PER_TOKEN
        self.blocks: Sequence[int] = transcript.blocks[: self.length // BLOCK + 1]
        self.whole = transcript.digest(self.length)
        self.opening = transcript.key(transcript.opening) if transcript.opening <= tokens else None

    def digest(self, length: int) -> int:
        return self._transcript.digest(length)
