"""An OpenAI chat, Anthropic messages or Responses body, reduced to what the server puts in the prompt."""

import codecs
import re
from functools import cached_property
from typing import Any, NamedTuple

from ds4ctl.ds4.families import all_families
from ds4ctl.prompt.message import (
    Argument,
    Call,
    Message,
    c_string,
    flat_arguments,
    invalid,
    object_arguments,
    read_arguments,
    spelled_arguments,
)
from ds4ctl.prompt.rawjson import Entry, NotARequest, Reader, check_size
from ds4ctl.prompt.responses import Input
from ds4ctl.prompt.tools import Tool, read_tools

OPENAI, ANTHROPIC, RESPONSES = "openai", "anthropic", "responses"
SYSTEM_ROLES = ("system", "developer")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NUMERIC_EFFORT = re.compile(r"0*(?:[0-9]{1,2}|100)")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_RESPONSES_FIELDS = frozenset(("model", "instructions", "tools", "stream", "reasoning", "max_output_tokens"))
_OPENAI_FIELDS = frozenset(("tool_calls", "tool_call_id", "reasoning_content"))
_ANTHROPIC_FIELDS = frozenset(("system", "output_config", "stop_sequences"))
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking")
# Clients put billing data in the system prompt under this name, and the server leaves it out.
_PRIVATE_SYSTEM_TEXT = "x-anthropic-"
_INPUT_OBJECT = re.compile(r'"input"\s*:\s*(?=\{)')
_FUNCTION_START = re.compile(r'\{ ?"type": ?"function", ?"function": ?')
_GIVE_A_BODY = "Give the body of a POST to /v1/chat/completions, /v1/messages or /v1/responses."


class Thinking(NamedTuple):
    is_on: bool
    is_max: bool


class Request(NamedTuple):
    api: str
    messages: list[Message]
    tools: list[Tool]
    thinking: bool
    wants_max_effort: bool
    earlier_thinking: Thinking
    """As builds before September 2026 read it. They know fewer model names, and no `chat_template_kwargs`."""
    images: int
    is_utf8: bool
    """If the body is not UTF-8, its strings hold the invalid bytes as surrogates."""
    cut_in: str | None
    """The field in which a cut-off body stops. `input` counts as `messages`."""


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
            return object_arguments(reader, start)
        block = self._inside(number, "content")[index]
        return spelled_arguments(reader.source(reader.member(block.start, "input")))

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
    offered = [] if fields.get("tools") is None else fields["tools"]
    if api == RESPONSES or (api is None and _is_responses(fields, cut_off)):
        api, (messages, loaded_tools) = RESPONSES, _responses_input(reader, fields, cut_off)
        items = [item.value for item in fields["input"]] if isinstance(fields.get("input"), list) else []
    else:
        listed = fields.get("messages")
        if cut_off and listed is None:
            listed = _Listed(Reader("[]"), 0)
        if not isinstance(listed, _Listed):
            raise _no_messages()
        api = api or _guess_api(fields, listed.values, offered if isinstance(offered, list) else [])
        messages, loaded_tools, items = _messages(listed, api), [], listed.values
    if not isinstance(offered, list):
        raise invalid("`tools` is not a list")
    if api == ANTHROPIC and (system := _system(fields.get("system"))):
        messages.append(Message(None, "system", system))
    choice = fields.get("tool_choice")
    if api == ANTHROPIC:
        choice = choice.get("type") if isinstance(choice, dict) else None
    tools = [] if choice == "none" else read_tools(reader, offered) + loaded_tools
    whole = [entry for entry in entries if reader.is_whole(entry)]
    thinking, earlier = _thinking(whole, api, is_late=True), _thinking(whole, api, is_late=False)
    cut_in = entries[-1].key if entries and not reader.is_whole(entries[-1]) else None
    return Request(
        api,
        messages,
        tools,
        thinking.is_on,
        thinking.is_max,
        earlier,
        _count_images(items) if b"image" in body else 0,
        is_utf8,
        "messages" if cut_in == "input" else cut_in,
    )


def _is_responses(fields: dict[str, Any], cut_off: bool) -> bool:
    """Many JSON files have a member called `input`, so that name alone is no proof."""
    given = fields.get("input")
    if "messages" in fields or not isinstance(given, str | list):
        return False
    if isinstance(given, list) and given and not cut_off:
        return all(isinstance(item.value, dict) for item in given) and (
            not _RESPONSES_FIELDS.isdisjoint(fields) or not {"role", "type"}.isdisjoint(given[0].value)
        )
    return len(fields) == 1 or not _RESPONSES_FIELDS.isdisjoint(fields)


def _responses_input(
    reader: Reader, fields: dict[str, Any], cut_off: bool
) -> tuple[list[Message], list[Tool]]:
    for key in ("previous_response_id", "conversation"):
        if fields.get(key) is not None:
            raise invalid(f"it keeps no conversations, and so does not take `{key}`")
    if not cut_off and fields.get("tool_choice") not in (None, "auto", "none"):
        raise invalid("its `tool_choice` is neither auto nor none")
    instructions = c_string(fields.get("instructions"))
    messages = [Message(None, "system", instructions)] if instructions else []
    given = fields.get("input")
    if isinstance(given, str):
        return [*messages, Message(None, "user", c_string(given), is_whole=not cut_off)], []
    if not (isinstance(given, list) or cut_off):
        raise invalid("`input` is neither a string nor a list")
    read = Input(reader, given if isinstance(given, list) else [], cut_off)
    return messages + read.messages, read.loaded_tools


def _count_images(items: list[Any]) -> int:
    """An image is a part of a message's content, or of a tool result's."""
    count = 0
    while items:
        fields = [item for item in items if type(item) is dict]
        count += sum(item.get("type") in _IMAGE_PARTS for item in fields)
        inner = (item.get("content") or item.get("output") for item in fields)
        items = [part for parts in inner if type(parts) is list for part in parts]
    return count


def _top_level(reader: Reader) -> list[Entry]:
    def read(key: str, at: int) -> tuple[Any, int]:
        is_list = reader.text.startswith("[", at)
        if is_list and key == "input":
            return reader.entries(at)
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


def _thinking(entries: list[Entry], api: str, is_late: bool) -> Thinking:
    """The last field that sets thinking wins, and the model's name counts only if there is none."""
    enabled, stated, effort, model = True, False, "high", ""
    for entry in entries:
        key, value = entry.key, entry.value
        members = value if isinstance(value, dict) else {}
        if key == "model":
            model = c_string(value)
        elif api == RESPONSES:
            if key == "reasoning" and members.get("effort") is not None:
                stated, effort = True, members["effort"]
        elif key == "thinking" or (key == "think" and api == OPENAI):
            stated, switch = True, members.get("type")
            if isinstance(value, bool) or switch in ("enabled", "disabled"):
                enabled = value is True or switch == "enabled"
        elif key == "reasoning_effort" and value is not None:
            effort = value
        elif key == "output_config" and api == ANTHROPIC:
            effort = members.get("effort") or effort
        elif key == "chat_template_kwargs" and api == OPENAI and is_late:
            if isinstance(members.get("enable_thinking"), bool):
                stated, enabled = True, members["enable_thinking"]
            effort = members.get("reasoning_effort") or effort
        if effort not in _EFFORTS and not _NUMERIC_EFFORT.fullmatch(c_string(effort)):
            raise invalid(f'its reasoning effort is not one of {", ".join(_EFFORTS)}, or "0" to "100"')
    if not stated:
        families = all_families() if is_late else all_families()[:1]
        enabled = all(family.thinking_by_name.get(model, True) for family in families)
    is_on = enabled and effort.strip("0") not in ("none", "")
    return Thinking(is_on, is_on and effort == "max")


def _messages(listed: _Listed, api: str) -> list[Message]:
    messages, whole = [], listed.whole
    for number, fields in enumerate(listed.values):
        is_whole = number < whole
        role = fields.get("role", "user" if is_whole else "") if type(fields) is dict else None
        if type(role) is not str:
            if is_whole:
                raise invalid(f"messages[{number}] is not an object whose role is a string")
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
            message = Message(number, role, c_string(content), is_whole)
        messages.append(message)
    return messages


def _from_blocks(listed: _Listed, number: int, role: str, blocks: list[Any]) -> Message:
    is_whole, has_result = number < listed.whole, False
    texts, passages, reasoning, calls = [], [], [], []
    for index, block in enumerate(blocks):
        is_result = False
        if type(block) is not dict:
            text = c_string(block)
        elif (kind := block.get("type")) == "tool_result":
            text, is_result, has_result = _text(block.get("content")), True, True
        elif kind == "tool_use":
            if is_whole:
                given = block.get("input", {})
                arguments = flat_arguments(given.items()) if type(given) is dict else None
                if arguments is None:
                    arguments = listed.spelled_input(number, index)
                calls.append((c_string(block.get("name")), arguments))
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
            raise invalid(f"messages[{number}].tool_calls is not a list of objects")
        function = call.get("function")
        if type(function) is dict and "name" in function and "arguments" in function:
            source = function["arguments"]
            source = c_string(source if type(source) is str else listed.arguments_source(number, index))
            calls.append((c_string(function["name"]), read_arguments(source)))
    return calls


def _system(value: Any) -> str:
    pieces = list[str]()
    for text in _texts(value):
        if text and not text.startswith(_PRIVATE_SYSTEM_TEXT):
            pieces += ["\n", text] if pieces and not pieces[-1].endswith("\n") else [text]
    return "".join(pieces)


def _text(content: Any) -> str:
    if type(content) is str and "\0" not in content:
        return content
    return "".join(_texts(content)) if type(content) is list else c_string(content)


def _texts(content: Any) -> list[str]:
    if not isinstance(content, list):
        return [c_string(content)]
    return [c_string(part.get("text") if isinstance(part, dict) else part) for part in content]


def _no_messages() -> NotARequest:
    return NotARequest(
        "This is not a chat request, which is a JSON object with a `messages` list or an `input`.",
        _GIVE_A_BODY,
    )
