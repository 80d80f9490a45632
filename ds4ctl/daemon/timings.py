"""How long the daemon waits for things. Tests shorten these through DS4CTL_TIMINGS, which is not public."""

import json
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    stop_patience: float = 60
    """A stopping server is killed after this long without progress."""
    hung_patience: float = 10
    """A hung server is killed this long after its SIGTERM."""
    load_patience: float = 600
    """A server that has yet to listen is hung after this long without a sign of work."""
    idle: float = 5
    """The server counts as idle once no request has been open for this long."""

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Timings":
        return cls(**json.loads(environ.get("DS4CTL_TIMINGS", "{}")))
