"""An OpenAI chat, Anthropic messages or Responses body, reduced to what the server puts in the prompt."""

import re
from typing import Any, NamedTuple

from ds4ctl.ds4.families import all_families
from ds4ctl.prompt.message import (
    Call,
    Message,
    Tool,
    c_string,
    invalid,
    read_arguments,
    read_tools,
)
from ds4ctl.prompt.rawjson import Entry, NotARequest, Reader, check_size
from ds4ctl.prompt.responses import Input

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
_GIVE_A_BODY = "Give the body of a POST to /v1/chat/completions, /v1/messages or /v1/responses."


class Thinking(NamedTuple):
    is_on: bool
    is_max: bool


class ChatRequest(NamedTuple):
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


def read_request(body: bytes, api: str | None = None) -> ChatRequest:
    """Without `api`, the body's fields decide."""
    check_size(body)
    try:
        text, is_utf8 = body.decode(), True
    except UnicodeDecodeError:
        text, is_utf8 = body.decode(errors="surrogateescape"), False
    reader = Reader(text)
    entries = _top_level(reader)
    fields = {entry.key: entry.value for entry in entries}
    offered = [] if fields.get("tools") is None else fields["tools"]
    if api == RESPONSES or (api is None and _is_responses(fields)):
        api, (messages, loaded_tools) = RESPONSES, _responses_input(reader, fields)
        items = [item.value for item in fields["input"]] if isinstance(fields.get("input"), list) else []
    else:
        listed = fields.get("messages")
        if not isinstance(listed, list):
            raise _no_messages()
        items = [entry.value for entry in listed]
        api = api or _guess_api(fields, items, offered if isinstance(offered, list) else [])
        messages = [_message(reader, number, entry, api) for number, entry in enumerate(listed)]
        loaded_tools = []
    if not isinstance(offered, list):
        raise invalid("`tools` is not a list")
    if api == ANTHROPIC and (system := _system(fields.get("system"))):
        messages.append(Message(None, "system", system))
    choice = fields.get("tool_choice")
    if api == ANTHROPIC:
        choice = choice.get("type") if isinstance(choice, dict) else None
    tools = [] if choice == "none" else read_tools(reader, offered) + loaded_tools
    thinking, earlier = _thinking(entries, api, is_late=True), _thinking(entries, api, is_late=False)
    images = _count_images(items)
    return ChatRequest(api, messages, tools, thinking.is_on, thinking.is_max, earlier, images, is_utf8)


def _is_responses(fields: dict[str, Any]) -> bool:
    """Many JSON files have a member called `input`, so that name alone is no proof."""
    given = fields.get("input")
    if "messages" in fields or not isinstance(given, str | list):
        return False
    if isinstance(given, list) and given:
        return all(isinstance(item.value, dict) for item in given) and (
            not _RESPONSES_FIELDS.isdisjoint(fields) or not {"role", "type"}.isdisjoint(given[0].value)
        )
    return len(fields) == 1 or not _RESPONSES_FIELDS.isdisjoint(fields)


def _responses_input(reader: Reader, fields: dict[str, Any]) -> tuple[list[Message], list[Tool]]:
    for key in ("previous_response_id", "conversation"):
        if fields.get(key) is not None:
            raise invalid(f"it keeps no conversations, and so does not take `{key}`")
    if fields.get("tool_choice") not in (None, "auto", "none"):
        raise invalid("its `tool_choice` is neither auto nor none")
    instructions = c_string(fields.get("instructions"))
    messages = [Message(None, "system", instructions)] if instructions else []
    given = fields.get("input")
    if isinstance(given, str):
        return [*messages, Message(None, "user", c_string(given))], []
    if not isinstance(given, list):
        raise invalid("`input` is neither a string nor a list")
    read = Input(reader, given)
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
        is_listed = key in ("input", "messages", "tools") and reader.text.startswith("[", at)
        return reader.entries(at) if is_listed else reader.value(at)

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


def _message(reader: Reader, number: int, entry: Entry, api: str) -> Message:
    fields = entry.value
    role = fields.get("role", "user") if type(fields) is dict else None
    if type(role) is not str:
        raise invalid(f"messages[{number}] is not an object whose role is a string")
    content = fields.get("content")
    if api == OPENAI:
        calls = _openai_calls(reader, number, entry) if fields.get("tool_calls") else []
        return Message(number, role, _text(content), _text(fields.get("reasoning_content")), calls)
    if type(content) is not list:
        return Message(number, role, c_string(content))
    passages, reasoning = [], []
    for block in content:
        if type(block) is not dict:
            passages.append((c_string(block), False))
        elif block.get("type") == "tool_result":
            passages.append((_text(block.get("content")), True))
        elif not _is_call(block):
            reasoning.append(_text(block.get("thinking")))
            if "text" in block:
                passages.append((_text(block["text"]), False))
    calls = _anthropic_calls(reader, entry) if any(map(_is_call, content)) else []
    text, has_result = "".join(text for text, _ in passages), any(is_result for _, is_result in passages)
    return Message(number, role, text, "".join(reasoning), calls, passages if has_result else ())


def _is_call(block: Any) -> bool:
    return type(block) is dict and block.get("type") == "tool_use"


def _anthropic_calls(reader: Reader, message: Entry) -> list[Call]:
    calls = []
    for block in reader.inside(message, "content"):
        if _is_call(block.value):
            source = reader.source(reader.member(block.start, "input")) if "input" in block.value else "{}"
            calls.append((c_string(block.value.get("name")), read_arguments(source)))
    return calls


def _openai_calls(reader: Reader, number: int, message: Entry) -> list[Call]:
    given, calls = message.value["tool_calls"], []
    if type(given) is not list or any(type(call) is not dict for call in given):
        raise invalid(f"messages[{number}].tool_calls is not a list of objects")
    for call in reader.inside(message, "tool_calls"):
        function = call.value.get("function")
        if type(function) is dict and "name" in function and "arguments" in function:
            if type(source := function["arguments"]) is not str:
                source = reader.source(
                    reader.member(reader.member(call.start, "function").start, "arguments")
                )
            calls.append((c_string(function["name"]), read_arguments(c_string(source))))
    return calls


def _system(value: Any) -> str:
    pieces = list[str]()
    for text in _texts(value):
        if text and not text.startswith(_PRIVATE_SYSTEM_TEXT):
            pieces += ["\n", text] if pieces and not pieces[-1].endswith("\n") else [text]
    return "".join(pieces)


def _text(content: Any) -> str:
    return "".join(_texts(content))


def _texts(content: Any) -> list[str]:
    if not isinstance(content, list):
        return [c_string(content)]
    return [c_string(part.get("text") if isinstance(part, dict) else part) for part in content]


def _no_messages() -> NotARequest:
    return NotARequest(
        "This is not a chat request, which is a JSON object with a `messages` list or an `input`.",
        _GIVE_A_BODY,
    )
