"""The replies that the proxy writes itself: errors, and answers for a server that is away."""

import json
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.messages import Mode
from ds4ctl.proxy.request import COMPLETION_PATHS, Request

MODELS_PATH = "/v1/models"
_ANTHROPIC_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}

Headers = Sequence[tuple[bytes, bytes]]


class OwnReply(NamedTuple):
    status: int
    body: bytes

    def encode(self, request: Request | None, cors_headers: Headers) -> bytes:
        lines = [f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}".encode()]
        if self.body:
            lines += [b"Content-Length: %d" % len(self.body), b"Content-Type: application/json"]
        if self.status == HTTPStatus.UNAUTHORIZED:
            lines.append(b"WWW-Authenticate: Bearer")
        lines += [b"%s: %s" % header for header in cors_headers]
        lines += [b"Connection: close", b"", b"" if request and request.method == "HEAD" else self.body]
        return b"\r\n".join(lines)


class Refusal(Exception):
    """Ends a request with an error. The message names the cause and the next step, and quotes nothing."""

    def __init__(self, status: int, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.status, self.kind, self.message = status, kind, message

    def reply(self, request: Request | None) -> OwnReply:
        """In the shape of the request's API. Chat completions and Responses share theirs."""
        message = f"ds4ctl: {self.message}"
        is_clients_fault = self.status < 500
        document: object
        if request and request.is_anthropic:
            general = "invalid_request_error" if is_clients_fault else "api_error"
            name = _ANTHROPIC_TYPES.get(self.status, general)
            document = {"type": "error", "error": {"type": name, "message": message}}
        else:
            name = "invalid_request_error" if is_clients_fault else "server_error"
            code = "invalid_api_key" if self.kind is ErrorKind.BAD_KEY else self.kind.replace("-", "_")
            document = {"error": {"message": message, "type": name, "param": None, "code": code}}
        return _json_reply(self.status, document)


def reply_without_server(request: Request, mode: Mode, model_list: bytes | None) -> OwnReply | None:
    """None if the request has to wait for the server. Only a completion waits for one that sleeps."""
    if request.is_completion:
        return None
    if request.method == "OPTIONS":
        return OwnReply(204, b"")
    if request.is_health_check:
        return health_reply("sleeping" if mode is Mode.SLEEPING else "holding")
    is_about_models = request.path == MODELS_PATH or request.path.startswith(f"{MODELS_PATH}/")
    if request.method in ("GET", "HEAD") and is_about_models:
        return _models_reply(request, mode, model_list)
    if mode is Mode.SLEEPING or request.method == "HEAD":
        routes = ", ".join(COMPLETION_PATHS)
        message = f"The server is away, and only a POST to {routes} waits for it. Check the base URL."
        return Refusal(404, ErrorKind.REFUSED, message).reply(request)
    return None


def health_reply(status: str) -> OwnReply:
    return _json_reply(200, {"status": status})


def _models_reply(request: Request, mode: Mode, model_list: bytes | None) -> OwnReply | None:
    if model_list is None:
        if mode is not Mode.SLEEPING:
            return None
        message = "The server is sleeping, and its models are not known. A completion wakes it."
        return Refusal(503, ErrorKind.REFUSED, message).reply(request)
    if request.path == MODELS_PATH:
        return OwnReply(200, model_list)
    wanted = unquote(request.path.removeprefix(f"{MODELS_PATH}/"))
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        for model in json.loads(model_list)["data"]:
            if model["id"] == wanted:
                return _json_reply(200, model)
    return Refusal(404, ErrorKind.REFUSED, f"There is no such model. {MODELS_PATH} lists them.").reply(
        request
    )


def _json_reply(status: int, document: object) -> OwnReply:
    return OwnReply(status, json.dumps(document, separators=(",", ":")).encode() + b"\n")
