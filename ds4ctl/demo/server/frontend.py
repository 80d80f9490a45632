"""Accepts connections, answers what needs no inference, and queues the rest for the one worker."""

import json
import queue
import select
import socket
import threading

from . import families
from .api import Chat, Completion, Messages, describe_model
from .connection import Connection
from .responses import Responses
from .slot import Slot

ROUTES: dict[str, type[Chat]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
}


class Frontend:
    def __init__(self, slot: Slot, ctx: int, stopping: threading.Event) -> None:
        self._slot, self._ctx, self._stopping = slot, ctx, stopping
        self._requests: queue.SimpleQueue[Chat | None] = queue.SimpleQueue()
        self._readers: list[threading.Thread] = []
        self._worker = threading.Thread(target=self._work, daemon=True)

    def accept(self, listener: socket.socket, until_readable: int) -> None:
        self._worker.start()
        listener.setblocking(False)
        with listener:
            while until_readable not in select.select([listener.fileno(), until_readable], [], [])[0]:
                try:
                    client, _ = listener.accept()
                except OSError:
                    continue
                connection = Connection(client, self._stopping)
                reader = threading.Thread(target=self._receive, args=[connection], daemon=True)
                reader.start()
                self._readers = [reader, *filter(threading.Thread.is_alive, self._readers)]

    def drain(self) -> None:
        for reader in self._readers:
            reader.join()
        self._requests.put(None)
        self._worker.join()

    def _work(self) -> None:
        while request := self._requests.get():
            self._slot.serve(request)
            request.connection.close()

    def _receive(self, connection: Connection) -> None:
        if request := self._route(connection):
            self._requests.put(request)
        else:
            connection.close()

    def _route(self, connection: Connection) -> Chat | None:
        try:
            method, path, body = connection.read_request()
        except (OSError, ValueError):
            connection.refuse(400, "bad HTTP request")
            return None
        if method == "POST" and path in ROUTES:
            return self._parse(connection, ROUTES[path], body)
        models = {f"/v1/models/{name}": describe_model(name, self._ctx) for name in families.loaded.api_names}
        if method == "GET" and path == "/v1/models":
            connection.respond(200, {"object": "list", "data": list(models.values())})
        elif method == "GET" and path in models:
            connection.respond(200, models[path])
        else:
            connection.refuse(404, "unknown endpoint")
        return None

    def _parse(self, connection: Connection, route: type[Chat], body: bytes) -> Chat | None:
        try:
            request = route(connection, json.loads(body))
        except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError):
            connection.refuse(400, "invalid JSON request")
            return None
        if request.prompt.tokens >= self._ctx:
            tokens = request.prompt.tokens
            message = f"Prompt has {tokens} tokens, but the context size is {self._ctx}"
            counts = {"n_prompt_tokens": tokens, "n_ctx": self._ctx}
            connection.respond(
                400, {"error": {"message": message, "type": "invalid_request_error", **counts}}
            )
            return None
        return request
