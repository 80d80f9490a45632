"""The `input` of a Responses request, as the chat messages that the server makes of it."""

from ds4ctl.prompt.message import Call, Message, Tool, c_string, invalid, read_arguments, read_tools
from ds4ctl.prompt.rawjson import Entry, Reader

_TEXT_PARTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_OWN_CALLS = ("function_call", "custom_tool_call")
# The server runs no hosted tool. It shows each such call as a call to a function of this name.
_HOSTED_CALLS = {
    "local_shell_call": "local_shell",
    "tool_search_call": "tool_search",
    "web_search_call": "web_search_call",
    "image_generation_call": "image_generation_call",
}
_OWN_OUTPUTS = tuple(f"{kind}_output" for kind in _OWN_CALLS)
_HOSTED_OUTPUTS = ("tool_search_output", *(f"{kind}_output" for kind in _HOSTED_CALLS))
_PASSED_OVER = ("compaction", "context_compaction")


class Input:
    def __init__(self, reader: Reader, items: list[Entry]) -> None:
        self.messages: list[Message] = []
        self.loaded_tools: list[Tool] = []
        """The tools that a search has found. The server adds them to those that the request offers."""
        self._reader = reader
        self._reasoning = ""
        for number, item in enumerate(items):
            self._read(number, item)
        self._end_reasoning(len(items) - 1)

    def _read(self, number: int, item: Entry) -> None:
        fields = item.value
        kind = fields.get("type", "message") if isinstance(fields, dict) else None
        if not isinstance(kind, str):
            raise invalid(f"input[{number}] is not an object whose type is a string")
        if fields.get("status") not in (None, "", "completed"):
            raise invalid(f"the status of input[{number}] is not `completed`")
        if kind in _OWN_CALLS or kind in _HOSTED_CALLS:
            self._add_call(number, self._call(kind, item))
        elif kind == "message" and fields.get("role") == "assistant":
            self._add_reply(number, _text(number, fields.get("content")))
        elif kind not in _PASSED_OVER:
            self._end_reasoning(number - 1)
            self._read_other(number, kind, item)

    def _read_other(self, number: int, kind: str, item: Entry) -> None:
        fields = item.value
        if kind == "message":
            role = c_string(fields.get("role", "user"))
            self.messages.append(Message(number, role, _text(number, fields.get("content"))))
        elif kind == "reasoning":
            texts = (_text(number, fields.get(key)) for key in ("summary", "content"))
            self._reasoning = "\n".join(filter(None, texts))
        elif kind in _OWN_OUTPUTS or kind in _HOSTED_OUTPUTS:
            if kind == "tool_search_output" and isinstance(fields.get("tools"), list):
                self.loaded_tools += read_tools(self._reader, self._reader.inside(item, "tools"))
            if isinstance(fields.get("output"), list):
                text = _text(number, fields["output"])
            else:
                keys = ("output",) if kind in _OWN_OUTPUTS else ("output", "result", "tools")
                text = self._spelled(item, keys, default="")
            self.messages.append(Message(number, "tool", text))
        else:
            raise invalid(f"input[{number}] has the unknown type {kind[:40]!r}")

    def _call(self, kind: str, item: Entry) -> Call:
        name, keys = c_string(item.value.get("name")), ["arguments", "input"]
        if kind in _HOSTED_CALLS:
            name, keys = _HOSTED_CALLS[kind], ["action", *keys]
        elif kind == "function_call" and name:
            name = c_string(item.value.get("namespace")) + name
        return name, read_arguments(self._spelled(item, tuple(keys), default="{}"))

    def _spelled(self, item: Entry, keys: tuple[str, ...], default: str) -> str:
        """The first of these members that the item has: a string's text, or else the value's JSON."""
        for key in keys:
            if isinstance(value := item.value.get(key), str) and key != "action":
                return c_string(value)
            if key in item.value:
                return self._reader.source(self._reader.member(item.start, key))
        return default

    def _add_reply(self, number: int, text: str) -> None:
        self.messages.append(Message(number, "assistant", text, reasoning=self._reasoning))
        self._reasoning = ""

    def _add_call(self, number: int, call: Call) -> None:
        if not self.messages or self.messages[-1].role != "assistant":
            self._add_reply(number, "")
        reply = self.messages[-1]
        if not reply.reasoning:
            reply.reasoning, self._reasoning = self._reasoning, ""
        reply.calls.append(call)

    def _end_reasoning(self, number: int) -> None:
        """Reasoning that no reply follows becomes a reply with no text."""
        if self._reasoning:
            self._add_reply(number, "")


def _text(number: int, content: object) -> str:
    if content is None or isinstance(content, str):
        return c_string(content)
    texts = []
    for part in content if isinstance(content, list) else [None]:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(part, str):
            texts.append(c_string(part))
        elif isinstance(part, dict) and kind in _TEXT_PARTS and "text" in part:
            texts.append(c_string(part["text"]))
        elif kind != "input_image":
            raise invalid(f"input[{number}] has content that is neither text nor an image")
    return "".join(texts)
