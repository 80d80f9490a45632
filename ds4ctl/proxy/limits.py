"""How much the proxy takes from its clients, and how long it waits for them."""

from dataclasses import dataclass

from ds4ctl.units import KIB, MIB


@dataclass(frozen=True)
class Limits:
    head_bytes: int = 32 * KIB
    body_bytes: int = 64 * MIB
    """This is ds4's own limit."""
    requests: int = 256
    """Those that are held or open."""
    kept_bytes: int = 256 * MIB
    """All bodies together. A body is kept until the server begins to answer it."""
    arriving: int = 256
    """Connections whose request is incomplete, or has been refused."""
    head_seconds: float = 30
    body_seconds: float = 600
    silent_seconds: float = 60
    """How long a client may pause in sending its body, or in reading its reply."""
    discard_seconds: float = 10
    """How long the rest of a refused request is thrown away, so that its sender gets to read the refusal."""
