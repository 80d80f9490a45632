"""Where a request's messages are, and what each of them is, in any of the three APIs."""

import json
from enum import Enum, auto
from typing import Any

CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH = "/v1/chat/completions", "/v1/messages", "/v1/responses"
LIST_NAMES = {CHAT_PATH: "messages", MESSAGES_PATH: "messages", RESPONSES_PATH: "input"}
MOST_PUNCTUATION = 2_000_000
"""This many commas and opening brackets bound the memory that parsing takes."""
_CALL_TYPES = ("function_call", "custom_tool_call", "local_shell_call", "tool_search_call")


class Kind(Enum):
    SYSTEM = auto()
    REPLY = auto()
    CALL = auto()
    """A tool call that is an item of its own, as in the Responses API."""
    RESULT = auto()
    OTHER = auto()


def is_too_intricate(body: bytes | bytearray) -> bool:
    return len(body) > MOST_PUNCTUATION and sum(map(body.count, b",[{")) > MOST_PUNCTUATION


def parse_body(body: bytes | bytearray) -> Any:
    """Like ds4, it takes raw control characters in a string. Raises ValueError or RecursionError."""
    if is_too_intricate(body):
        raise ValueError("the body is too intricate")
    return json.loads(body.decode(errors="replace"), strict=False)


def kind_of(item: object) -> Kind:
    if not isinstance(item, dict):
        return Kind.OTHER
    role, item_type, content = item.get("role"), str(item.get("type")), item.get("content")
    if item_type in _CALL_TYPES:
        return Kind.CALL
    if role == "assistant" or item_type == "reasoning" or item_type.endswith("_call"):
        return Kind.REPLY
    if role in ("tool", "function") or item_type.endswith("_output"):
        return Kind.RESULT
    if role in ("system", "developer"):
        return Kind.SYSTEM
    if isinstance(content, list) and any(
        isinstance(block, dict) and block.get("type") == "tool_result" for block in content
    ):
        return Kind.RESULT
    return Kind.OTHER
