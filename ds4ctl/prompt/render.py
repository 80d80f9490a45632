"""A request as the bytes that the server tokenizes, and that name its checkpoints."""

import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from ds4ctl.ds4.family import Markers
from ds4ctl.prompt.message import Call, Message
from ds4ctl.prompt.request import RESPONSES, SYSTEM_ROLES, ChatRequest
from ds4ctl.prompt.template import ASSISTANT, BEGIN, DSML, END, MAX_EFFORT_CTX, THINK, THOUGHT, USER, Template

TOOL_ROLES = ("tool", "function")
_RESULT_END = "</tool_result>"
_PARAMETER_END = f"</{DSML}parameter>"
_CALLS_START, _CALLS_END, _CALL_END = f"\n\n<{DSML}tool_calls>", f"</{DSML}tool_calls>", f"</{DSML}invoke>"
_LONE_HIGH_SURROGATE = re.compile("[\ud800-\udbff]")
_INVALID_BYTES = re.compile("([\udc80-\udcff]+)")

# Joined as bytes, since one marker in a string would widen all of it, which then encodes slowly.
_USER, _ASSISTANT, _THINK, _THOUGHT, _END = map(str.encode, (USER, ASSISTANT, THINK, THOUGHT, END))

_Encode = Callable[[str], bytes]


class Part(NamedTuple):
    kind: str
    """`template`, `tool` or `message`."""
    name: str
    """Which piece of the template, the tool's name, or the message's role."""
    number: int | None
    """Its place in `tools` or `messages`, from 0."""
    text: bytes | None
    """None for a piece of the template that is unknown."""

    def label(self, api: str) -> str:
        field = "input" if (api, self.kind) == (RESPONSES, "message") else f"{self.kind}s"
        return self.name if self.number is None else f"{field}[{self.number}] {self.name}".rstrip()


def render(request: ChatRequest, template: Template, ctx: int | None = None) -> list[Part]:
    if not template.has_late_rules:
        earlier = request.earlier_thinking
        request = request._replace(thinking=earlier.is_on, wants_max_effort=earlier.is_max)
    try:
        return list(_parts(request, template, ctx, str.encode))
    except UnicodeEncodeError:
        return list(_parts(request, template, ctx, partial(_with_surrogates, request, template)))


def known_text(parts: Iterable[Part]) -> bytes:
    """The prompt, as far as the first unknown piece."""
    return b"".join(part.text or b"" for part in takewhile(lambda part: part.text is not None, parts))


def _parts(request: ChatRequest, template: Template, ctx: int | None, encode: _Encode) -> Iterator[Part]:
    def fixed(name: str, text: str | None) -> Part:
        return Part("template", name, None, None if text is None else encode(text))

    yield fixed("begin", BEGIN)
    if request.wants_max_effort and (ctx or 0) >= MAX_EFFORT_CTX:
        yield fixed("effort", template.effort)
    gap = ""
    for section in ("tools", "system") if template.tools_first else ("system", "tools"):
        if section == "system":
            for message in request.messages:
                if message.role in SYSTEM_ROLES:
                    text = gap + _content(message, template)
                    yield Part("message", message.role, message.number, encode(text))
                    gap = "\n\n" if text else ""
        elif request.tools:
            yield fixed("preamble", template.preamble and gap + template.preamble)
            for number, tool in enumerate(request.tools):
                yield Part("tool", tool.name, number, encode("\n" + tool.schema if number else tool.schema))
            yield fixed("closing", template.closing)
            gap = "\n\n"
    yield from _turns(request, template, encode)


def _turns(request: ChatRequest, template: Template, encode: _Encode) -> list[Part]:
    turns = [message for message in request.messages if message.role not in SYSTEM_ROLES]
    uses_tools = bool(request.tools) or any(
        turn.role in TOOL_ROLES or (turn.calls and turn.role == "assistant") for turn in turns
    )
    last_question = next(
        (at for at in reversed(range(len(turns))) if turns[at].role in ("user", *TOOL_ROLES)), -1
    )
    reply_due = after_result = False
    found = list[Part]()
    for at, turn in enumerate(turns):
        role, content = turn.role, _content(turn, template)
        if role == "user":
            text, reply_due, after_result = _USER + encode(content), True, False
        elif role == "assistant":
            keeps_reasoning = request.thinking and (uses_tools or at > last_question)
            is_blank = template.has_late_rules and not turn.reasoning.strip(string.whitespace)
            reasoning = "" if is_blank else turn.reasoning
            opening = _ASSISTANT + _THINK + encode(reasoning) if keeps_reasoning else _ASSISTANT
            calls = encode(_calls(turn.calls, template)) if turn.calls else b""
            text = b"".join((opening + _THOUGHT if reply_due else b"", encode(content), calls, _END))
            reply_due = after_result = False
        elif role in TOOL_ROLES:
            text = (b"" if after_result else _USER) + encode(_result(content, template))
            reply_due = after_result = True
        else:
            text = b""
        found.append(Part("message", role, turn.number, text))
    if reply_due:
        found.append(Part("template", "reply", None, _ASSISTANT + (_THINK if request.thinking else _THOUGHT)))
    return found


def _content(message: Message, template: Template) -> str:
    if not message.passages:
        return message.text
    return "".join(_result(text, template) if is_result else text for text, is_result in message.passages)


def _result(text: str, template: Template) -> str:
    text = _entities(text) if template.escapes_results else _escaped(text, _RESULT_END, template)
    return f"<tool_result>{text}{_RESULT_END}"


def _calls(calls: Sequence[Call], template: Template) -> str:
    lines = [_CALLS_START]
    for tool, arguments in calls:
        lines.append(f'<{DSML}invoke name="{_attribute(tool)}">')
        for name, value, is_string in arguments:
            if is_string:
                value = _escaped(value, _PARAMETER_END, template)
            else:
                value = value.replace(_PARAMETER_END, "\\u003c" + _PARAMETER_END[1:])
            flag = "true" if is_string else "false"
            lines.append(
                f'<{DSML}parameter name="{_attribute(name)}" string="{flag}">{value}{_PARAMETER_END}'
            )
        lines.append(_CALL_END)
    lines.append(_CALLS_END)
    return "\n".join(lines)


def _escaped(text: str, closing_tag: str, template: Template) -> str:
    """Keeps a text from closing the tag that it stands in."""
    rest = closing_tag[1:]
    if template.has_late_rules:
        text = re.sub(f"&(?=(?:amp;)*+lt;{rest})", "&amp;", text)
    return text.replace(closing_tag, "&lt;" + rest)


def _entities(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _attribute(text: str) -> str:
    return _entities(text).replace('"', "&quot;")


def _with_surrogates(request: ChatRequest, template: Template, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        if template.mends_surrogates:
            text = _LONE_HIGH_SURROGATE.sub("\ufffd", text)
        runs = [text] if request.is_utf8 else _INVALID_BYTES.split(text)
        return b"".join(
            run.encode(errors="surrogateescape" if at % 2 else "surrogatepass") for at, run in enumerate(runs)
        )


def outline(request: ChatRequest, markers: Markers) -> list[Part]:
    """A request in the markers of a family that is not rendered exactly. It serves only for counting.

    The server's sentences on effort and its spelling of tool calls are left out.
    """
    parts = [Part("template", "begin", None, markers.start)]
    if request.tools:
        parts.append(Part("template", "preamble", None, None))
        for number, tool in enumerate(request.tools):
            parts.append(Part("tool", tool.name, number, _encoded(tool.schema + "\n")))
    keeps_reasoning = request.thinking and any([request.tools, *(turn.calls for turn in request.messages)])
    for message in request.messages:
        text = _turn(message, markers, keeps_reasoning) + markers.turn_end
        parts.append(Part("message", message.role, message.number, text))
    return [*parts, Part("template", "reply", None, markers.assistant + b"<think>")]


def _turn(message: Message, markers: Markers, keeps_reasoning: bool) -> bytes:
    text = _encoded(message.text)
    if message.role in SYSTEM_ROLES:
        return markers.system + text
    if message.role in TOOL_ROLES or message.passages:
        return (markers.result_turn or markers.user) + markers.result_start + text + markers.result_end
    if message.role != "assistant":
        return markers.user + text
    reasoning = message.reasoning if keeps_reasoning else ""
    calls = "".join(
        f"<tool_call>{tool}{''.join(f'<{name}>{value}</{name}>' for name, value, _ in arguments)}</tool_call>"
        for tool, arguments in message.calls
    )
    return markers.assistant + _encoded(f"<think>{reasoning}</think>") + text + _encoded(calls)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
