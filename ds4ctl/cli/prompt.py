"""`prompt`: count, check and trim prompts with the model's own vocabulary."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import note, print_fields, print_json, print_table, say
from ds4ctl.prompt import source
from ds4ctl.prompt.counter import TokenCounter
from ds4ctl.prompt.estimate import SAMPLE_BYTES, estimate
from ds4ctl.prompt.rawjson import NotARequest
from ds4ctl.prompt.render import Part, render
from ds4ctl.prompt.request import ANTHROPIC, OPENAI, Request, read_request
from ds4ctl.prompt.tally import Tally, guess_unknown, hazards, tally
from ds4ctl.prompt.template import MAX_EFFORT_CTX
from ds4ctl.prompt.trim import trim as trimmed
from ds4ctl.text import one_line
from ds4ctl.units import MIB, format_duration

if TYPE_CHECKING:
    from ds4ctl.cli.prompt_target import Target
    from ds4ctl.prompt.forecast import Nearest

# A longer file is sampled as plain text, since parsing it would not take constant time.
_LARGEST_ESTIMATED_REQUEST = 4 * MIB
_API_NAMES = {OPENAI: "an OpenAI chat request", ANTHROPIC: "an Anthropic messages request"}

_file_argument = click.argument("file")
_model_option = click.option(
    "--model",
    type=click.Path(path_type=Path),
    metavar="GGUF",
    help="Take the vocabulary from this model, instead of this node's.",
)


@click.group()
@home_option
def prompt() -> None:
    """Count, check and trim prompts, in the server's own tokens.

    \b
    Example:
      ds4ctl prompt count notes.md
      ds4ctl prompt check request.json
    """


@prompt.command()
@_file_argument
@_model_option
@click.option("--estimate", "sampled", is_flag=True, help="Estimate from a 64 KiB sample, in constant time.")
@json_option
@home_option
def count(file: str, model: Path | None, sampled: bool, as_json: bool) -> None:
    """Count the tokens of a text, or of a chat request by message and tool.

    FILE may be - for stdin.

    \b
    Example:
      ds4ctl prompt count request.json
      git diff | ds4ctl prompt count - --model ~/models/ds4flash.gguf
    """
    target, notes = _target(model), list[str]()
    with source.opened(file) as text:
        if sampled and len(text) > _LARGEST_ESTIMATED_REQUEST:
            request = None
            if source.resembles_request(text[:SAMPLE_BYTES]):
                notes.append("A request of this size is sampled as plain text, JSON included.")
        else:
            text = source.whole(text)
            request = _request_if_any(text, notes)
        if request:
            report = _count_request(request, target, sampled, notes)
        elif sampled:
            report = _figure(estimate(text, target.tokenizer), None, None, len(text))
        else:
            notes += hazards(text[:])
            report = _figure(len(target.tokenizer.encode(text[:])), 0, None, len(text))
    if as_json:
        print_json({**report, "notes": notes})
        return
    if report["parts"]:
        rows = [
            (part["label"], f"{part['tokens']:,}") for part in report["parts"] if part["kind"] != "template"
        ]
        added = sum(part["tokens"] for part in report["parts"] if part["kind"] == "template")
        print_table(("PART", "TOKENS"), [*rows, ("added by the server", f"{added:,}")], right=("TOKENS",))
        say()
    say(_tokens_in_words(report) + (f", as {_API_NAMES[request.api]}" if request else ""))
    _print_notes(notes)


@prompt.command()
@click.argument("file", metavar="REQUEST")
@_model_option
@dir_option
@click.option(
    "--ctx", type=click.IntRange(min=1), metavar="TOKENS", help="The context size, instead of this node's."
)
@click.option(
    "--show-text", is_flag=True, help="Show the prompt text where it parts from the nearest checkpoint."
)
@json_option
@home_option
def check(
    file: str, model: Path | None, directory: Path | None, ctx: int | None, show_text: bool, as_json: bool
) -> None:
    """Say whether a chat request fits, what it would find cached, and what remains to prefill.

    REQUEST is an OpenAI chat or Anthropic messages body, or - for stdin. Nothing is sent to the server.

    \b
    Example:
      ds4ctl prompt check request.json
      ds4ctl prompt check request.json --model ds4flash.gguf --dir ~/ds4-kv --ctx 100000
    """
    from ds4ctl.prompt.forecast import Forecast, forecast

    target, notes = _target(model, directory, ctx), list[str]()
    with source.opened(file) as text:
        request = _request(source.whole(text), notes)
    parts, counter = _render(request, target, notes), TokenCounter(target.tokenizer)
    counted, rendered = tally(parts, counter), b"".join(part.text or b"" for part in parts)
    notes += _doubts(parts, counted) + hazards(rendered)
    hit, nearest = forecast(parts, *target.cache, target.rules) if target.cache else Forecast(None, None)
    remaining = counted.tokens
    if hit:
        # The server keeps the checkpoint's tokens, and tokenizes only the text after it.
        remaining = (
            counter.count(rendered[hit.text_bytes :]) + guess_unknown(parts, counter.tokenizer.merges).tokens
        )
    speed = target.prefill_speed
    report = {
        **_figure(counted.tokens, counted.margin, request.api, len(rendered), _rows(parts, counted)),
        "ctx": target.ctx,
        "fits": _fits(counted, target.ctx),
        "dir": str(target.cache[0]) if target.cache else None,
        "checkpoint": hit.name if hit else None,
        "cached_tokens": hit.tokens if hit else 0 if target.cache else None,
        "prefill_tokens": remaining,
        "prefill_speed": speed,
        "prefill_seconds": round(remaining / speed, 1) if speed else None,
        "nearest": _describe_nearest(nearest, show_text) if nearest else None,
    }
    if as_json:
        print_json({**report, "notes": notes})
    else:
        print_fields(_check_fields(report, request))
        _print_notes(notes)


@prompt.command()
@_file_argument
@click.option(
    "--max-tokens", "limit", type=click.IntRange(min=0), required=True, metavar="N", help="The most to keep."
)
@_model_option
@json_option
@home_option
def trim(file: str, limit: int, model: Path | None, as_json: bool) -> None:
    """Print a text's head and tail, within N tokens.

    FILE may be - for stdin. A text that fits comes out unchanged.

    \b
    Example:
      make 2>&1 | ds4ctl prompt trim - --max-tokens 2000
    """
    with source.opened(file) as text:
        result = trimmed(text, limit, lambda: _target(model).tokenizer)
    if as_json:
        print_json({**result._asdict(), "text": result.text.decode(errors="surrogateescape")})
    elif sys.stdout.isatty():
        say(result.text.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n"))
    else:
        sys.stdout.buffer.write(result.text)


def _target(model: Path | None, directory: Path | None = None, ctx: int | None = None) -> "Target":
    # Imported late, so that a trim which need not count loads neither tiktoken nor the node.
    from ds4ctl.cli.prompt_target import Target

    return Target(current_home(), model, directory, ctx)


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


def _render(request: Request, target: "Target", notes: list[str]) -> list[Part]:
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


def _count_request(request: Request, target: "Target", sampled: bool, notes: list[str]) -> dict[str, Any]:
    parts = _render(request, target, notes)
    rendered = b"".join(part.text or b"" for part in parts)
    if sampled:
        tokens = estimate(rendered, target.tokenizer) + guess_unknown(parts, target.tokenizer.merges).tokens
        return _figure(tokens, None, request.api, len(rendered))
    counted = tally(parts, TokenCounter(target.tokenizer))
    notes += _doubts(parts, counted) + hazards(rendered)
    return _figure(counted.tokens, counted.margin, request.api, len(rendered), _rows(parts, counted))


def _figure(
    tokens: int, margin: int | None, api: str | None, size: int, parts: list[dict[str, Any]] | None = None
) -> dict[str, Any]:
    return {
        "tokens": tokens,
        "estimate": margin != 0,
        "margin": margin,
        "api": api,
        "bytes": size,
        "parts": parts,
    }


def _rows(parts: list[Part], counted: Tally) -> list[dict[str, Any]]:
    return [
        {"kind": part.kind, "index": part.number, "name": part.name, "label": part.label, "tokens": tokens}
        for part, tokens in zip(parts, counted.counts, strict=True)
    ]


def _doubts(parts: list[Part], counted: Tally) -> list[str]:
    unknown = {"maximum effort" if part.name == "effort" else "tools" for part in parts if part.text is None}
    if not unknown:
        return []
    return [
        f"The server adds fixed text for {' and '.join(sorted(unknown))}. No build or checkpoint here "
        f"shows it, so the figure may be off by {counted.margin:,} tokens. For an exact one, run this on "
        "the node after `ds4ctl build`, or give `prompt check --dir` the server's cache."
    ]


def _fits(counted: Tally, ctx: int | None) -> bool | None:
    """The server refuses a prompt that is as long as the context."""
    if ctx is None or counted.tokens - counted.margin < ctx <= counted.tokens + counted.margin:
        return None
    return counted.tokens < ctx


def _describe_nearest(nearest: "Nearest", show_text: bool) -> dict[str, Any]:
    parted = nearest.divergence
    explanations = {
        "b-is-prefix": "It goes on past this prompt's end, and the server cannot load part of a file.",
        "a-is-prefix": "It matches.",
        "equal": "It matches.",
    }
    return {
        "name": nearest.checkpoint.name,
        "tokens": nearest.checkpoint.tokens,
        "common_bytes": parted.common_bytes,
        "offset": parted.offset,
        "where": nearest.where,
        "cause": parted.cause,
        "explanation": explanations.get(parted.relation, parted.explanation),
        "remedy": parted.remedy,
        "unusable": nearest.objection,
        "text": {"both": parted.before, "checkpoint": parted.a_after, "request": parted.b_after}
        if show_text
        else None,
    }


def _tokens_in_words(report: dict[str, Any]) -> str:
    words = f"{report['tokens']:,} token{'s' * (report['tokens'] != 1)}"
    if not report["estimate"]:
        return words
    why = "from a sample" if report["margin"] is None else f"within {report['margin']:,}"
    return f"about {words} (an estimate, {why})"


def _check_fields(report: dict[str, Any], request: Request) -> list[tuple[str, str]]:
    tokens, ctx = report["tokens"], report["ctx"]
    if ctx is None:
        fits = "n/a: give the context size with --ctx"
    elif report["fits"] is None:
        fits = f"too close to {ctx:,} to tell"
    elif report["fits"]:
        fits = f"yes, leaving {ctx - tokens:,} of {ctx:,} for the reply"
    else:
        fits = (
            f"no: it must lose {tokens - ctx + 1:,} to be below the context of {ctx:,}, and more for a reply"
        )
    if report["checkpoint"]:
        cached = f"at least {report['cached_tokens']:,} tokens, from {report['checkpoint']}"
    elif report["dir"]:
        cached = "no checkpoint matches; the server's memory may still hold some"
    else:
        cached = "n/a: name a cache directory with --dir"
    wait = "time n/a: no speed has been measured here"
    if speed := report["prefill_speed"]:
        wait = f"about {format_duration(report['prefill_seconds'])} at {speed:,g} tokens/s"
    fields = [
        ("Prompt", f"{_tokens_in_words(report)}, as {_API_NAMES[request.api]}"),
        ("Fits", fits),
        ("Cached", cached),
        ("Prefill", f"at most {report['prefill_tokens']:,} tokens, {wait}"),
    ]
    return fields + (_nearest_fields(report["nearest"]) if report["nearest"] else [])


def _nearest_fields(nearest: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [f"{nearest['name']}, {nearest['tokens']:,} tokens"]
    if nearest["offset"] is not None:
        lines.append(f"They part at byte {nearest['offset']:,}, in {one_line(nearest['where'])}.")
    lines += [nearest["explanation"], nearest["remedy"]]
    if nearest["unusable"]:
        lines.append(f"The server would not load it: {nearest['unusable']}.")
    fields = [("Nearest", "\n".join(filter(None, lines)))]
    for side, text in (nearest["text"] or {}).items():
        fields.append((side.capitalize(), text.replace("\n", "\\n")))
    return fields


def _print_notes(notes: list[str]) -> None:
    for line in notes:
        note(f"Note: {line}")
