"""The API key: reading its file, and checking a request against it."""

import hmac
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ds4ctl.errors import BadInput
from ds4ctl.text import encoding_of
from ds4ctl.units import KIB

KEY_HEADERS = (b"authorization", b"x-api-key")
LARGEST_KEY_FILE = 4 * KIB
_MAKE_A_KEY = "Put the key alone in that file, as `openssl rand -hex 32 > FILE` does."


def read_key(path: Path) -> str:
    """Raises BadInput, which never quotes the file's content."""
    try:
        # A FIFO would block an ordinary open for ever.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            data = file.read(LARGEST_KEY_FILE + 1) or b""
    except OSError as error:
        raise BadInput(
            f"Cannot read the key file {path}: {error.strerror}.",
            "Correct proxy.api_key_file, or make the file with `openssl rand -hex 32 > FILE`.",
        ) from None
    if len(data) > LARGEST_KEY_FILE:
        raise BadInput(f"The key file {path} is over {LARGEST_KEY_FILE // KIB} KiB.", _MAKE_A_KEY)
    key = data.decode(encoding_of(data), errors="replace").strip()
    if not key:
        raise BadInput(f"The key file {path} is empty.", _MAKE_A_KEY)
    if not re.fullmatch("[!-~]+", key):
        raise BadInput(f"The key file {path} holds more than one word of ASCII text.", _MAKE_A_KEY)
    return key


def has_key(headers: Iterable[tuple[bytes, bytes]], key: str) -> bool:
    """One right key is enough, because a client may fill the other header with a placeholder."""
    for name, value in headers:
        if name == b"authorization":
            scheme, _, value = value.partition(b" ")
            if scheme.lower() != b"bearer":
                continue
        if name in KEY_HEADERS and hmac.compare_digest(value.strip(), key.encode()):
            return True
    return False
