"""The vocabulary in a GGUF file, if it is of a known family."""

from pathlib import Path
from typing import NamedTuple

from ds4ctl.ds4.families.deepseek_v4 import FAMILY as V4
from ds4ctl.ds4.family import Family
from ds4ctl.ds4.gguf import read_metadata
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.errors import BadInput

_TOKENS, _MERGES = "tokenizer.ggml.tokens", "tokenizer.ggml.merges"

# GPT-2's spelling: a printable byte stands for itself, and the others for U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256)
)


class Vocabulary(NamedTuple):
    ranks: dict[bytes, int]
    """The id of each byte and of each merge's result."""
    markers: dict[str, int]
    model_ids: tuple[int, ...]
    """What this model's checkpoints may have in their headers."""
    family: Family


def read_vocabulary(model: Path) -> Vocabulary:
    file = inspect_model(model)
    if not (family := file.family if file.architecture else V4):
        raise _cannot_count(model, f"its model family is {file.architecture[:40]!r}")
    metadata = read_metadata(model, (_TOKENS, _MERGES))
    for key in (_TOKENS, _MERGES):
        if not isinstance(array := metadata.get(key), list) or not all(type(item) is str for item in array):
            raise _cannot_count(model, f"it has no {key}")
    ids = {token: number for number, token in enumerate(metadata[_TOKENS])}
    absent = [marker for marker in family.special_tokens if marker not in ids]
    if absent and family.has_checked_counts:
        raise _cannot_count(model, f"its vocabulary lacks {absent[0]}, so it is of another model family")
    try:
        ranks = {bytes([byte]): ids[chr(code)] for code, byte in _BYTE_OF.items()}
        last = -1
        for merge in metadata[_MERGES]:
            token = merge.replace(" ", "", 1)
            # tiktoken merges the lowest id first, and ds4 the earliest merge.
            if ids[token] <= last and family.has_checked_counts:
                raise _cannot_count(model, "its token ids do not rise in the order of its merges")
            last = ranks[token.translate(_BYTE_OF).encode("latin-1")] = ids[token]
    except (KeyError, UnicodeEncodeError):
        raise _cannot_count(model, "its vocabulary is not a byte-level BPE") from None
    markers = {marker: ids[marker] for marker in family.special_tokens if marker in ids}
    return Vocabulary(ranks, markers, file.model_ids or family.model_ids, family)


def _cannot_count(model: Path, why: str) -> BadInput:
    return BadInput(
        f"Cannot count tokens for {model}: {why}.",
        "Read usage.prompt_tokens in the server's reply instead.",
    )
