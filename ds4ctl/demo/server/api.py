"""The request and response bodies of the OpenAI and Anthropic routes."""

import json
import time
from typing import Any, NamedTuple

from .connection import Connection
from .transcript import render

MODELS = ("deepseek-v4-flash", "deepseek-v4-pro")
Document = dict[str, Any]


class Usage(NamedTuple):
    prompt: int
    cached: int | None
    """None in the eras that do not report it."""
    output: int


def describe_model(name: str, ctx: int) -> Document:
    return {"id": name, "object": "model", "owned_by": "ds4 (simulated)", "context_length": ctx}


class Chat:
    """One request to /v1/chat/completions. The methods that write return False if the write failed."""

    kind = "chat"

    def __init__(self, connection: Connection, body: Document) -> None:
        self.connection, self._body = connection, body
        self._id = f"sim-{time.time_ns():x}"
        self._model = str(body.get("model", MODELS[0]))
        self._wants_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        self.prompt = render(self._messages(), body.get("tools"))
        self.flags = " TOOLS" if body.get("tools") else ""
        self.streams = bool(body.get("stream"))
        limit = body.get("max_tokens", body.get("max_completion_tokens"))
        self.max_tokens = None if limit is None else max(int(limit), 0)

    def _messages(self) -> list[Document]:
        return list(self._body["messages"])

    def _event(self, document: Document) -> bool:
        return self.connection.send(f"data: {json.dumps(document)}\n\n")

    def _envelope(self, text: str, finish: str | None) -> Document:
        kind, part = ("chat.completion.chunk", "delta") if self.streams else ("chat.completion", "message")
        choice = {"index": 0, part: {"role": "assistant", "content": text}, "finish_reason": finish}
        created = int(time.time())
        return {"id": self._id, "object": kind, "created": created, "model": self._model, "choices": [choice]}

    def _usage(self, usage: Usage) -> Document:
        counts: Document = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
        }
        if usage.cached is not None:
            written = usage.prompt - usage.cached
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached, "cache_write_tokens": written}
        return counts

    def open_stream(self, usage: Usage) -> bool:
        return self.connection.start_stream()

    def stream(self, text: str) -> bool:
        return self._event(self._envelope(text, None))

    def close_stream(self, finish: str, usage: Usage) -> bool:
        last = self._envelope("", finish)
        totals = [last | {"choices": [], "usage": self._usage(usage)}] if self._wants_usage else []
        return all(map(self._event, [last, *totals])) and self.connection.send("data: [DONE]\n\n")

    def answer(self, text: str, finish: str, usage: Usage) -> bool:
        return self.connection.respond(200, self._envelope(text, finish) | {"usage": self._usage(usage)})


class Completion(Chat):
    kind = "completion"

    def _messages(self) -> list[Document]:
        return [{"role": "user", "content": self._body["prompt"]}]

    def _envelope(self, text: str, finish: str | None) -> Document:
        choice = {"index": 0, "text": text, "finish_reason": finish}
        return super()._envelope(text, finish) | {"object": "text_completion", "choices": [choice]}


class Messages(Chat):
    def _messages(self) -> list[Document]:
        system = self._body.get("system")
        return [*([{"role": "system", "content": system}] if system else []), *self._body["messages"]]

    def _event(self, document: Document) -> bool:
        return self.connection.send(f"event: {document['type']}\ndata: {json.dumps(document)}\n\n")

    def _envelope(self, text: str, finish: str | None) -> Document:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [{"type": "text", "text": text}] if text else [],
            "stop_reason": finish and ("max_tokens" if finish == "length" else "end_turn"),
        }

    def _usage(self, usage: Usage) -> Document:
        if usage.cached is None:
            return {"input_tokens": usage.prompt, "output_tokens": usage.output}
        return {
            "input_tokens": 0,
            "output_tokens": usage.output,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.prompt - usage.cached,
        }

    def open_stream(self, usage: Usage) -> bool:
        events: list[Document] = [
            {"type": "message_start", "message": self._envelope("", None) | {"usage": self._usage(usage)}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ]
        return self.connection.start_stream() and all(map(self._event, events))

    def stream(self, text: str) -> bool:
        delta = {"type": "text_delta", "text": text}
        return self._event({"type": "content_block_delta", "index": 0, "delta": delta})

    def close_stream(self, finish: str, usage: Usage) -> bool:
        delta = {"stop_reason": self._envelope("", finish)["stop_reason"]}
        events: list[Document] = [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage.output}},
            {"type": "message_stop"},
        ]
        return all(map(self._event, events))


ROUTES: dict[str, type[Chat]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/messages": Messages,
}
