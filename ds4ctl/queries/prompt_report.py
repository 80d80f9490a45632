"""What `prompt count` and `prompt check` find."""

from dataclasses import replace

from msgspec.structs import asdict

from ds4ctl.api.prompts import DivergingText, NearestCheckpoint, PartCount, PromptCheck, TokenCount
from ds4ctl.prompt import source
from ds4ctl.prompt.counter import TokenBreakdown, count_by_part, guess_unknown, hazards
from ds4ctl.prompt.forecast import Forecast, Nearest, forecast
from ds4ctl.prompt.long_text import SAMPLE_BYTES, estimate
from ds4ctl.prompt.rawjson import NotARequest
from ds4ctl.prompt.render import Part, outline, render
from ds4ctl.prompt.request import ChatRequest, read_request
from ds4ctl.prompt.template import MAX_EFFORT_CTX
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.queries.prompt_context import PromptContext
from ds4ctl.units import MIB, counted

# A longer file is sampled as plain text, since parsing it would not take constant time.
_LARGEST_ESTIMATED_REQUEST = 4 * MIB
# A count with no known margin cannot say whether a prompt fits, if it is within this share of the context.
_DOUBTFUL_SHARE = 0.1


def count_report(text: source.Text, target: PromptContext, sampled: bool) -> TokenCount:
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
    doubts = family_doubts(target.tokenizer)
    if sampled:
        return TokenCount(estimate(text, target.tokenizer), True, None, None, len(text), None, notes + doubts)
    notes += doubts + hazards(text[:])
    tokens = target.tokenizer.count(text[:])
    return TokenCount(tokens, bool(doubts), None if doubts else 0, None, len(text), None, notes)


def check_report(saved: bytes, target: PromptContext, show_text: bool) -> PromptCheck:
    notes = list[str]()
    request = _request(saved, notes)
    parts, tokenizer = _render(request, target, notes), target.tokenizer
    count = _count_parts(request, parts, target, notes)
    hit, nearest = Forecast(None, None)
    can_match = target.cache is not None and target.tokenizer.family.is_rendered
    if target.cache and can_match and not request.images:
        hit, nearest = forecast(request, parts, *target.cache, target.rules)
    remaining = count.tokens
    if hit:
        # The server keeps the checkpoint's tokens, and tokenizes only the text after it.
        rest = b"".join(part.text or b"" for part in parts)[hit.text_bytes :]
        remaining = tokenizer.count(rest) + guess_unknown(parts, tokenizer.merges).tokens
    speed = target.prefill_speed
    return PromptCheck(
        **asdict(count),
        ctx=target.ctx,
        fits=_fits(count, target.ctx),
        dir=str(target.cache[0]) if target.cache else None,
        checkpoint=hit.name if hit else None,
        cached_tokens=hit.tokens if hit else 0 if can_match else None,
        prefill_tokens=remaining,
        prefill_speed=speed,
        prefill_seconds=round(remaining / speed, 1) if speed else None,
        nearest=_describe_nearest(nearest, show_text) if nearest else None,
    )


def family_doubts(tokenizer: Tokenizer) -> list[str]:
    if tokenizer.family.has_checked_counts:
        return []
    return [
        f"Counts for {tokenizer.family.title} use the model's vocabulary, but have not been compared with "
        "a server's. usage.prompt_tokens in a reply is exact."
    ]


def _request(saved: bytes, notes: list[str]) -> ChatRequest:
    request = read_request(body := source.as_sent(saved))
    if body != saved:
        notes.append("The server refuses a byte order mark and UTF-16. Send this request as plain UTF-8.")
    return request


def _request_if_any(saved: bytes, notes: list[str]) -> ChatRequest | None:
    if not source.resembles_request(source.as_sent(saved)):
        return None
    try:
        return _request(saved, notes)
    except NotARequest as error:
        notes.append(f"Counted as plain text. {error.message}")
        return None


def _render(request: ChatRequest, target: PromptContext, notes: list[str]) -> list[Part]:
    if not (family := target.tokenizer.family).is_rendered:
        return outline(request, family.markers)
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


def _count_request(
    request: ChatRequest, target: PromptContext, sampled: bool, notes: list[str]
) -> TokenCount:
    parts, tokenizer = _render(request, target, notes), target.tokenizer
    if not sampled:
        return _count_parts(request, parts, target, notes)
    rendered = b"".join(part.text or b"" for part in parts)
    tokens = estimate(rendered, tokenizer) + guess_unknown(parts, tokenizer.merges).tokens
    notes += _doubts(request, tokenizer)
    return TokenCount(tokens, True, None, request.api, len(rendered), None, notes)


def _count_parts(
    request: ChatRequest, parts: list[Part], target: PromptContext, notes: list[str]
) -> TokenCount:
    tokenizer = target.tokenizer
    breakdown, rendered = count_by_part(parts, tokenizer), b"".join(part.text or b"" for part in parts)
    doubts, margin = _doubts(request, tokenizer), breakdown.margin
    if tokenizer.family.is_rendered:
        notes += _uncertainty_notes(parts, breakdown)
        earlier = render(request, replace(target.template, has_late_rules=False), target.ctx)
        if earlier != parts:
            tokens = count_by_part(earlier, tokenizer).tokens
            margin += max(abs(tokens - breakdown.tokens), 1)
            notes.append(
                "This is how ds4 renders the request from September 2026 on, going by its source. "
                f"An earlier build makes {counted(tokens, 'token')} of it."
            )
    notes += doubts + hazards(rendered)
    rows = [
        PartCount(part.kind, part.number, part.name, part.label(request.api), tokens)
        for part, tokens in zip(parts, breakdown.counts, strict=True)
    ]
    known = None if doubts else margin
    return TokenCount(breakdown.tokens, known != 0, known, request.api, len(rendered), rows, notes)


def _doubts(request: ChatRequest, tokenizer: Tokenizer) -> list[str]:
    """Why a request's count can be off by an amount that is not known."""
    doubts = family_doubts(tokenizer)
    if not tokenizer.family.is_rendered:
        doubts.append("The text that the server adds is only approximated, so no checkpoint can be matched.")
    if request.images:
        doubts.append(
            f"The tokens of {counted(request.images, 'image')} are not counted. "
            "A request with an image never uses the disk cache."
        )
    return doubts


def _uncertainty_notes(parts: list[Part], breakdown: TokenBreakdown) -> list[str]:
    unknown = {"maximum effort" if part.name == "effort" else "tools" for part in parts if part.text is None}
    if not unknown:
        return []
    return [
        f"The server adds fixed text for {' and '.join(sorted(unknown))}. No build or checkpoint here "
        f"shows it, so the figure may be off by {breakdown.margin:,} tokens. For an exact one, run this on "
        "the node after `ds4ctl build`, or give `prompt check --dir` the server's cache."
    ]


def _fits(count: TokenCount, ctx: int | None) -> bool | None:
    """The server refuses a prompt that is as long as the context."""
    margin = count.tokens * _DOUBTFUL_SHARE if count.margin is None else count.margin
    if ctx is None or count.tokens - margin < ctx <= count.tokens + margin:
        return None
    return count.tokens < ctx


def _describe_nearest(nearest: Nearest, show_text: bool) -> NearestCheckpoint:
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
