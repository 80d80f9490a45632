"""The digest of the API key, as its file last had it."""

from pathlib import Path

from ds4ctl.daemon.tasks import BlockingCalls
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.errors import BadInput
from ds4ctl.proxy import keys


class KeyWatch:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._calls = timeout, BlockingCalls()
        self._error: BadInput | None = None
        self.digest: bytes | None = None

    @property
    def failure(self) -> Failure | None:
        """Set if a key is wanted and none is known. Nobody may be let in then."""
        if not self._error or self.digest:
            return None
        message = self._error.message.removesuffix(".")
        return Failure(Cause.PROXY_FAILED, message[0].lower() + message[1:], self._error.hint, may_clear=True)

    @property
    def warning(self) -> str | None:
        if not (self._error and self.digest):
            return None
        return f"{self._error.message} The key that was last read still applies. {self._error.hint}"

    async def read(self, path: Path | None) -> None:
        try:
            self.digest, self._error = await self.check(path), None
        except BadInput as error:
            self._error = error

    async def check(self, path: Path | None) -> bytes | None:
        """Returns the digest of the key in the file, and raises BadInput if it has none."""
        if not path:
            return None
        try:
            return keys.digest(await self._calls.run(self._timeout, keys.read_key, path))
        except TimeoutError:
            raise BadInput(
                f"The disk of the key file {path} does not answer.", "Check that it is mounted."
            ) from None
