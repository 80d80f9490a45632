"""The request and response bodies of /v1/responses."""

import time

from .api import Chat, Document, Usage


class Responses(Chat):
    protocol_flag = " RESPPROTO"
    limit_fields = ("max_output_tokens",)
    _streamed = ""

    def _messages(self) -> list[Document]:
        if self._body.get("previous_response_id"):
            raise ValueError("the server keeps no responses")
        instructions, items = self._body.get("instructions"), self._body["input"]
        messages: list[Document] = [{"role": "system", "content": instructions}] if instructions else []
        reasoning: list[object] = []
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            kind = item.get("type", "message")
            if kind == "message":
                messages.append({"role": item["role"], "content": item["content"]})
            elif kind == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                messages[-1].setdefault("tool_calls", []).append({"function": item})
            elif kind == "function_call_output":
                messages.append({"role": "tool", "content": item["output"]})
            elif kind == "reasoning":
                reasoning += item.get("summary") or []
            else:
                raise ValueError("unknown item")
            if reasoning and kind != "reasoning":
                messages[-1]["reasoning_content"], reasoning = reasoning, []
        return messages

    def _events(self, *events: tuple[str, Document]) -> bool:
        return all(self._event({"type": f"response.{name}", **fields}) for name, fields in events)

    def _item(self, text: str, status: str) -> Document:
        item = {"id": f"item-{self._id}", "status": status}
        if self.call:
            fields = {"call_id": self._id, "name": self.call.name, "arguments": self.call.arguments}
            return {"type": "function_call", **item, **fields}
        content = [{"type": "output_text", "text": text, "annotations": []}] if text else []
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _thoughts(self) -> list[Document]:
        """The real server sends these only to a client that asks for a summary."""
        summary = [{"type": "summary_text", "text": self.reasoning}]
        return [{"type": "reasoning", "id": f"rs-{self._id}", "summary": summary}] if self.reasoning else []

    def _envelope(self, text: str, finish: str | None) -> Document:
        status = {None: "in_progress", "length": "incomplete", "error": "failed"}.get(finish, "completed")
        return {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": status,
            "output": [*self._thoughts(), self._item(text, status)] if finish else [],
        }

    def _usage(self, usage: Usage) -> Document:
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached or 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt + usage.output,
        }

    def open_stream(self, usage: Usage) -> bool:
        return self.connection.start_stream() and self._events(
            ("created", {"response": self._envelope("", None)}),
            *(
                (f"output_item.{step}", {"output_index": 0, "item": item})
                for item in self._thoughts()
                for step in ("added", "done")
            ),
            ("output_item.added", {"output_index": self._place, "item": self._item("", "in_progress")}),
        )

    def stream(self, text: str) -> bool:
        self._streamed += text
        place = {"item_id": f"item-{self._id}", "output_index": self._place, "content_index": 0}
        return self._events(("output_text.delta", {**place, "delta": text}))

    def close_stream(self, finish: str, usage: Usage) -> bool:
        response: Document = self._envelope(self._streamed, finish) | {"usage": self._usage(usage)}
        return self._events(
            ("output_item.done", {"output_index": self._place, "item": response["output"][-1]}),
            (response["status"], {"response": response}),
        )
