"""A request's tokens, from the node that would serve it."""

import asyncio
import json
import logging
import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import msgspec

from ds4ctl.host.macos import local_network_hint
from ds4ctl.units import MIB

MAX_REPLY = 16 * MIB
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]

# httpx2 would write a line in the daemon's log for each request.
logging.getLogger("httpx2").setLevel(logging.WARNING)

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
    "reasoning_effort",
    "documents",
    "response_format",
)
# An older /tokenize has no field for these, so they go to the template directly as well.
_TEMPLATE_FIELDS = ("reasoning_effort", "documents")


class NoTokens(Exception):
    """The message says why. It never quotes the request or the reply, which may hold the prompt."""


class _Reply(msgspec.Struct):
    tokens: list[_Token]


def tokenize_body(request: Mapping[str, Any], path: str) -> dict[str, Any] | list[int]:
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
    with suppress(msgspec.ValidationError):
        return msgspec.convert(prompt, list[_Token])
    if not isinstance(prompt, str):
        raise NoTokens("the request has no prompt")
    given = {name: request[name] for name in ("model", "add_special_tokens") if request.get(name) is not None}
    return given | {"prompt": prompt}


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


async def _post(url: str, body: bytes) -> bytes:
    import httpx2

    address = f"{url.rstrip('/').removesuffix('/v1')}/tokenize"
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    reply = bytearray()
    try:
        async with (
            httpx2.AsyncClient(verify=_tls(), trust_env=False, timeout=None) as client,
            client.stream("POST", address, content=body, headers=headers) as response,
        ):
            if response.status_code != 200:
                raise NoTokens(f"/tokenize answered {response.status_code}")
            async for piece in response.aiter_raw():
                reply += piece
                if len(reply) > MAX_REPLY:
                    raise NoTokens("the reply from /tokenize is too large")
    except httpx2.ProtocolError:
        raise NoTokens("/tokenize gave no list of tokens") from None
    except httpx2.InvalidURL:
        # The library's message can quote a part of a password.
        raise NoTokens("cannot reach /tokenize: the node's url is not valid") from None
    except httpx2.HTTPError as error:
        hint = local_network_hint(_first_cause(error))
        raise NoTokens(f"cannot reach /tokenize: {str(error) or type(error).__name__}{hint}") from None
    return bytes(reply)


def _first_cause(error: BaseException) -> str:
    """httpx2 says only that all attempts failed. The system's own error is at the end of the chain."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)


async def tokens_of(url: str | None, request: Mapping[str, Any], path: str, seconds: float) -> list[int]:
    if isinstance(body := tokenize_body(request, path), list):
        return body
    if not url:
        raise NoTokens("the node has no `url`, which /tokenize needs")
    try:
        async with asyncio.timeout(seconds):
            reply = await _post(url, json.dumps(body).encode())
        return msgspec.json.decode(reply, type=_Reply).tokens
    except TimeoutError:
        raise NoTokens(f"/tokenize did not answer within {seconds:g} s") from None
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise NoTokens("/tokenize gave no list of tokens") from None
