"""ds4's tokenizer: its own way of splitting text, then byte-pair merges by tiktoken."""

import re
from collections.abc import Iterable, Iterator

import tiktoken

from ds4ctl.prompt.source import character_start
from ds4ctl.prompt.vocabulary import Vocabulary
from ds4ctl.units import KIB

_NOTHING = b"(?!)"
_PUNCTUATION = r"!-/:-@\[-`{-~"
_SPACE = r"[ \t\n\r\x0B\x0C]"
WINDOW_BYTES = 256 * KIB
# Merging takes tens of bytes of memory for each byte, so a long text is tokenized a window at a time.
# The tokens near a window's end may change once the text goes on, so the next window reads them again.
_OVERLAP_BYTES = 2 * KIB
_MOST_TRIES = 64


def _splitter(cjk: str, letter: str, not_ascii: str, many: str) -> str:
    """Unlike DeepSeek's own, it takes every character outside ASCII for a letter."""
    return "|".join(
        (
            "[0-9]{1,3}",
            cjk + many,
            f"[{_PUNCTUATION}][A-Za-z]+",
            rf"[\x00-\x09\x0B\x0C\x0E-\x20\x7F]?{letter}{many}",
            rf"[ ]?[{_PUNCTUATION}]+[\r\n]*",
            rf"{_SPACE}*[\r\n]",
            f"{_SPACE}+(?={_SPACE}[!-/:-~{not_ascii}])",
            f"{_SPACE}+",
            r"[\x00-\x7F]",
        )
    )


def _low_bits(low: int, high: int) -> str:
    """Any byte whose low six bits are in this range."""
    return "[" + "".join(rf"\x{top + low:02x}-\x{top + high:02x}" for top in range(0, 256, 64)) + "]"


_TEXT_SPLITTER = _splitter(
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]", r"[A-Za-z\x{80}-\x{10FFFF}]", r"\x{80}-\x{10FFFF}", "+"
)
# The same for invalid UTF-8. ds4 believes a lead byte, and takes whatever follows for the character's rest.
_CJK_BYTES = "|".join(
    rf"(?:[\xe{low}-\xe{high}]|\xf0{_low_bits(low, high)}){rest}"
    for low, high, rest in (
        (3, 3, _low_bits(1, 3) + "."),
        (4, 4, _low_bits(0x38, 0x3F) + "."),
        (5, 8, ".."),
        (9, 9, f"(?:{_low_bits(0, 0x3D)}.|{_low_bits(0x3E, 0x3E)}{_low_bits(0, 0x25)})"),
    )
)
_LETTER_BYTES = r"(?:[A-Za-z]|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xf7]...|[\x80-\xff])"
_BYTE_SPLITTER = re.compile(
    _splitter(f"(?:{_CJK_BYTES})", _LETTER_BYTES, r"\x80-\xff", "++").encode(), re.DOTALL
)


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, aliases: Iterable[tuple[str, str]] = ()) -> None:
        self.family, ids = vocabulary.family, vocabulary.markers
        ids = ids | {alias: ids[marker] for alias, marker in aliases if marker in ids}
        self._marker_ids = {marker.encode(): number for marker, number in ids.items()}
        self._marker = re.compile(b"(" + (b"|".join(map(re.escape, self._marker_ids)) or _NOTHING) + b")")
        self._encoding = tiktoken.Encoding(
            "ds4",
            pat_str=self.family.splitter or _TEXT_SPLITTER,
            mergeable_ranks=vocabulary.ranks,
            special_tokens={},
        )
        self.longest_token = max(map(len, [*vocabulary.ranks, *self._marker_ids]))
        self.merges = len(vocabulary.ranks) - 256
        self.model_ids = vocabulary.model_ids

    def encode(self, text: bytes) -> list[int]:
        return [token for batch, _ in self._batches(text) for token in batch]

    def count(self, text: bytes) -> int:
        """Unlike `encode`, this needs no memory for the tokens."""
        return sum(len(batch) for batch, _ in self._batches(text))

    def sizes(self, text: bytes) -> list[int]:
        """How many bytes each token covers."""
        sizes: list[int] = []
        for batch, marker in self._batches(text):
            sizes += map(len, [marker] if marker else self._encoding.decode_tokens_bytes(batch))
        return sizes

    def _batches(self, text: bytes) -> Iterator[tuple[list[int], bytes | None]]:
        """A marker's token with its spelling, or some tokens of the text between two markers."""
        for segment in filter(None, self._marker.split(text)):
            if segment in self._marker_ids:
                yield [self._marker_ids[segment]], segment
                continue
            start = 0
            while len(segment) - start > WINDOW_BYTES:
                window = segment[start : character_start(segment, start + WINDOW_BYTES, -1)]
                tokens, size = self._settled_tokens(window)
                yield tokens, None
                start += size
            yield self._encode_stretch(segment[start:]), None

    def _settled_tokens(self, window: bytes) -> tuple[list[int], int]:
        """The tokens and bytes up to a point from which the rest can be tokenized alone.

        Not every token's start is such a point: one inside a group of digits would regroup them.
        """
        tokens = self._encode_stretch(window)
        count, size, tries = len(tokens), len(window), 0
        while count > 1 and tries < _MOST_TRIES:
            count -= 1
            size -= len(self._encoding.decode_single_token_bytes(tokens[count]))
            if len(window) - size >= _OVERLAP_BYTES and character_start(window, size, 1) == size:
                if self._encode_stretch(window[size:]) == tokens[count:]:
                    break
                tries += 1
        return tokens[:count], size

    def _encode_stretch(self, stretch: bytes) -> list[int]:
        try:
            return self._encoding.encode(stretch.decode(), disallowed_special=())
        except ValueError:
            # Invalid UTF-8, or a run too long for tiktoken's splitter. No public method merges bytes.
            merge = self._encoding._encode_single_piece
            return [token for piece in _BYTE_SPLITTER.finditer(stretch) for token in merge(piece[0])]
