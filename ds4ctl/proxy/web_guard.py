"""Keeps web pages from using a node that asks for no key.

A browser names the page in `Origin`. A page whose own name has been pointed at this machine (DNS rebinding)
need send no `Origin`, but its name stands in `Host`.
"""

import ipaddress
import socket
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")
# Anyone's code can run under these schemes. Any other belongs to a program that the user has installed.
_OPEN_SCHEMES = ("http", "https", "ws", "wss", "ftp", "ipfs", "ipns", "blob", "data", "isolated-app")
_FOREIGN_HOST = (
    "This node does not answer to the name in the Host header. "
    "Use its IP address, or add the name to proxy.allowed_hosts."
)
FOREIGN_PAGE = "The web page in the Origin header may not use this node. Add it to proxy.allowed_origins."


def why_refused(
    host: str | None,
    origin: str | None,
    listens_on: str,
    allowed_hosts: Collection[str],
    allowed_origins: Collection[str],
) -> str | None:
    """`host` and `origin` are the request's headers. A node that is open to the network has many names."""
    if host is not None and is_loopback(listens_on) and not _is_allowed_host(host, allowed_hosts):
        return _FOREIGN_HOST
    if origin is not None and not is_allowed_page(origin, allowed_origins):
        return FOREIGN_PAGE
    return None


def is_allowed_page(origin: str, allowed_origins: Collection[str]) -> bool:
    origin = origin.lower()
    if any(origin == allowed or fnmatchcase(origin, allowed) for allowed in allowed_origins):
        return True
    scheme, has_scheme, address = origin.partition("://")
    if scheme in ("http", "https"):
        name = _name_in(address)
        return is_loopback(name) or name.endswith(".localhost") or name in ("0.0.0.0", *_own_names())
    return bool(has_scheme) and scheme not in _OPEN_SCHEMES and not scheme.endswith("-extension")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _is_allowed_host(header: str, allowed_hosts: Collection[str]) -> bool:
    name = _name_in(header)
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    if name == "localhost" or name.endswith(_PRIVATE_SUFFIXES) or name in _own_names():
        return True
    return any(fnmatchcase(name, allowed) for allowed in allowed_hosts)


def _name_in(address: str) -> str:
    """The host of HOST:PORT in lower case, or empty text if the address is anything else."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.username is None and parts.port != 0:
            return (parts.hostname or "").removesuffix(".")
    return ""


def _own_names() -> tuple[str, str]:
    name = socket.gethostname().lower() or "localhost"
    return name, name.partition(".")[0]
