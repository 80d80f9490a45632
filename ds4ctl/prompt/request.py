"""An OpenAI chat or Anthropic messages body, reduced to what the server puts in the prompt."""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

from ds4ctl.errors import BadInput
from ds4ctl.prompt.rawjson import Entry, NotARequest, Number, Reader, check_size, minified

OPENAI, ANTHROPIC = "openai", "anthropic"
SYSTEM_ROLES = ("system", "developer")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OPENAI_FIELDS = frozenset(("tool_calls", "tool_call_id", "reasoning_content"))
_ANTHROPIC_FIELDS = frozenset(("system", "output_config", "stop_sequences"))
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")
# The Responses API's, which the server rewrites instead of copying.
_REWRITTEN_TOOLS = ("namespace", "tool_search")
# Clients put billing data in the system prompt under this name, and the server leaves it out.
_PRIVATE_SYSTEM_TEXT = "x-anthropic-"


class Argument(NamedTuple):
    name: str
    value: str
    is_string: bool


class Call(NamedTuple):
    name: str
    arguments: list[Argument]


class Passage(NamedTuple):
    text: str
    is_result: bool = False


class Message(NamedTuple):
    number: int | None
    """Its place in `messages`, from 0. None for Anthropic's `system`."""
    role: str
    content: list[Passage]
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    is_whole: bool = True


class Tool(NamedTuple):
    name: str
    schema: str
    """As the client spelled it."""


class Request(NamedTuple):
    api: str
    messages: list[Message]
    tools: list[Tool]
    thinking: bool
    wants_max_effort: bool
    is_utf8: bool
    """If not, its strings hold the invalid bytes as surrogates."""
    cut_in: str | None
    """The field in which a cut-off body stops."""


def read_request(body: bytes, api: str | None = None, cut_off: bool = False) -> Request:
    """Without `api`, the body's fields decide. With `cut_off`, as much is read as has arrived."""
    check_size(body)
    try:
        text, is_utf8 = codecs.utf_8_decode(body, "strict", not cut_off)[0], True
    except UnicodeDecodeError:
        text, is_utf8 = body.decode(errors="surrogateescape"), False
    reader = Reader(text, cut_off)
    entries = _top_level(reader)
    fields = {entry.key: entry.value for entry in entries}
    listed = fields.get("messages")
    if cut_off and listed is None:
        listed = []
    if not isinstance(listed, list):
        raise _no_messages()
    offered = [] if fields.get("tools") is None else fields["tools"]
    if not isinstance(offered, list):
        raise _invalid("`tools` is not a list")
    api = api or _guess_api(fields, listed, offered)
    messages = [_message(reader, number, entry, api) for number, entry in enumerate(listed)]
    if api == ANTHROPIC and (system := _system(fields.get("system"))):
        messages.append(Message(None, "system", [Passage(system)]))
    choice = fields.get("tool_choice")
    if api == ANTHROPIC:
        choice = choice.get("type") if isinstance(choice, dict) else None
    tools = [] if choice == "none" else [_tool(reader, tool) for tool in offered if reader.is_whole(tool)]
    thinking, effort = _thinking([entry for entry in entries if reader.is_whole(entry)], api)
    cut_in = entries[-1].key if entries and not reader.is_whole(entries[-1]) else None
    return Request(api, messages, tools, thinking, thinking and effort == "max", is_utf8, cut_in)


def _top_level(reader: Reader) -> list[Entry]:
    def read(key: str, at: int) -> tuple[Any, int]:
        is_list = key in ("messages", "tools") and reader.text.startswith("[", at)
        return reader.entries(at) if is_list else reader.value(at)

    start = reader.after_space(0)
    if not reader.text.startswith("{", start):
        raise _no_messages()
    entries, end = reader.entries(start, read)
    if reader.after_space(end) < len(reader.text):
        raise NotARequest("More text follows the request's JSON object.", "Keep one request in a file.")
    return entries


def _guess_api(fields: dict[str, Any], listed: list[Entry], tools: list[Entry]) -> str:
    """A body with no mark of either renders the same in both."""
    messages = [entry.value for entry in listed if isinstance(entry.value, dict)]
    if "think" in fields or any(not _OPENAI_FIELDS.isdisjoint(message) for message in messages):
        return OPENAI
    is_anthropic = (
        not _ANTHROPIC_FIELDS.isdisjoint(fields)
        or any(isinstance(tool.value, dict) and "input_schema" in tool.value for tool in tools)
        or fields.get("tool_choice") == {"type": "none"}
        or any(
            isinstance(block, dict) and block.get("type") in _ANTHROPIC_BLOCKS
            for message in messages
            if isinstance(message.get("content"), list)
            for block in message["content"]
        )
    )
    return ANTHROPIC if is_anthropic else OPENAI


def _thinking(entries: list[Entry], api: str) -> tuple[bool, str]:
    """The last field that speaks of it wins, and the model's name counts only if there is none."""
    enabled, stated, effort, model = True, False, "high", None
    for key, value, _, _ in entries:
        if key == "thinking" or (key == "think" and api == OPENAI):
            stated = True
            switch = value.get("type") if isinstance(value, dict) else None
            if isinstance(value, bool) or switch in ("enabled", "disabled"):
                enabled = value is True or switch == "enabled"
        elif key == "model":
            model = value
        elif key == "reasoning_effort" and value is not None:
            effort = value
        elif key == "output_config" and api == ANTHROPIC and isinstance(value, dict):
            effort = value.get("effort") or effort
        if effort not in _EFFORTS:
            raise _invalid(f"its reasoning effort is not one of {', '.join(_EFFORTS)}")
    return enabled and effort != "none" and (stated or model != "deepseek-chat"), effort


def _tool(reader: Reader, entry: Entry) -> Tool:
    if isinstance(entry.value, dict):
        if "function" in entry.value:
            entry = reader.member(entry.start, "function")
        elif (kind := entry.value.get("type")) in _REWRITTEN_TOOLS:
            raise BadInput(
                f"Cannot count a tool of type {kind}, which belongs to the Responses API.",
                "List it as plain function tools.",
            )
    name = entry.value.get("name") if isinstance(entry.value, dict) else None
    return Tool(name if isinstance(name, str) else "", reader.source(entry))


def _message(reader: Reader, number: int, entry: Entry, api: str) -> Message:
    fields, is_whole = entry.value, reader.is_whole(entry)
    role = fields.get("role", "user" if is_whole else "") if isinstance(fields, dict) else None
    if not isinstance(role, str):
        if is_whole:
            raise _invalid(f"messages[{number}] is not an object whose role is a string")
        return Message(number, "", [], is_whole=False)
    if api == OPENAI:
        calls = tuple(_openai_calls(reader, number, entry)) if is_whole and fields.get("tool_calls") else ()
        content = [Passage(_text(fields.get("content")))]
        thought = _text(fields["reasoning_content"]) if "reasoning_content" in fields else ""
        return Message(number, role, content, thought, calls, is_whole)
    blocks = fields.get("content")
    content, reasoning, uses = [], [], []
    for index, block in enumerate(blocks if isinstance(blocks, list) else [_string(blocks)]):
        if not isinstance(block, dict):
            content.append(Passage(_string(block)))
        elif block.get("type") == "tool_result":
            content.append(Passage(_text(block.get("content")), is_result=True))
        elif block.get("type") != "tool_use":
            content += [Passage(_text(block["text"]))] if "text" in block else []
            reasoning.append(_text(block.get("thinking")))
        elif is_whole:
            uses.append((index, block))
    calls = tuple(_anthropic_calls(reader, entry, uses)) if uses else ()
    return Message(number, role, content, "".join(reasoning), calls, is_whole)


def _openai_calls(reader: Reader, number: int, message: Entry) -> Iterator[Call]:
    calls, places = message.value["tool_calls"], list[Entry]()
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise _invalid(f"messages[{number}].tool_calls is not a list of objects")
    for index, call in enumerate(calls):
        function = call.get("function")
        if isinstance(function, dict) and "name" in function and "arguments" in function:
            if not isinstance(source := function["arguments"], str):
                places = places or reader.entries(reader.member(message.start, "tool_calls").start)[0]
                inner = reader.member(places[index].start, "function")
                source = reader.source(reader.member(inner.start, "arguments"))
            yield Call(_string(function["name"]), _arguments(_string(source)))


def _anthropic_calls(reader: Reader, message: Entry, uses: list[tuple[int, Any]]) -> Iterator[Call]:
    places = list[Entry]()
    for index, block in uses:
        if (arguments := _plain_arguments(block.get("input", {}))) is None:
            places = places or reader.entries(reader.member(message.start, "content").start)[0]
            arguments = _arguments(reader.source(reader.member(places[index].start, "input")))
        yield Call(_string(block.get("name")), arguments)


def _plain_arguments(given: Any) -> list[Argument] | None:
    """Of an object of strings and numbers: the usual case, which needs no second reading for its spelling."""
    if type(given) is not dict:
        return None
    arguments = []
    for key, value in given.items():
        if type(value) is str:
            arguments.append(Argument(key, _string(value), True))
        elif type(value) is Number:
            arguments.append(Argument(key, value.spelling, False))
        else:
            return None
    return arguments


def _arguments(source: str) -> list[Argument]:
    """What is not a JSON object becomes one string argument."""
    reader = Reader(source)
    try:
        if source.startswith("{", start := reader.after_space(0)):
            return [
                Argument(entry.key, _string(entry.value), True)
                if isinstance(entry.value, str)
                else Argument(entry.key, minified(reader.source(entry)), False)
                for entry in reader.entries(start)[0]
            ]
    except BadInput:
        pass
    return [Argument("arguments", source, True)]


def _system(value: Any) -> str:
    pieces = list[str]()
    for text in _texts(value):
        if text and not text.startswith(_PRIVATE_SYSTEM_TEXT):
            pieces += ["\n", text] if pieces and not pieces[-1].endswith("\n") else [text]
    return "".join(pieces)


def _text(content: Any) -> str:
    return "".join(_texts(content)) if type(content) is list else _string(content)


def _texts(content: Any) -> list[str]:
    if not isinstance(content, list):
        return [_string(content)]
    return [_string(part.get("text") if isinstance(part, dict) else part) for part in content]


def _string(value: Any) -> str:
    """The server keeps C strings, which end at a NUL."""
    return value.partition("\0")[0] if isinstance(value, str) else ""


def _no_messages() -> NotARequest:
    return NotARequest(
        "This is not a chat request, which is a JSON object with a `messages` list.",
        "Give the body of a POST to /v1/chat/completions or /v1/messages.",
    )


def _invalid(why: str) -> BadInput:
    return BadInput(f"The server would refuse this request: {why}.", "Correct that field.")
