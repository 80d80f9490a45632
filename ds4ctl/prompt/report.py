"""What `prompt count` and `prompt check` find."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ds4ctl.api.prompts import DivergingText, NearestCheckpoint, PartCount, PromptCheck, TokenCount
from ds4ctl.prompt import source
from ds4ctl.prompt.breakdown import TokenBreakdown, count_by_part, guess_unknown, hazards
from ds4ctl.prompt.counter import TokenCounter
from ds4ctl.prompt.estimate import SAMPLE_BYTES, estimate
from ds4ctl.prompt.rawjson import NotARequest
from ds4ctl.prompt.render import Part, render
from ds4ctl.prompt.request import Request, read_request
from ds4ctl.prompt.template import MAX_EFFORT_CTX, Template
from ds4ctl.units import MIB

if TYPE_CHECKING:
    from ds4ctl.prompt.forecast import Nearest
    from ds4ctl.prompt.matching import Checkpoint, Rules
    from ds4ctl.prompt.tokenizer import Tokenizer

# A longer file is sampled as plain text, since parsing it would not take constant time.
_LARGEST_ESTIMATED_REQUEST = 4 * MIB


class Server(Protocol):
    """What is known of the server that the prompt is for."""

    @property
    def tokenizer(self) -> "Tokenizer": ...
    @property
    def template(self) -> Template: ...
    @property
    def ctx(self) -> int | None: ...
    @property
    def rules(self) -> "Rules": ...
    @property
    def cache(self) -> "tuple[Path, list[Checkpoint]] | None": ...
    @property
    def prefill_speed(self) -> float | None: ...


def count_report(text: source.Text, target: Server, sampled: bool) -> TokenCount:
    notes = list[str]()
    if sampled and len(text) > _LARGEST_ESTIMATED_REQUEST:
        request = None
        if source.resembles_request(text[:SAMPLE_BYTES]):
            notes.append("A request of this size is sampled as plain text, JSON included.")
    else:
        text = source.whole(text)
        request = _request_if_any(text, notes)
    if request:
        return _count_request(request, target, sampled, notes)
    if sampled:
        return _count(estimate(text, target.tokenizer), None, None, len(text), notes)
    notes += hazards(text[:])
    return _count(target.tokenizer.count(text[:]), 0, None, len(text), notes)


def check_report(saved: bytes, target: Server, show_text: bool) -> PromptCheck:
    from ds4ctl.prompt.forecast import Forecast, forecast

    notes = list[str]()
    request = _request(saved, notes)
    parts, counter = _render(request, target, notes), TokenCounter(target.tokenizer)
    counted, rendered = count_by_part(parts, counter), b"".join(part.text or b"" for part in parts)
    notes += _uncertainty_notes(parts, counted) + hazards(rendered)
    hit, nearest = forecast(parts, *target.cache, target.rules) if target.cache else Forecast(None, None)
    remaining = counted.tokens
    if hit:
        # The server keeps the checkpoint's tokens, and tokenizes only the text after it.
        remaining = (
            counter.count(rendered[hit.text_bytes :]) + guess_unknown(parts, counter.tokenizer.merges).tokens
        )
    speed = target.prefill_speed
    return PromptCheck(
        tokens=counted.tokens,
        estimate=counted.margin != 0,
        margin=counted.margin,
        api=request.api,
        size=len(rendered),
        parts=_part_counts(parts, counted),
        ctx=target.ctx,
        fits=_fits(counted, target.ctx),
        dir=str(target.cache[0]) if target.cache else None,
        checkpoint=hit.name if hit else None,
        cached_tokens=hit.tokens if hit else 0 if target.cache else None,
        prefill_tokens=remaining,
        prefill_speed=speed,
        prefill_seconds=round(remaining / speed, 1) if speed else None,
        nearest=_describe_nearest(nearest, show_text) if nearest else None,
        notes=notes,
    )


def _request(saved: bytes, notes: list[str]) -> Request:
    request = read_request(body := source.as_sent(saved))
    if body != saved:
        notes.append("The server refuses a byte order mark and UTF-16. Send this request as plain UTF-8.")
    return request


def _request_if_any(saved: bytes, notes: list[str]) -> Request | None:
    if not source.resembles_request(source.as_sent(saved)):
        return None
    try:
        return _request(saved, notes)
    except NotARequest as error:
        notes.append(f"Counted as plain text. {error.message}")
        return None


def _render(request: Request, target: Server, notes: list[str]) -> list[Part]:
    if request.wants_max_effort and target.ctx is None:
        notes.append(
            f"From a context of {MAX_EFFORT_CTX:,} up, the server adds about 80 tokens for maximum effort. "
            "`prompt check --ctx` counts them."
        )
    if any("\n" in tool.schema for tool in request.tools):
        notes.append(
            "The tools' indentation is part of the prompt. If the client sends none, use its own bytes."
        )
    return render(request, target.template, target.ctx)


def _count_request(request: Request, target: Server, sampled: bool, notes: list[str]) -> TokenCount:
    parts = _render(request, target, notes)
    rendered = b"".join(part.text or b"" for part in parts)
    if sampled:
        tokens = estimate(rendered, target.tokenizer) + guess_unknown(parts, target.tokenizer.merges).tokens
        return _count(tokens, None, request.api, len(rendered), notes)
    counted = count_by_part(parts, TokenCounter(target.tokenizer))
    notes += _uncertainty_notes(parts, counted) + hazards(rendered)
    return _count(
        counted.tokens, counted.margin, request.api, len(rendered), notes, _part_counts(parts, counted)
    )


def _count(
    tokens: int,
    margin: int | None,
    api: str | None,
    size: int,
    notes: list[str],
    parts: list[PartCount] | None = None,
) -> TokenCount:
    return TokenCount(tokens, margin != 0, margin, api, size, parts, notes)


def _part_counts(parts: list[Part], counted: TokenBreakdown) -> list[PartCount]:
    return [
        PartCount(part.kind, part.number, part.name, part.label, tokens)
        for part, tokens in zip(parts, counted.counts, strict=True)
    ]


def _uncertainty_notes(parts: list[Part], counted: TokenBreakdown) -> list[str]:
    unknown = {"maximum effort" if part.name == "effort" else "tools" for part in parts if part.text is None}
    if not unknown:
        return []
    return [
        f"The server adds fixed text for {' and '.join(sorted(unknown))}. No build or checkpoint here "
        f"shows it, so the figure may be off by {counted.margin:,} tokens. For an exact one, run this on "
        "the node after `ds4ctl build`, or give `prompt check --dir` the server's cache."
    ]


def _fits(counted: TokenBreakdown, ctx: int | None) -> bool | None:
    """The server refuses a prompt that is as long as the context."""
    if ctx is None or counted.tokens - counted.margin < ctx <= counted.tokens + counted.margin:
        return None
    return counted.tokens < ctx


def _describe_nearest(nearest: "Nearest", show_text: bool) -> NearestCheckpoint:
    parted = nearest.divergence
    explanations = {
        "b-is-prefix": "It goes on past this prompt's end, and the server cannot load part of a file.",
        "a-is-prefix": "It matches.",
        "equal": "It matches.",
    }
    return NearestCheckpoint(
        name=nearest.checkpoint.name,
        tokens=nearest.checkpoint.tokens,
        common_bytes=parted.common_bytes,
        offset=parted.offset,
        where=nearest.where,
        cause=parted.cause,
        explanation=explanations.get(parted.relation, parted.explanation),
        remedy=parted.remedy,
        unusable=nearest.unusable_reason,
        text=DivergingText(parted.before, parted.a_after, parted.b_after) if show_text else None,
    )
