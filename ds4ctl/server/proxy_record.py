"""What a new daemon needs to take over the proxy. It is part of node.json."""

from dataclasses import dataclass

from ds4ctl.server.process import Identity


@dataclass(frozen=True)
class ProxyRecord:
    current: Identity | None = None
    address: tuple[str, int] | None = None
    python: str = ""
    """The interpreter that runs the current proxy. An upgrade may install ds4ctl under another."""
    retiring: tuple[Identity, ...] = ()
    """Earlier proxies that are finishing their requests."""
    model_list: bytes | None = None
    """The server's answer to /v1/models, which a proxy gives while the server sleeps."""

    @property
    def identities(self) -> tuple[Identity, ...]:
        return (self.current, *self.retiring) if self.current else self.retiring
