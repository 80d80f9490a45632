"""An OpenAI chat or Anthropic messages body, reduced to what the server puts in the prompt."""

import codecs
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ds4ctl.errors import BadInput
from ds4ctl.prompt.rawjson import Entry, NotARequest, Reader, check_size, minified, pairs

OPENAI, ANTHROPIC = "openai", "anthropic"
SYSTEM_ROLES = ("system", "developer")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OPENAI_FIELDS = frozenset(("tool_calls", "tool_call_id", "reasoning_content"))
_ANTHROPIC_FIELDS = frozenset(("system", "output_config", "stop_sequences"))
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")
# These belong to the Responses API, and the server rewrites them instead of copying them.
_REWRITTEN_TOOLS = ("namespace", "tool_search")
# Clients put billing data in the system prompt under this name, and the server leaves it out.
_PRIVATE_SYSTEM_TEXT = "x-anthropic-"
_INPUT_OBJECT = re.compile(r'"input"\s*:\s*(?=\{)')
_FUNCTION_START = re.compile(r'\{ ?"type": ?"function", ?"function": ?')
_GIVE_A_BODY = "Give the body of a POST to /v1/chat/completions or /v1/messages."
_LITERALS = {True: "true", False: "false", None: "null"}

# A request has thousands of these, and a plain tuple is much quicker to make than a named one.
Argument = tuple[str, str, bool]
"""Its name, its value, and whether that is a string."""
Call = tuple[str, list[Argument]]
"""The tool's name, and its arguments."""
Passage = tuple[str, bool]
"""A text, and whether it is a tool's result."""


@dataclass(slots=True)
class Message:
    number: int | None
    """Its place in `messages`, from 0. None for Anthropic's `system`."""
    role: str
    text: str
    is_whole: bool = True
    reasoning: str = ""
    calls: Sequence[Call] = ()
    passages: Sequence[Passage] = ()
    """The parts of `text`, if any of them is a tool's result."""


class Tool(NamedTuple):
    name: str
    schema: str
    """The schema's JSON, as the client spelled it."""


class Request(NamedTuple):
    api: str
    messages: list[Message]
    tools: list[Tool]
    thinking: bool
    wants_max_effort: bool
    is_utf8: bool
    """If the body is not UTF-8, its strings hold the invalid bytes as surrogates."""
    cut_in: str | None
    """The field in which a cut-off body stops."""


class _Listed:
    """The values in `messages`. Where each stood is found only if a call's spelling is needed."""

    def __init__(self, reader: Reader, start: int) -> None:
        self._reader, self._start = reader, start
        self.values, self.whole, self.end = reader.items(start)
        self._opened: dict[tuple[int, str], list[Entry]] = {}

    def arguments_source(self, number: int, index: int) -> str:
        call = self._inside(number, "tool_calls")[index]
        function = self._reader.member(call.start, "function")
        return self._reader.source(self._reader.member(function.start, "arguments"))

    def spelled_input(self, number: int, index: int) -> list[Argument]:
        reader = self._reader
        if start := self._inputs.get((number, index)):
            return _members(reader, start)
        block = self._inside(number, "content")[index]
        return _spelled_arguments(reader.source(reader.member(block.start, "input")))

    def _inside(self, number: int, key: str) -> list[Entry]:
        if (number, key) not in self._opened:
            member = self._reader.member(self._entries[number].start, key)
            self._opened = {(number, key): self._reader.entries(member.start)[0]}
        return self._opened[number, key]

    @cached_property
    def _entries(self) -> list[Entry]:
        return self._reader.entries(self._start)[0]

    @cached_property
    def _inputs(self) -> dict[tuple[int, int], int]:
        """Where each block's `input` object starts, provided that nothing else has that name."""
        blocks = [
            (number, index)
            for number, message in enumerate(self.values)
            if type(message) is dict and type(message.get("content")) is list
            for index, block in enumerate(message["content"])
            if type(block) is dict and type(block.get("input")) is dict
        ]
        starts = [found.end() for found in _INPUT_OBJECT.finditer(self._reader.text, self._start, self.end)]
        return dict(zip(blocks, starts, strict=True)) if len(blocks) == len(starts) else {}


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
        listed = _Listed(Reader("[]"), 0)
    if not isinstance(listed, _Listed):
        raise _no_messages()
    offered = [] if fields.get("tools") is None else fields["tools"]
    if not isinstance(offered, list):
        raise _invalid("`tools` is not a list")
    api = api or _guess_api(fields, listed.values, offered)
    messages = _messages(listed, api)
    if api == ANTHROPIC and (system := _system(fields.get("system"))):
        messages.append(Message(None, "system", system))
    choice = fields.get("tool_choice")
    if api == ANTHROPIC:
        choice = choice.get("type") if isinstance(choice, dict) else None
    tools = [] if choice == "none" else [_tool(reader, tool) for tool in offered if reader.is_whole(tool)]
    thinking, effort = _thinking([entry for entry in entries if reader.is_whole(entry)], api)
    cut_in = entries[-1].key if entries and not reader.is_whole(entries[-1]) else None
    return Request(api, messages, tools, thinking, thinking and effort == "max", is_utf8, cut_in)


def _top_level(reader: Reader) -> list[Entry]:
    def read(key: str, at: int) -> tuple[Any, int]:
        is_list = reader.text.startswith("[", at)
        if is_list and key == "messages":
            return (listed := _Listed(reader, at)), listed.end
        return reader.entries(at, read_tool) if is_list and key == "tools" else reader.value(at)

    def read_tool(_: str, at: int) -> tuple[Any, int]:
        """In the usual form, the function's place is noted now, which spares reading it twice."""
        if opening := _FUNCTION_START.match(reader.text, at):
            function, end = reader.value(opening.end())
            if reader.text.startswith("}", end):
                return {"function": Entry("function", function, opening.end(), end)}, end + 1
        return reader.value(at)

    start = reader.after_space(0)
    if start == len(reader.text):
        raise NotARequest("The request is empty.", _GIVE_A_BODY)
    if reader.text.startswith(("```", "//", "/*", "#"), start):
        raise NotARequest(
            "A code fence or a comment stands before the request.", "Keep only its JSON object."
        )
    if not reader.text.startswith("{", start):
        raise _no_messages()
    entries, end = reader.entries(start, read)
    if reader.after_space(end) < len(reader.text):
        raise NotARequest("More text follows the request's JSON object.", "Keep one request in a file.")
    return entries


def _guess_api(fields: dict[str, Any], listed: list[Any], tools: list[Entry]) -> str:
    """A body with no sign of either API renders the same in both."""
    messages = [value for value in listed if isinstance(value, dict)]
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
    """The last field that sets thinking wins, and the model's name counts only if there is none."""
    enabled, stated, effort, model = True, False, "high", None
    for entry in entries:
        key, value = entry.key, entry.value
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
        if isinstance(entry.value.get("function"), Entry):
            entry = entry.value["function"]
        elif "function" in entry.value:
            entry = reader.member(entry.start, "function")
        elif (kind := entry.value.get("type")) in _REWRITTEN_TOOLS:
            raise BadInput(
                f"Cannot count a tool of type {kind}, which belongs to the Responses API.",
                "List it as plain function tools.",
            )
    name = entry.value.get("name") if isinstance(entry.value, dict) else None
    return Tool(name if isinstance(name, str) else "", reader.source(entry))


def _messages(listed: _Listed, api: str) -> list[Message]:
    messages, whole = [], listed.whole
    for number, fields in enumerate(listed.values):
        is_whole = number < whole
        role = fields.get("role", "user" if is_whole else "") if type(fields) is dict else None
        if type(role) is not str:
            if is_whole:
                raise _invalid(f"messages[{number}] is not an object whose role is a string")
            message = Message(number, "", "", is_whole)
        elif api == OPENAI:
            message = Message(number, role, _text(fields.get("content")), is_whole)
            if "reasoning_content" in fields:
                message.reasoning = _text(fields["reasoning_content"])
            if "tool_calls" in fields and fields["tool_calls"] and is_whole:
                message.calls = _openai_calls(listed, number, fields["tool_calls"])
        elif type(content := fields.get("content")) is list:
            message = _from_blocks(listed, number, role, content)
        else:
            message = Message(number, role, _string(content), is_whole)
        messages.append(message)
    return messages


def _from_blocks(listed: _Listed, number: int, role: str, blocks: list[Any]) -> Message:
    is_whole, has_result = number < listed.whole, False
    texts, passages, reasoning, calls = [], [], [], []
    for index, block in enumerate(blocks):
        is_result = False
        if type(block) is not dict:
            text = _string(block)
        elif (kind := block.get("type")) == "tool_result":
            text, is_result, has_result = _text(block.get("content")), True, True
        elif kind == "tool_use":
            if is_whole:
                given = block.get("input", {})
                arguments = _flat_arguments(given.items()) if type(given) is dict else None
                if arguments is None:
                    arguments = listed.spelled_input(number, index)
                calls.append((_string(block.get("name")), arguments))
            continue
        else:
            if "thinking" in block:
                reasoning.append(_text(block["thinking"]))
            if "text" not in block:
                continue
            text = _text(block["text"])
        texts.append(text)
        passages.append((text, is_result))
    return Message(
        number, role, "".join(texts), is_whole, "".join(reasoning), calls, passages if has_result else ()
    )


def _openai_calls(listed: _Listed, number: int, given: Any) -> list[Call]:
    calls = []
    for index, call in enumerate(given if type(given) is list else [None]):
        if type(call) is not dict:
            raise _invalid(f"messages[{number}].tool_calls is not a list of objects")
        function = call.get("function")
        if type(function) is dict and "name" in function and "arguments" in function:
            source = function["arguments"]
            source = _string(source if type(source) is str else listed.arguments_source(number, index))
            members = pairs(source)
            arguments = _flat_arguments(members) if members else None
            calls.append((_string(function["name"]), arguments or _spelled_arguments(source)))
    return calls


def _flat_arguments(members: Iterable[tuple[str, Any]]) -> list[Argument] | None:
    """The usual case, which needs no second reading for its spelling. None if one is a list or an object."""
    arguments = []
    for key, value in members:
        if type(value) is str:
            arguments.append((key, _string(value), True))
        elif type(value) is bytes:
            arguments.append((key, value.decode(), False))
        elif type(value) is bool or value is None:
            arguments.append((key, _LITERALS[value], False))
        else:
            return None
    return arguments


def _spelled_arguments(source: str) -> list[Argument]:
    """What is not a JSON object becomes one string argument."""
    reader = Reader(source)
    try:
        if source.startswith("{", start := reader.after_space(0)):
            return _members(reader, start)
    except BadInput:
        pass
    return [("arguments", source, True)]


def _members(reader: Reader, start: int) -> list[Argument]:
    return [
        (entry.key, _string(entry.value), True)
        if type(entry.value) is str
        else (entry.key, minified(reader.source(entry)), False)
        for entry in reader.entries(start)[0]
    ]


def _system(value: Any) -> str:
    pieces = list[str]()
    for text in _texts(value):
        if text and not text.startswith(_PRIVATE_SYSTEM_TEXT):
            pieces += ["\n", text] if pieces and not pieces[-1].endswith("\n") else [text]
    return "".join(pieces)


def _text(content: Any) -> str:
    if type(content) is str and "\0" not in content:
        return content
    return "".join(_texts(content)) if type(content) is list else _string(content)


def _texts(content: Any) -> list[str]:
    if not isinstance(content, list):
        return [_string(content)]
    return [_string(part.get("text") if isinstance(part, dict) else part) for part in content]


def _string(value: Any) -> str:
    """The server keeps C strings, which end at a NUL."""
    if type(value) is not str:
        return ""
    return value[: value.index("\0")] if "\0" in value else value


def _no_messages() -> NotARequest:
    return NotARequest(
        "This is not a chat request, which is a JSON object with a `messages` list.",
        _GIVE_A_BODY,
    )


def _invalid(why: str) -> BadInput:
    return BadInput(f"The server would refuse this request: {why}.", "Correct that field.")
