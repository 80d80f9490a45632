"""A request in the markers of a family that is not rendered exactly. It serves only for counting."""

from ds4ctl.ds4.family import Markers
from ds4ctl.prompt.message import Message
from ds4ctl.prompt.render import TOOL_ROLES, Part
from ds4ctl.prompt.request import SYSTEM_ROLES, ChatRequest


def outline(request: ChatRequest, markers: Markers) -> list[Part]:
    """The server's sentences on effort and its spelling of tool calls are left out."""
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
