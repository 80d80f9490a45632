"""Who may use the node. The proxy reads the key itself, so this holds with no daemon and no reload."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ds4ctl.config.key_file import named_key_file
from ds4ctl.errors import BadInput
from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.keys import has_key, read_key
from ds4ctl.proxy.messages import KeyState, Orders
from ds4ctl.proxy.own_replies import OwnReply, Refusal
from ds4ctl.proxy.request import ClientRequest, Headers
from ds4ctl.proxy.web_guard import FOREIGN_PAGE, is_allowed_page, why_refused

_DISK_SECONDS = 1
_NEEDS_KEY = (
    "The API key is missing or wrong. Send the key from proxy.api_key_file, "
    "as a bearer token or in the x-api-key header."
)
# The client has shown no key, so it is not told where the file is.
_NO_KEY_KNOWN = "The proxy cannot read its key file. See `ds4ctl status` on the server's machine."


class Gate:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._named: Path | None = None
        self._key: str | None = None
        self._reading: asyncio.Future[None] | None = None
        self.state: KeyState | None = None
        """None while no key is asked for."""

    async def read_key(self, orders: Orders) -> None:
        """A disk that does not answer holds up one thread, and the last key goes on applying."""
        if orders.key_file and not self.state:
            problem = f"The disk of the key file {orders.key_file} does not answer."
            self.state = KeyState(orders.key_file, False, problem, "Check that it is mounted.")
        if not self._reading or self._reading.done():
            self._reading = asyncio.get_running_loop().run_in_executor(self._thread, self._read, orders)
        await asyncio.wait([self._reading], timeout=_DISK_SECONDS)

    def _read(self, orders: Orders) -> None:
        with suppress(BadInput):
            self._named = named_key_file(Path(orders.config_file)) if orders.config_file else None
        # A key applies as soon as the file names it, and ends only when the daemon has dropped it too.
        if not (path := self._named or (orders.key_file and Path(orders.key_file))):
            self._key = self.state = None
            return
        self.state = self.state or KeyState(str(path), False)
        try:
            self._key = read_key(path)
            self.state = KeyState(str(path), True)
        except BadInput as error:
            self.state = KeyState(str(path), self._key is not None, error.message, error.hint)

    async def check(self, request: ClientRequest, orders: Orders) -> OwnReply | None:
        """Raises Refusal, or returns the answer to a browser's preflight, which carries no key."""
        await self.read_key(orders)
        host, origin = request.header(b"host"), request.header(b"origin")
        allowed = orders.allowed_hosts, orders.allowed_origins
        if not self.state and (why := why_refused(host, origin, orders.listens_on, *allowed)):
            raise Refusal(403, ErrorKind.FOREIGN_PAGE, why)
        if request.method == "OPTIONS" and origin is not None:
            if not is_allowed_page(origin, orders.allowed_origins):
                raise Refusal(403, ErrorKind.FOREIGN_PAGE, FOREIGN_PAGE)
            return _preflight_reply(request)
        if self.state:
            if not (key := self._key):
                raise Refusal(503, ErrorKind.REFUSED, _NO_KEY_KNOWN)
            if not has_key(request.head.headers, key):
                raise Refusal(401, ErrorKind.BAD_KEY, _NEEDS_KEY)
        return None


def cors_headers(request: ClientRequest | None, orders: Orders) -> Headers:
    """They let an allowed page read the reply, and stand in for the server's own."""
    origin = request.header(b"origin") if request else None
    if "*" in orders.allowed_origins:
        origin = "*"
    elif origin is None or not is_allowed_page(origin, orders.allowed_origins):
        return ()
    allowed = (b"Access-Control-Allow-Origin", origin.encode("latin-1"))
    return allowed, (b"Access-Control-Expose-Headers", b"*")


def _preflight_reply(request: ClientRequest) -> OwnReply:
    headers = (
        (b"Access-Control-Allow-Methods", b"GET, POST, OPTIONS"),
        (b"Access-Control-Allow-Headers", request.headers.get(b"access-control-request-headers", b"*")),
        (b"Access-Control-Allow-Private-Network", b"true"),
    )
    return OwnReply(204, b"", headers)
