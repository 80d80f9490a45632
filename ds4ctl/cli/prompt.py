"""`prompt`: count, check and trim prompts with the model's own vocabulary."""

import sys
from pathlib import Path

import click
from msgspec.structs import asdict

from ds4ctl.api.prompts import NearestCheckpoint, PromptCheck, TokenCount
from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import note, print_fields, print_json, print_table, say
from ds4ctl.prompt import source
from ds4ctl.prompt.long_text import trim as trimmed
from ds4ctl.prompt.request import ANTHROPIC, OPENAI, RESPONSES
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.queries.prompt_context import PromptContext
from ds4ctl.queries.prompt_report import check_report, count_report, family_doubts
from ds4ctl.text import one_line
from ds4ctl.units import counted, format_duration

_API_NAMES = {
    OPENAI: "an OpenAI chat request",
    ANTHROPIC: "an Anthropic messages request",
    RESPONSES: "an OpenAI Responses request",
}

_file_argument = click.argument("file", type=click.Path(readable=False))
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
    with source.opened(file) as text:
        report = count_report(text, PromptContext(current_home(), model), sampled)
    if as_json:
        print_json(report)
        return
    if report.parts:
        rows = [(part.label, f"{part.tokens:,}") for part in report.parts if part.kind != "template"]
        added = sum(part.tokens for part in report.parts if part.kind == "template")
        print_table(("PART", "TOKENS"), [*rows, ("added by the server", f"{added:,}")], right=("TOKENS",))
        say()
    say(_tokens_in_words(report, sampled) + (f", as {_API_NAMES[report.api]}" if report.api else ""))
    _print_notes(report.notes)


@prompt.command()
@click.argument("file", type=click.Path(readable=False), metavar="REQUEST")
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

    REQUEST is a chat, messages or Responses body, or - for stdin. Nothing is sent to the server.

    \b
    Example:
      ds4ctl prompt check request.json
      ds4ctl prompt check request.json --model ds4flash.gguf --dir ~/ds4-kv --ctx 100000
    """
    with source.opened(file) as text:
        context = PromptContext(current_home(), model, directory, ctx)
        report = check_report(source.whole(text), context, show_text)
    if as_json:
        print_json(report)
    else:
        print_fields(_check_fields(report))
        _print_notes(report.notes)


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

    def tokenizer() -> Tokenizer:
        found = PromptContext(current_home(), model).tokenizer
        _print_notes(family_doubts(found))
        return found

    with source.opened(file) as text:
        result = trimmed(text, limit, tokenizer)
    if as_json:
        print_json({**result._asdict(), "text": result.text.decode(errors="surrogateescape")})
    elif sys.stdout.isatty():
        say(result.text.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n"))
    else:
        sys.stdout.buffer.write(result.text)


def _tokens_in_words(report: TokenCount, sampled: bool = False) -> str:
    words = counted(report.tokens, "token")
    if not report.estimate:
        return words
    if report.margin is None and not sampled:
        return f"about {words} (an estimate)"
    why = "from a sample" if report.margin is None else f"within {report.margin:,}"
    return f"about {words} (an estimate, {why})"


def _check_fields(report: PromptCheck) -> list[tuple[str, str]]:
    tokens, ctx = report.tokens, report.ctx
    if ctx is None:
        fits = "n/a: give the context size with --ctx"
    elif report.fits is None:
        fits = f"too close to {ctx:,} to tell"
    elif report.fits:
        fits = f"yes, leaving {ctx - tokens:,} of {ctx:,} for the reply"
    else:
        fits = (
            f"no: it must lose {tokens - ctx + 1:,} to be below the context of {ctx:,}, and more for a reply"
        )
    if report.checkpoint:
        cached = f"at least {report.cached_tokens:,} tokens, from {report.checkpoint}"
    elif report.dir and report.cached_tokens is None:
        cached = "n/a: this model's prompts cannot be matched with checkpoints"
    elif report.dir:
        cached = "no checkpoint matches; the server's memory may still hold some"
    else:
        cached = "n/a: name a cache directory with --dir"
    wait = "time n/a: no speed has been measured here"
    if speed := report.prefill_speed:
        wait = f"about {format_duration(report.prefill_seconds)} at {speed:,g} tokens/s"
    fields = [
        ("Prompt", f"{_tokens_in_words(report)}, as {_API_NAMES[str(report.api)]}"),
        ("Fits", fits),
        ("Cached", cached),
        ("Prefill", f"at most {report.prefill_tokens:,} tokens, {wait}"),
    ]
    return fields + (_nearest_fields(report.nearest) if report.nearest else [])


def _nearest_fields(nearest: NearestCheckpoint) -> list[tuple[str, str]]:
    lines = [f"{nearest.name}, {nearest.tokens:,} tokens"]
    if nearest.offset is not None:
        lines.append(f"They part at byte {nearest.offset:,}, in {one_line(str(nearest.where))}.")
    lines += [nearest.explanation, nearest.remedy or ""]
    if nearest.unusable:
        lines.append(f"The server would not load it: {nearest.unusable}.")
    fields = [("Nearest", "\n".join(filter(None, lines)))]
    if nearest.text:
        for side, text in asdict(nearest.text).items():
            fields.append((side.capitalize(), text.replace("\n", "\\n")))
    return fields


def _print_notes(notes: list[str]) -> None:
    for line in notes:
        note(f"Note: {line}")
