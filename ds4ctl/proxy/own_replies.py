"""The replies that the proxy writes itself: errors, and answers for a server that is away."""

import json
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.messages import Mode
from ds4ctl.proxy.reading import RESPONSES_PATH
from ds4ctl.proxy.request import COMPLETION_PATHS, MODELS_PATH, ClientRequest, Headers, encode_head

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class OwnReply(NamedTuple):
    status: int
    body: bytes
    headers: Headers = ()

    def encode(self, request: ClientRequest | None, cors_headers: Headers) -> bytes:
        headers = [*self.headers, *cors_headers]
        if self.body:
            headers += [(b"Content-Length", b"%d" % len(self.body)), (b"Content-Type", b"application/json")]
        head = encode_head(f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}".encode(), headers)
        return head if request and request.method == "HEAD" else head + self.body


class Refusal(Exception):
    """Ends a request with an error. The message names the cause and the next step, and quotes nothing."""

    def __init__(self, status: int, kind: ErrorKind, message: str, *, is_final: bool = False) -> None:
        """`is_final` tells the OpenAI and Anthropic SDKs not to send the request again."""
        super().__init__(message)
        self.status, self.kind, self.message, self._is_final = status, kind, message, is_final

    def reply(self, request: ClientRequest | None) -> OwnReply:
        headers = [(b"x-should-retry", b"false")] if self._is_final else []
        if self.status == HTTPStatus.UNAUTHORIZED:
            headers.append((b"WWW-Authenticate", b"Bearer"))
        return _json_reply(self.status, self._document(request), headers)

    def event(self, request: ClientRequest) -> bytes:
        """Ends a stream so that its client raises an error."""
        document = self._document(request)
        if request.path == RESPONSES_PATH:
            # This API has the details beside the type, and its SDK raises only if they are in `error` too.
            document = {**document["error"], **document, "type": "error"}
        return b"event: error\ndata: %s\n" % _json_reply(self.status, document).body

    def _document(self, request: ClientRequest | None) -> dict[str, Any]:
        """In the shape of the request's API. Chat completions and Responses share theirs."""
        message = f"ds4ctl: {self.message}"
        is_clients_fault = self.status < 500
        if request and request.is_anthropic:
            general = "invalid_request_error" if is_clients_fault else "api_error"
            name = _ANTHROPIC_TYPES.get(self.status, general)
            return {"type": "error", "error": {"type": name, "message": message}}
        name = "invalid_request_error" if is_clients_fault else "server_error"
        code = "invalid_api_key" if self.kind is ErrorKind.BAD_KEY else self.kind.replace("-", "_")
        return {"error": {"message": message, "type": name, "param": None, "code": code}}


def reply_without_server(request: ClientRequest, mode: Mode, model_list: bytes | None) -> OwnReply | None:
    """For anything but a completion. None if it has to wait, which it never does for a sleeping server."""
    if request.method == "OPTIONS":
        return OwnReply(204, b"")
    if request.is_health_check:
        return health_reply("sleeping" if mode is Mode.SLEEPING else "holding")
    if request.model_asked_for is not None:
        return _models_reply(request, mode, model_list)
    if mode is Mode.SLEEPING or request.method == "HEAD":
        routes = ", ".join(COMPLETION_PATHS)
        message = f"The server is away, and only a POST to {routes} waits for it. Check the base URL."
        return Refusal(404, ErrorKind.REFUSED, message).reply(request)
    return None


def with_presets(model_list: bytes, presets: Mapping[str, int], ctx: int) -> bytes:
    """Each preset is listed after the server's own models, in their shape and with its own context.

    The list may be that of an earlier server, so its models get `ctx`, unless that is 0.
    """

    def with_context(model: dict[str, Any], ctx: int) -> dict[str, Any]:
        limits = {**model.get("top_provider", {}), "context_length": ctx, "max_completion_tokens": ctx}
        return {**model, "context_length": ctx, "top_provider": limits}

    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        document = json.loads(model_list)
        like = document["data"][0]
        models = [model for model in document["data"] if model["id"] not in presets]
        if ctx not in (0, like.get("context_length")):
            models = [with_context(model, ctx) for model in models]
        models += (with_context({**like, "id": name, "name": name}, own) for name, own in presets.items())
        if models != document["data"]:
            return json.dumps({**document, "data": models}).encode()
    return model_list


def with_known_wording(refusal: bytes) -> bytes:
    """Claude Code compacts after the refusal of a full context only if it knows the words."""
    document = json.loads(refusal)
    error = document["error"]
    known = f"prompt is too long: {error['n_prompt_tokens']} tokens > {error['n_ctx']} maximum"
    error["message"] = f"{known} (capability_rejected: prompt_too_long). {error.get('message', '')}"
    return _json_reply(400, document).body


def health_reply(status: str) -> OwnReply:
    return _json_reply(200, {"status": status})


def _models_reply(request: ClientRequest, mode: Mode, model_list: bytes | None) -> OwnReply | None:
    if model_list is None:
        if mode is not Mode.SLEEPING:
            return None
        message = "The server is sleeping, and its models are not known. A completion wakes it."
        return Refusal(503, ErrorKind.REFUSED, message).reply(request)
    if not request.model_asked_for:
        return OwnReply(200, model_list)
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        for model in json.loads(model_list)["data"]:
            if model["id"] == request.model_asked_for:
                return _json_reply(200, model)
    return Refusal(404, ErrorKind.REFUSED, f"There is no such model. {MODELS_PATH} lists them.").reply(
        request
    )


def _json_reply(status: int, document: object, headers: Headers = ()) -> OwnReply:
    return OwnReply(status, json.dumps(document, separators=(",", ":")).encode() + b"\n", headers)
