"""The vocabulary in a GGUF file, if it is of the one family whose tokenizer we reproduce."""

from pathlib import Path
from typing import NamedTuple

from ds4ctl.ds4.gguf import read_metadata
from ds4ctl.errors import BadInput
from ds4ctl.prompt.matching import LAYERS_KEY, V4_MODEL_IDS, model_id_of
from ds4ctl.prompt.template import MARKERS

_FAMILY = "deepseek4"
_ARCHITECTURE = "general.architecture"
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


def read_vocabulary(model: Path) -> Vocabulary:
    metadata = read_metadata(model, (_ARCHITECTURE, LAYERS_KEY, _TOKENS, _MERGES))
    if (family := metadata.get(_ARCHITECTURE, _FAMILY)) != _FAMILY:
        raise _cannot_count(model, f"its model family is {str(family)[:40]!r}")
    for key in (_TOKENS, _MERGES):
        if not isinstance(array := metadata.get(key), list) or not all(type(item) is str for item in array):
            raise _cannot_count(model, f"it has no {key}")
    ids = {token: number for number, token in enumerate(metadata[_TOKENS])}
    if absent := [marker for marker in MARKERS if marker not in ids]:
        raise _cannot_count(model, f"its vocabulary lacks {absent[0]}, so it is of another model family")
    try:
        ranks = {bytes([byte]): ids[chr(code)] for code, byte in _BYTE_OF.items()}
        last = -1
        for merge in metadata[_MERGES]:
            token = merge.replace(" ", "", 1)
            # tiktoken merges the lowest id first, and ds4 the earliest merge.
            if ids[token] <= last:
                raise _cannot_count(model, "its token ids do not rise in the order of its merges")
            last = ranks[token.translate(_BYTE_OF).encode("latin-1")] = ids[token]
    except (KeyError, UnicodeEncodeError):
        raise _cannot_count(model, "its vocabulary is not a byte-level BPE") from None
    model_id = model_id_of(metadata)
    model_ids = V4_MODEL_IDS if model_id is None else (model_id,)
    return Vocabulary(ranks, {marker: ids[marker] for marker in MARKERS}, model_ids)


def _cannot_count(model: Path, why: str) -> BadInput:
    return BadInput(
        f"Cannot count tokens for {model}: {why}.",
        "Only DeepSeek V4 is supported. For another model, read usage.prompt_tokens in the server's reply.",
    )
