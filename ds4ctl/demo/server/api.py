"""The request and response bodies of the OpenAI and Anthropic routes."""

import json
import os
import time
from typing import Any, NamedTuple

from . import families
from .connection import Connection
from .transcript import Transcript, ordered_call, ordered_reasoning, recalled_word, render

Document = dict[str, Any]
# Coding agents send tools and a limit of many thousand tokens, which is no wish for a reply that long.
_LONGEST_EXACT_REPLY_WITH_TOOLS = 1024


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
    protocol_flag = ""
    limit_fields: tuple[str, ...] = ("max_tokens", "max_completion_tokens")

    def __init__(self, connection: Connection, body: Document) -> None:
        self.connection, self._body = connection, body
        self._id = f"sim-{time.time_ns():x}"
        self._model = str(body.get("model", families.loaded.api_names[0]))
        self._wants_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        self.prompt = render(self._messages(), body.get("tools"))
        self.flags = self.protocol_flag + (" TOOLS" if body.get("tools") else "")
        self.call = ordered_call(self.prompt) if body.get("tools") else None
        self.secret = recalled_word(self.prompt)
        self.reasoning = ordered_reasoning(self.prompt) if body.get("tools") else ""
        if self.reasoning:
            self.prompt = Transcript(self.prompt.text.removesuffix(families.loaded.no_thinking.encode()))
        self.streams = bool(body.get("stream"))
        limit = next((body[name] for name in self.limit_fields if name in body), None)
        self.max_tokens = None if limit is None else max(int(limit), 0)
        is_agent = body.get("tools") or os.environ.get("DS4_SIM_AGENTS")
        if is_agent and (self.max_tokens or 0) > _LONGEST_EXACT_REPLY_WITH_TOOLS:
            self.max_tokens = None

    @property
    def _place(self) -> int:
        """Where the answer stands among the reply's blocks or items."""
        return 1 if self.reasoning else 0

    def lose_the_thread(self) -> None:
        self.call = self.secret = None

    def _messages(self) -> list[Document]:
        return list(self._body["messages"])

    def _event(self, document: Document) -> bool:
        return self.connection.send(f"data: {json.dumps(document)}\n\n")

    def _envelope(self, text: str, finish: str | None) -> Document:
        kind, part = ("chat.completion.chunk", "delta") if self.streams else ("chat.completion", "message")
        message: Document = {"role": "assistant", "content": text}
        if self.reasoning and not self.streams:
            message["reasoning_content"] = self.reasoning
        if self.call and finish == "tool_calls":
            call = {"index": 0, "id": self._id, "type": "function", "function": self.call._asdict()}
            message["tool_calls"] = [call]
        choice = {"index": 0, part: message, "finish_reason": finish}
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
        thought = {"index": 0, "delta": {"reasoning_content": self.reasoning}, "finish_reason": None}
        events = [self._envelope("", None) | {"choices": [thought]}] if self.reasoning else []
        return self.connection.start_stream() and all(map(self._event, events))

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
        if isinstance(system, list):
            # The server drops these blocks, which change with every request.
            system = [block for block in system if not block["text"].startswith("x-anthropic-")]
        return [*([{"role": "system", "content": system}] if system else []), *self._body["messages"]]

    def _event(self, document: Document) -> bool:
        return self.connection.send(f"event: {document['type']}\ndata: {json.dumps(document)}\n\n")

    def _envelope(self, text: str, finish: str | None) -> Document:
        stop_reasons = {None: None, "length": "max_tokens", "tool_calls": "tool_use"}
        thoughts = [self._thought(self.reasoning)] if self.reasoning and finish else []
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": thoughts + ([self._block(text)] if text or finish == "tool_calls" else []),
            "stop_reason": stop_reasons.get(finish, "end_turn"),
        }

    def _thought(self, text: str) -> Document:
        return {"type": "thinking", "thinking": text, "signature": self._id}

    def _block(self, text: str) -> Document:
        if not self.call:
            return {"type": "text", "text": text}
        arguments = json.loads(self.call.arguments)
        return {"type": "tool_use", "id": self._id, "name": self.call.name, "input": arguments}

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
        block = self._block("")
        if self.call:
            block["input"] = {}
        events: list[Document] = [
            {"type": "message_start", "message": self._envelope("", None) | {"usage": self._usage(usage)}},
        ]
        if self.reasoning:
            delta = {"type": "thinking_delta", "thinking": self.reasoning}
            events += [
                {"type": "content_block_start", "index": 0, "content_block": self._thought("")},
                {"type": "content_block_delta", "index": 0, "delta": delta},
                {"type": "content_block_stop", "index": 0},
            ]
        events.append({"type": "content_block_start", "index": self._place, "content_block": block})
        if self.call:
            delta = {"type": "input_json_delta", "partial_json": self.call.arguments}
            events.append({"type": "content_block_delta", "index": self._place, "delta": delta})
        return self.connection.start_stream() and all(map(self._event, events))

    def stream(self, text: str) -> bool:
        delta = {"type": "text_delta", "text": text}
        return self._event({"type": "content_block_delta", "index": self._place, "delta": delta})

    def close_stream(self, finish: str, usage: Usage) -> bool:
        delta = {"stop_reason": self._envelope("", finish)["stop_reason"]}
        events: list[Document] = [
            {"type": "content_block_stop", "index": self._place},
            {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage.output}},
            {"type": "message_stop"},
        ]
        return all(map(self._event, events))
