"""Asking a node on another machine, or a bare ds4-server, for its model and context."""

import json
import re
import socket
import ssl
import time
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Annotated
from urllib.parse import urlsplit

import msgspec

from ds4ctl.clients.table import KEY_VARIABLE
from ds4ctl.errors import BadInput, Failed
from ds4ctl.text import one_line
from ds4ctl.units import MIB

ANSWER_SECONDS = 10
LONGEST_ANSWER = MIB
_USUAL_PORT = 8000
# An address and a model's id end up in JSON, TOML and arguments, so they may hold nothing that means
# something there.
_URL = re.compile(
    r"(?P<scheme>https?://)?(?P<host>[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*\.?|\[[0-9a-f:.]+\])"
    r"(?::(?P<port>[0-9]{1,5}))?(?P<path>(?:/[\w.~-]+)*?)"
    r"(?:/v1(?:/(?:chat/completions|completions|messages|responses|models))?)?/*",
    re.ASCII | re.IGNORECASE,
)
_MODEL_ID = re.compile(r"\w[\w.:/@+-]{0,127}", re.ASCII)
_SEE_STATUS = "`ds4ctl status` on the node shows its state and its address."


class Model(msgspec.Struct):
    id: str
    context_length: Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
    name: str = ""


class _ModelList(msgspec.Struct):
    data: Annotated[list[Model], msgspec.Meta(min_length=1)]


def base_url(typed: str) -> str:
    """The address without /v1 and what follows it. A bare host gets ds4's usual port."""
    found = _URL.fullmatch(typed.strip())
    if found:
        port = found["port"] or (None if found["scheme"] else _USUAL_PORT)
        host = f"{found['host']}:{port}" if port else found["host"]
        url = f"{(found['scheme'] or 'http://').lower()}{host}{found['path']}"
        with suppress(ValueError):
            if urlsplit(url).port != 0:
                return url
    # The text is not quoted, since it may hold a password.
    raise BadInput(
        "--url is not the address of a node.",
        f"Write it as http://HOST:PORT. A key goes in {KEY_VARIABLE} or --key-file.",
    )


def ask_for_model(url: str, key: str | None, preset: str | None) -> Model:
    """The preset, or else the model that is loaded. Asking does not wake a sleeping node."""
    status, body = _get_models(url, key)
    if status != HTTPStatus.OK:
        raise _refusal(url, status, body, has_key=key is not None)
    try:
        models = msgspec.json.decode(body, type=_ModelList).data
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise _not_a_node(url, "its /v1/models is no list of models with a context_length") from None
    model = _loaded(models) if preset is None else next((m for m in models if m.id == preset), None)
    if not model:
        names = one_line(", ".join(each.id for each in models)[:300])
        raise BadInput(f"{url} has no preset called {preset}.", f"Its models and presets are: {names}.")
    if preset is None and not _MODEL_ID.fullmatch(model.id):
        raise _not_a_node(url, f"its model's id, {model.id[:60]!r}, is not a plain name")
    return model


def _loaded(models: list[Model]) -> Model:
    """ds4 lists every id of a family, each with the loaded model's name, such as "DeepSeek V4 Pro"."""
    loaded = models[0].name.lower().replace(" ", "-")
    return next((model for model in models if model.id == loaded), models[0])


def _get_models(url: str, key: str | None) -> tuple[int, bytes]:
    """No web proxy is used and no redirect is followed, so the key goes only where the user said."""
    parts = urlsplit(url)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    headers = {"User-Agent": "ds4ctl-launch", **({"Authorization": f"Bearer {key}"} if key else {})}
    with closing(kind(parts.netloc, timeout=ANSWER_SECONDS)) as connection:
        try:
            connection.connect()
        except OSError as error:
            raise _unreachable(url, error) from None
        try:
            connection.request("GET", f"{parts.path}/v1/models", headers=headers)
            with connection.getresponse() as response:
                return response.status, _read(url, response)
        except TimeoutError:
            raise Failed(
                f"{url} took the connection, but gave no answer in {ANSWER_SECONDS} s.",
                f"It may be loading its first model. {_SEE_STATUS}",
            ) from None
        except (OSError, HTTPException):
            raise _not_a_node(url, "it closed the connection, or does not speak HTTP") from None


def _read(url: str, response: HTTPResponse) -> bytes:
    body, deadline = b"", time.monotonic() + ANSWER_SECONDS
    while piece := response.read1(LONGEST_ANSWER):
        if len(body := body + piece) > LONGEST_ANSWER:
            raise _not_a_node(url, f"its answer is over {LONGEST_ANSWER // MIB} MiB")
        if time.monotonic() > deadline:
            raise TimeoutError
    return body


def _unreachable(url: str, error: OSError) -> Failed:
    if isinstance(error, socket.gaierror):
        why, hint = "its name is not known", "Check the spelling, or use the node's IP address."
    elif isinstance(error, ssl.SSLCertVerificationError):
        why, hint = f"its certificate is not trusted ({error.verify_message})", "Check the host's name."
    elif isinstance(error, ssl.SSLError) or "handshake" in str(error):
        # ds4 waits for the end of a request, so a handshake with it times out.
        why, hint = "it does not speak TLS", "A node has no TLS of its own, so use http://."
    elif isinstance(error, ConnectionRefusedError):
        why = "the connection was refused"
        hint = f"The node is down or loading, or its server.host admits only its own machine. {_SEE_STATUS}"
    else:
        why = error.strerror or f"there was no answer in {ANSWER_SECONDS} s"
        hint = "Check that its machine is awake and on your network, and that no firewall blocks the port."
    return Failed(f"Cannot reach {url}: {why}.", hint)


def _refusal(url: str, status: int, body: bytes, has_key: bool) -> Failed:
    said = ""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        said = one_line(json.loads(body)["error"]["message"].removeprefix("ds4ctl: ")[:300])
    if status == HTTPStatus.UNAUTHORIZED:
        return Failed(
            f"{url} refuses the key." if has_key else f"{url} needs a key.",
            f"Copy the node's proxy.api_key_file here. Give it with --key-file FILE, or in {KEY_VARIABLE}.",
        )
    if status == HTTPStatus.FORBIDDEN and "allowed_hosts" in said:
        return Failed(
            f"{url} refuses the host name {urlsplit(url).hostname}.",
            "Use its IP address, or add the name to proxy.allowed_hosts on the node.",
        )
    if status == HTTPStatus.NOT_FOUND or status < HTTPStatus.BAD_REQUEST:
        return _not_a_node(url, f"its /v1/models answers {status}")
    return Failed(f"{url} answers {status}{f': {said}' if said else '.'}", _SEE_STATUS)


def _not_a_node(url: str, why: str) -> Failed:
    return Failed(f"{url} is not a ds4 server: {why}.", f"Check the host and the port. {_SEE_STATUS}")
