"""What ds4ctl knows about a family of models. Each file in `families/` fills this in for one family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Variant(NamedTuple):
    """One shape of model. Its quantisations share it."""

    model_id: int
    """The model byte in the header of its checkpoints."""
    title: str
    architecture: str
    """The GGUF's `general.architecture`."""
    api_name: str
    """Its name in /v1/models."""
    layers: int | None = None
    """Tells it from other variants of the same architecture. None matches any count."""
    checkpoint_bytes: Callable[[int], int] | None = None
    """From a number of tokens to the size of their payload. None if that is unknown."""
    prefill_chunk: int | None = None
    """Given only where it differs from the family's."""


class Markers(NamedTuple):
    """The fixed bytes that give a rendered chat its shape. An empty marker is one that the family lacks."""

    start: bytes
    system: bytes
    user: bytes
    assistant: bytes
    """Opens a reply. A conversation's opening ends with the first of these."""
    result_start: bytes
    result_end: bytes
    tools_end: bytes
    """A regular expression that ends where the server's words after the tools' schemas end."""
    effort: bytes
    """A regular expression for the words on reasoning effort that may open the system text."""
    turn_end: bytes = b""
    """Closes every turn, whoever speaks."""
    result_turn: bytes = b""
    """Opens a turn of tool results. Without it, the results stand in a user's turn."""
    pads_reasoning: bool = False
    """Whether a reply's think tags stand on lines of their own."""
    moves_system_messages: bool = True
    """Whether the server moves every system message ahead of the conversation."""


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    variants: tuple[Variant, ...]
    markers: Markers
    prefill_chunk: int
    """The most tokens that the server prefills, by default, between two lines of its log."""
    has_user_token: bool = True
    """Whether one token opens a user's turn. If so, a cold checkpoint ends before the first question."""
    context_limit: int | None = None
    context_bytes_per_token: int = 0
    """Memory for each token of context. It errs low, so that a warning can be believed. 0 if unknown."""
    window_bytes: int = 0
    """Memory that each slot takes, whatever its context."""
    buffer_bytes_per_token: int = 0
    """Memory for each token of context, times each token of the prefill chunk."""
    tensors_on_disk: tuple[str, ...] = ()
    """The file is resident up to the first of these tensors. The rest is read from disk as needed."""
    streams_from_ssd: bool = True
    """Whether every build that runs this family accepts --ssd-streaming."""
    runs_on_several_cards: bool = True
    refused_backends: tuple[str, ...] = ()
    refused_flags: tuple[str, ...] = ()
    thinking_by_name: Mapping[str, bool] = field(default_factory=dict)
    """Model names in a request that turn thinking on or off."""
    is_rendered: bool = False
    """Whether `prompt/render.py` writes this family's prompts byte for byte."""
    has_checked_counts: bool = False
    """Whether token counts have been compared with a real server's. Others are labelled as estimates."""
    splitter: str | None = None
    """A regular expression for the pieces that are tokenized one by one. None means DeepSeek's way."""
    special_tokens: tuple[str, ...] = ()
    """The strings that are one token wherever they stand."""

    @property
    def model_ids(self) -> tuple[int, ...]:
        return tuple(variant.model_id for variant in self.variants)

    def context_bytes(self, ctx: int, prefill_chunk: int | None = None) -> int:
        """An estimate of the memory for one slot."""
        buffers = self.buffer_bytes_per_token * min(prefill_chunk or self.prefill_chunk, ctx)
        return self.window_bytes + ctx * (self.context_bytes_per_token + buffers)

    def variant_for(self, architecture: str, layers: int | None) -> Variant | None:
        """None if the architecture has several variants, and the number of layers fits none of them."""
        candidates = [variant for variant in self.variants if variant.architecture == architecture]
        return next((variant for variant in candidates if variant.layers in (None, layers)), None)

    def refusals(self, args: Sequence[str], backend: str, ctx: int) -> list[str]:
        """What the server is known to refuse in this launch. Later builds may accept more, so only warn."""
        found = [f"{self.title} does not accept {flag}" for flag in self.refused_flags if flag in args]
        backend = "cpu" if "--cpu" in args else backend
        if backend in self.refused_backends:
            found.append(f"{self.title} does not run on the {backend} backend")
        if self.context_limit and ctx > self.context_limit:
            found.append(f"{self.title} has a context of at most {self.context_limit:,} tokens")
        return found


def thinking_names(*stems: str) -> dict[str, bool]:
    """The names that the server derives from a model's own, and whether each turns thinking on."""
    endings = {"-chat": False, "-no-think": False, "-nothink": False, "-reasoner": True}
    return {stem + ending: thinks for stem in stems for ending, thinks in endings.items()}


def tag_pairs(*names: str) -> list[str]:
    return [tag for name in names for tag in (f"<{name}>", f"</{name}>")]
