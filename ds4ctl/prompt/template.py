"""The fixed text that a ds4 build adds to a request, and its layout. Both change between commits.

None of that text is kept here. It is read from the build's source, or from prompts that the server stored.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ds4ctl.errors import BadInput
from ds4ctl.prompt.rawjson import Reader

BEGIN = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
THOUGHT = "</think>"
DSML = "｜DSML｜"
MAX_EFFORT_CTX = 393_216

# Builds that also serve GLM take its spellings for these markers, whatever the model.
_ALIASES = (("[gMASK]", BEGIN), ("<|user|>", USER), ("<|assistant|>", ASSISTANT))
_TOOLS_HEADING = "## Tools\n\n"
_SCHEMAS_HEADING = "### Available Tool Schemas\n\n"
_EFFORT_HEADING = "Reasoning Effort:"
_V41_START = f"{BEGIN}<｜System｜>".encode()
_LATE_NAMES = ("chat_template_kwargs", "ds4_tool_text_needs_escape")
_LITERAL = r'"((?:[^"\\\n]|\\.)*)"'
_LITERALS = re.compile(rf"(?:{_LITERAL}\s*)+")
_C_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_CLOSING = re.compile(rf"\n\n[^\n]+?(?=\n\n|{USER}|{END})")


@dataclass(frozen=True)
class Template:
    """A text is None while unknown. The layout options default to those of recent builds."""

    preamble: str | None = None
    """What comes before the tools' schemas."""
    closing: str | None = None
    """What follows them."""
    effort: str | None = None
    """What `reasoning_effort: max` adds."""
    tools_first: bool = True
    """Early builds put the tools after the system text."""
    escapes_results: bool = False
    """Early builds wrote each &, < and > of a tool result as an entity."""
    mends_surrogates: bool = True
    """Whether the first half of a surrogate pair, alone, becomes U+FFFD."""
    has_late_rules: bool = True
    """Builds from September 2026 read `chat_template_kwargs`, drop blank reasoning, and escape an escape."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Further spellings of markers."""

    def filled_from(self, other: "Template") -> "Template":
        """The layout options come from the template that knows the preamble."""
        return replace(
            self if self.preamble else other,
            preamble=self.preamble or other.preamble,
            closing=self.closing or other.closing,
            effort=self.effort or other.effort,
        )


def from_source(tree: Path) -> Template:
    """An empty template if the folder has no ds4 source that can be understood."""
    server, engine = _source(tree / "ds4_server.c"), _source(tree / "ds4.c")
    texts = [_unquoted(run[0]) for run in _LITERALS.finditer(_function(server, "append_tools_prompt_text"))]
    # V4.1's preamble is in the same function. Macros break it up, so no piece of it has both headings.
    preambles = [text for text in texts[:-1] if text.startswith(_TOOLS_HEADING)]
    is_late = len(preambles) > 1 or any(name in server for name in _LATE_NAMES)
    if len(texts) != 2:
        preambles = [text for text in preambles if text.endswith(_SCHEMAS_HEADING)]
    if not preambles:
        return Template()
    effort = re.search(rf"DS4_REASONING_EFFORT_MAX_PREFIX\[\]\s*=\s*({_LITERALS.pattern});", engine)
    renderer = _function(server, "render_deepseek_chat_prompt_text") or _function(
        server, "render_chat_prompt_text"
    )
    specials = _function(engine, "special_token_at")
    return Template(
        preamble=preambles[-1],
        closing=texts[-1],
        effort=_unquoted(effort[1]) if effort else None,
        tools_first=renderer.find("append_tools_prompt_text") <= renderer.find("role_is_system"),
        escapes_results="append_dsml_text_escaped" in renderer,
        mends_surrogates="0xfffd" in _function(server, "json_string"),
        has_late_rules=is_late,
        aliases=tuple(alias for alias in _ALIASES if f'"{alias[0]}"' in specials),
    )


def from_prompts(prompts: Iterable[tuple[bytes, int]]) -> Template:
    """From stored prompts, each with its context size. The first match wins, so give the newest first."""
    preamble = closing = effort = None
    tools_first: bool | None = None
    for stored, ctx in prompts:
        before, marker, _ = stored.partition(USER.encode())
        # V4.1 starts with the same marker, and has a preamble of its own.
        if not before.startswith(BEGIN.encode()) or before.startswith(_V41_START):
            continue
        text = (before + marker).decode(errors="replace").removeprefix(BEGIN)
        if ctx >= MAX_EFFORT_CTX and text.startswith(_EFFORT_HEADING) and "\n\n" in text:
            paragraph, _, text = text.partition("\n\n")
            effort = effort or paragraph + "\n\n"
        lead, heading, rest = text.partition(_SCHEMAS_HEADING)
        start = lead.rfind(_TOOLS_HEADING)
        if heading and start >= 0 and DSML in lead[start:] and preamble in (None, lead[start:] + heading):
            preamble = lead[start:] + heading
            after = _CLOSING.match(rest, _end_of_schemas(rest))
            closing = closing or (after[0] if after else None)
            if tools_first is None and (start or (after and rest.startswith("\n\n", after.end()))):
                tools_first = not start
        if closing and tools_first is not None and (effort or ctx < MAX_EFFORT_CTX):
            break
    is_early = tools_first is False
    return Template(preamble, closing, effort, not is_early, is_early, not is_early, not is_early)


def _end_of_schemas(text: str) -> int:
    """A schema may span lines, so each is read as JSON."""
    reader = Reader(text)
    with suppress(BadInput):
        end = reader.value(0)[1]
        while text.startswith("\n{", end):
            end = reader.value(end + 1)[1]
        return end
    return len(text)


def _source(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            return path.read_text(encoding="utf-8", errors="replace")
    return ""


def _function(source: str, name: str) -> str:
    match = re.search(rf"{name}\([^;{{)]*\) ?\{{\n(.*?)\n\}}", source, re.DOTALL)
    return match[1] if match else ""


def _unquoted(literals: str) -> str:
    joined = "".join(re.findall(_LITERAL, literals))
    return re.sub(r"\\(.)", lambda escape: _C_ESCAPES.get(escape[1], escape[1]), joined)
