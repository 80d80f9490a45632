"""What `link.proxy_command` runs. Only the daemon starts it."""

import asyncio
import resource
import signal
import socket
import sys

from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.process import Proxy

# The limits allow about 800 sockets, and macOS starts a process with room for 256.
_DESCRIPTORS = 1024
# While a thread reads a huge body, the event loop waits this long after each of its system calls.
_SWITCH_SECONDS = 0.0005


async def _run(public: socket.socket, control: socket.socket) -> None:
    proxy = Proxy(public, control, Limits())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, proxy.retire)
    # A logout sends SIGHUP straight after SIGTERM, and open replies should still finish.
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: None)
    await proxy.run()


def main() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _DESCRIPTORS:
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    sys.setswitchinterval(_SWITCH_SECONDS)
    public, control = (socket.socket(fileno=int(word)) for word in sys.argv[1:3])
    asyncio.run(_run(public, control))


if __name__ == "__main__":
    main()
