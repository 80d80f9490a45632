"""How long the daemon waits for things. Tests shorten these through DS4CTL_TIMINGS, which is not public."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec


@dataclass(frozen=True)
class Timings:
    stop_timeout: float = 60
    """A stopping server is killed after this long without progress."""
    hung_timeout: float = 10
    """A hung server is killed this long after its SIGTERM."""
    load_timeout: float = 600
    """A server that has yet to listen is hung after this long without a sign of work."""
    idle: float = 5
    """The server counts as idle once no request has been open for this long."""
    awake_after_work: float = 60
    """A Mac is kept awake this long after a request or a load."""
    second_signal: float = 0.5
    """After its own SIGTERM, the daemon allows this long for the server to act on one too."""
    disk_timeout: float = 10
    """The cache's disk counts as lost once a look at it has taken this long."""
    launch_timeout: float = 30
    """Each step before a launch that reads the model or the cache may take this long."""
    verify_timeout: float = 1800
    """A build under verification has this long, from its launch, to load and give a token."""
    proxy_timeout: float = 20
    """A proxy that leaves the daemon without an answer for this long is killed, and another is started."""
    retry: float = 1
    """The pause after a task's first failure. It grows by this much with each further failure."""
    give_up: float = 300
    """The daemon exits once an essential task has done nothing but fail for this long."""
    exit_timeout: float = 10
    """An exiting daemon waits this long for its threads."""

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Timings":
        """Unknown names are ignored, so that one environment serves daemons of several releases."""
        return msgspec.json.decode(environ.get("DS4CTL_TIMINGS", "{}"), type=cls)
