"""Ports that stay free between the moment a test chooses one and the moment its server listens."""

import socket
import time
from contextlib import suppress
from functools import cache
from itertools import cycle, islice

from ds4ctl.server.preflight import port_failure

# The system gives a port that it chose to the next program that asks, as soon as it is closed.
# These lie below the ports that it chooses from, and above the private ports behind the proxy.
_PORTS = range(10_000, 20_000)
_BLOCK_SIZE = 50


def free_port():
    """No other test process is given this port, and this one first goes through the rest of its block."""
    _, ports = _own_block()
    for port in islice(ports, _BLOCK_SIZE):
        if not port_failure("127.0.0.1", port):
            return port
    raise OSError(f"All {_BLOCK_SIZE} ports of this test process are in use.")


def reserve(address):
    """Waits until no other test has reserved this address, and keeps it until the returned socket is closed.

    On macOS two homes can hash to one private port, and one's server could take it while the other's loads.
    """
    claim = socket.socket(type=socket.SOCK_DGRAM)
    # The holder may be another node of the same test, or a program that is no test.
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            claim.bind(address)
            break
        except OSError:
            time.sleep(0.05)
    return claim


@cache
def _own_block():
    """A UDP socket on the block's first port keeps other test processes out until this one ends."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for first in _PORTS[::_BLOCK_SIZE]:
        with suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return claim.detach(), cycle(range(first, first + _BLOCK_SIZE))
    raise OSError("Other test processes have taken every block of ports.")
