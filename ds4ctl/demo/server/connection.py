"""HTTP as ds4-server speaks it: one request for each connection."""

import json
import select
import socket
import threading
from typing import Any

_IDLE_SECONDS = 10
_MAX_LINE = 65536
_MAX_BODY = 64 * 2**20
_PHRASES = {200: "OK", 400: "Bad Request", 404: "Not Found", 500: "Internal Server Error"}


class Connection:
    def __init__(self, client: socket.socket, stopping: threading.Event) -> None:
        client.settimeout(_IDLE_SECONDS)
        self._socket, self._stopping = client, stopping
        self._is_streaming = False

    def read_request(self) -> tuple[str, str, bytes]:
        """The method, path and body. Raises ValueError or OSError if there is no whole request."""
        with self._socket.makefile("rb") as stream:
            method, target, _ = stream.readline(_MAX_LINE).decode("latin-1").split()
            length = 0
            while line := stream.readline(_MAX_LINE).strip():
                name, _, value = line.decode("latin-1").partition(":")
                if name.lower() == "content-length":
                    length = int(value)
            if not 0 <= length <= _MAX_BODY or len(body := stream.read(length)) < length:
                raise ValueError("bad length")
        return method, target.partition("?")[0], body

    def send(self, text: str) -> bool:
        """False if the client has gone. Every write fails once the server has been told to stop."""
        if self._stopping.is_set():
            return False
        try:
            self._socket.sendall(text.encode())
        except OSError:
            return False
        return True

    def respond(self, status: int, document: Any) -> bool:
        body = json.dumps(document) + "\n"
        return self.send(
            f"HTTP/1.1 {status} {_PHRASES[status]}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}"
        )

    def refuse(self, status: int, message: str) -> None:
        self.respond(status, {"error": {"message": message, "type": "invalid_request_error"}})

    def keep_alive(self) -> None:
        if self.start_stream():
            self.send(": prefill\n\n")

    def start_stream(self) -> bool:
        if self._is_streaming:
            return True
        self._is_streaming = True
        return self.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")

    def hung_up(self) -> bool:
        try:
            readable, _, _ = select.select([self._socket], [], [], 0)
            return bool(readable) and not self._socket.recv(1, socket.MSG_PEEK)
        except OSError:
            return True

    def close(self) -> None:
        self._socket.close()
