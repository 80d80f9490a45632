"""A request's tokens, from the node that would serve it."""

import asyncio
import io
import json
import ssl
from collections.abc import Mapping
from functools import cache
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from ds4ctl.units import MIB

MAX_REPLY = 16 * MIB

_CHAT_FIELDS = (
    "model",
    "messages",
    "tools",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "mm_processor_kwargs",
)
# A chat request hands these to the template, and /tokenize has no field for them.
_TEMPLATE_FIELDS = ("reasoning_effort", "documents")


class NoTokens(Exception):
    """Says why. It never quotes the request or the reply, which may hold the prompt."""


def _are_tokens(value: Any) -> bool:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return False
    return not value or (min(value) >= 0 and max(value) < 2**32)


def question(request: Mapping[str, Any], path: str) -> dict[str, Any] | list[int]:
    """The body for /tokenize, or the tokens themselves if the request gives them."""
    route = path.partition("?")[0].rstrip("/")
    if route.endswith("/chat/completions"):
        if not isinstance(request.get("messages"), list):
            raise NoTokens("the request has no messages")
        body = {name: request[name] for name in _CHAT_FIELDS if request.get(name) is not None}
        options = body.get("chat_template_kwargs", {})
        lifted = {name: request[name] for name in _TEMPLATE_FIELDS if request.get(name) is not None}
        if lifted and isinstance(options, dict):
            body["chat_template_kwargs"] = options | lifted
        return body
    if not route.endswith("/completions"):
        raise NoTokens("vLLM tokenizes only chat and completion requests")
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, list) and _are_tokens(prompt):
        return prompt
    if not isinstance(prompt, str):
        raise NoTokens("the request has no prompt")
    given = {name: request[name] for name in ("model", "add_special_tokens") if request.get(name) is not None}
    return given | {"prompt": prompt}


class _Received(io.BytesIO):
    """Lets the standard library parse a reply that has been read already."""

    def makefile(self, _mode: str) -> "_Received":
        return self


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


async def _post(url: str, body: bytes) -> bytes:
    parts = urlsplit(url)
    is_secure = parts.scheme == "https"
    head = (
        f"POST {parts.path.rstrip('/').removesuffix('/v1')}/tokenize HTTP/1.1\r\n"
        f"Host: {parts.netloc.rpartition('@')[2]}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection(
        parts.hostname, parts.port or (443 if is_secure else 80), ssl=_tls() if is_secure else None
    )
    reply = _Received()
    try:
        writer.write(head.encode() + body)
        while piece := await reader.read(MIB):
            reply.write(piece)
            if reply.tell() > MAX_REPLY:
                raise NoTokens("the reply from /tokenize is too large")
    finally:
        writer.transport.abort()
    reply.seek(0)
    response = HTTPResponse(reply)  # type: ignore[arg-type]
    response.begin()
    if response.status != 200:
        raise NoTokens(f"/tokenize answered {response.status}")
    return response.read()


async def tokens_of(url: str | None, request: Mapping[str, Any], path: str, seconds: float) -> list[int]:
    if isinstance(body := question(request, path), list):
        return body
    if not url:
        raise NoTokens("the node has no `url`, which /tokenize needs")
    try:
        async with asyncio.timeout(seconds):
            reply = json.loads(await _post(url, json.dumps(body).encode()))
    except TimeoutError:
        raise NoTokens(f"/tokenize did not answer within {seconds:g} s") from None
    except OSError as error:
        raise NoTokens(f"cannot reach /tokenize: {error.strerror or type(error).__name__}") from None
    except (HTTPException, ValueError, RecursionError):
        reply = None
    if not isinstance(reply, dict) or not _are_tokens(reply.get("tokens")):
        raise NoTokens("/tokenize gave no list of tokens")
    tokens: list[int] = reply["tokens"]
    return tokens
