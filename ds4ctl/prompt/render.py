"""A request as the bytes that the server tokenizes, and that name its checkpoints."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ds4ctl.prompt.request import SYSTEM_ROLES, Call, Message, Request
from ds4ctl.prompt.template import ASSISTANT, BEGIN, DSML, END, MAX_EFFORT_CTX, THINK, THOUGHT, USER, Template

_TOOL_ROLES = ("tool", "function")
_RESULT_END = "</tool_result>"
_PARAMETER_END = f"</{DSML}parameter>"
_LONE_HIGH_SURROGATE = re.compile("[\ud800-\udbff]")
_INVALID_BYTES = re.compile("([\udc80-\udcff]+)")

_Piece = tuple[str, str, int | None, str | None]


class Part(NamedTuple):
    kind: str
    """`template`, `tool` or `message`."""
    name: str
    """Which piece of the template, the tool's name, or the message's role."""
    number: int | None
    """Its place in `tools` or `messages`, from 0."""
    text: bytes | None
    """None for a piece of the template that is unknown."""

    @property
    def label(self) -> str:
        return self.name if self.number is None else f"{self.kind}s[{self.number}] {self.name}".rstrip()


def render(request: Request, template: Template, ctx: int | None = None) -> list[Part]:
    """For a cut-off request, the start of the prompt, provided that no field after the cut changes it."""
    return [
        Part(kind, name, number, None if text is None else _encoded(text, request, template))
        for kind, name, number, text in _pieces(request, template, ctx)
    ]


def known_text(parts: list[Part]) -> bytes:
    """The prompt, as far as the first unknown piece."""
    return b"".join(part.text or b"" for part in takewhile(lambda part: part.text is not None, parts))


def _pieces(request: Request, template: Template, ctx: int | None) -> Iterator[_Piece]:
    yield "template", "begin", None, BEGIN
    if request.wants_max_effort and (ctx or 0) >= MAX_EFFORT_CTX:
        yield "template", "effort", None, template.effort
    gap = ""
    for section in ("tools", "system") if template.tools_first else ("system", "tools"):
        if section == "system":
            for message in request.messages:
                if message.role in SYSTEM_ROLES:
                    text = gap + _content(message, template)
                    yield "message", message.role, message.number, text
                    gap = "\n\n" if text else ""
        elif request.tools:
            yield "template", "preamble", None, template.preamble and gap + template.preamble
            for number, tool in enumerate(request.tools):
                yield "tool", tool.name, number, "\n" + tool.schema if number else tool.schema
            if request.cut_in != "tools":
                yield "template", "closing", None, template.closing
            gap = "\n\n"
        if section == request.cut_in:
            return
    yield from _turns(request, template)


def _turns(request: Request, template: Template) -> Iterator[_Piece]:
    turns = [message for message in request.messages if message.role not in SYSTEM_ROLES]
    uses_tools = bool(request.tools) or any(
        turn.role in _TOOL_ROLES or (turn.role == "assistant" and turn.calls) for turn in turns
    )
    last_question = max(
        (at for at, turn in enumerate(turns) if turn.role in ("user", *_TOOL_ROLES)), default=-1
    )
    goes_on = request.cut_in == "messages"
    reply_due = after_result = False
    for at, turn in enumerate(turns):
        text = _content(turn, template)
        if turn.role == "user":
            text, reply_due, after_result = USER + text, True, False
        elif turn.role in _TOOL_ROLES:
            text = ("" if after_result else USER) + _result(text, template, turn.is_whole)
            reply_due = after_result = True
        elif turn.role == "assistant":
            keeps_reasoning = request.thinking and (uses_tools or (at > last_question and not goes_on))
            opening = ASSISTANT + (THINK + turn.reasoning if keeps_reasoning else "")
            if turn.is_whole:
                text = (opening + THOUGHT if reply_due else "") + text + _calls(turn.calls) + END
            elif reply_due:
                # Its reasoning may be still to come.
                text = opening if keeps_reasoning else opening + THOUGHT + text
            reply_due = after_result = False
        else:
            text = ""
        yield "message", turn.role, turn.number, text
    if reply_due and not goes_on:
        yield "template", "reply", None, ASSISTANT + (THINK if request.thinking else THOUGHT)


def _content(message: Message, template: Template) -> str:
    last = len(message.content) - 1
    if not last and not message.content[0].is_result:
        return message.content[0].text
    return "".join(
        [
            _result(text, template, message.is_whole or at < last) if is_result else text
            for at, (text, is_result) in enumerate(message.content)
        ]
    )


def _result(text: str, template: Template, is_whole: bool) -> str:
    if not is_whole and (tag := text.rfind("<", -len(_RESULT_END))) >= 0:
        # It may stop inside a closing tag, which would have been escaped.
        text = text[:tag]
    text = _entities(text) if template.escapes_results else text.replace(_RESULT_END, "&lt;/tool_result>")
    return f"<tool_result>{text}{_RESULT_END if is_whole else ''}"


def _calls(calls: tuple[Call, ...]) -> str:
    if not calls:
        return ""
    lines = ["\n", f"<{DSML}tool_calls>"]
    for call in calls:
        lines.append(f'<{DSML}invoke name="{_attribute(call.name)}">')
        for name, value, is_string in call.arguments:
            flag, bracket = ("true", "&lt;") if is_string else ("false", "\\u003c")
            value = value.replace(_PARAMETER_END, bracket + _PARAMETER_END[1:])
            lines.append(
                f'<{DSML}parameter name="{_attribute(name)}" string="{flag}">{value}{_PARAMETER_END}'
            )
        lines.append(f"</{DSML}invoke>")
    return "\n".join([*lines, f"</{DSML}tool_calls>"])


def _entities(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _attribute(text: str) -> str:
    return text if text.isidentifier() else _entities(text).replace('"', "&quot;")


def _encoded(text: str, request: Request, template: Template) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        if template.mends_surrogates:
            text = _LONE_HIGH_SURROGATE.sub("\ufffd", text)
        runs = [text] if request.is_utf8 else _INVALID_BYTES.split(text)
        return b"".join(
            run.encode(errors="surrogateescape" if at % 2 else "surrogatepass") for at, run in enumerate(runs)
        )
