"""The work before a launch that reads the model or the cache. It runs on threads, as their disks may hang."""

from collections.abc import Callable
from typing import TypeVar

from ds4ctl.build.store import Build
from ds4ctl.config.settings import Config
from ds4ctl.daemon.tasks import blocking_call
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.server.addresses import on_free_private_port
from ds4ctl.server.cache_dirs import claim_cache_dir
from ds4ctl.server.launch import LaunchSpec, plan_launch
from ds4ctl.server.preflight import find_failure, with_known_flags
from ds4ctl.server.unfit_checkpoints import sort_for
from ds4ctl.units import format_duration

T = TypeVar("T")

_HINT = "Check that it is mounted and reachable."


class DiskTimeout(Failed):
    """The model's or the cache's disk did not answer in time."""


class LaunchChecks:
    def __init__(self, home: Home, timeout: float) -> None:
        self._home, self._timeout = home, timeout

    async def on_disk(self, function: Callable[..., T], *args: object) -> T:
        """Calls a function that reads the model or the cache. Raises `Failed` if their disk hangs."""
        try:
            return await blocking_call(self._timeout, function, *args)
        except TimeoutError:
            raise DiskTimeout(f"The disk of the model or the cache {self._silence()}.", _HINT) from None

    async def prepare(self, config: Config, build: Build, after_crash: bool) -> LaunchSpec | Failure:
        """Each step is a call of its own, so that a launch which was called off goes no further."""
        cause, what = Cause.MISSING_MODEL, f"the model {config.server.model}"
        try:
            planned = await self.on_disk(plan_launch, self._home, config, build)
            if isinstance(launch := await self.on_disk(on_free_private_port, planned), Failure):
                return launch
            cause, what = Cause.CACHE_UNUSABLE, f"the cache directory {launch.flags.cache_dir}"
            failure = await self.on_disk(find_failure, launch, after_crash)
            if failure := failure or await self.on_disk(claim_cache_dir, self._home, launch):
                return failure
            await self.on_disk(sort_for, self._home, launch)
            return await self.on_disk(with_known_flags, launch)
        except DiskTimeout:
            hint = f"{_HINT} The server starts as soon as it answers."
            return Failure(cause, f"the disk of {what} {self._silence()}", hint)

    def _silence(self) -> str:
        return f"has not answered for {format_duration(self._timeout)}"
