"""What can be asked of the update machine."""

from dataclasses import dataclass, replace
from enum import StrEnum

from ds4ctl.errors import Failed
from ds4ctl.update.patch_set import PatchChange


class Kind(StrEnum):
    DAEMON_START = "daemon-start"
    START = "start"
    RESTART = "restart"
    RELOAD = "reload"
    PIN = "pin"
    UPDATE = "update"
    BUILD = "build"
    ROLLBACK = "rollback"
    PATCH = "patch"
    USE = "use"
    APPLY = "apply"
    """Run the selected build with the current settings. Every other kind ends as this one."""

    @property
    def is_command(self) -> bool:
        """A command belongs to its client. Other requests belong to the daemon, and can be merged."""
        return self in (Kind.PIN, Kind.UPDATE, Kind.BUILD, Kind.ROLLBACK, Kind.PATCH, Kind.USE)


@dataclass(frozen=True)
class Request:
    id: int
    """Requests with the same id share one fetch and build."""
    kind: Kind
    reason: str
    waiters: tuple[int, ...] = ()
    """The ids of the requests that this one answers, which include those merged into it."""
    ref: str | None = None
    patches: PatchChange | None = None
    preset: str | None = None
    """The preset that a `use` switches to."""
    now: bool = False
    """Whether the server may be stopped without waiting until it is idle."""
    restarts: bool = False
    """Whether the server is restarted even if nothing has changed."""
    starts: bool = True
    """Whether a server that is not running is started."""
    wakes: bool = False
    """Whether a sleeping server is started."""
    confirmed: bool = False
    """Whether the operator agreed that other weights may take over the cache directory."""
    build_settings: object = None
    """Everything that decides what a build produces. It is only compared."""
    pending: tuple[str, ...] = ()
    """The settings that need a new server process."""
    error: Failed | None = None
    """Why the request failed, while the settings that were loaded with it are still being applied."""
    postponed: bool = False
    """Whether it made way for a command, and is needed only if that command fails."""

    @property
    def needs_idle(self) -> bool:
        """Whether it restarts the server, and lets open requests finish first."""
        return (bool(self.pending) or self.restarts) and not self.now

    def merged_with(self, newer: "Request") -> "Request":
        """One request that does the work of both. A restart that was asked for is never lost."""
        leading = self if self.restarts and not newer.restarts else newer
        return replace(
            newer,
            kind=newer.kind if leading.kind == Kind.APPLY else leading.kind,
            reason=leading.reason,
            waiters=(*self.waiters, *newer.waiters),
            now=self.now or newer.now,
            restarts=self.restarts or newer.restarts,
            wakes=self.wakes or newer.wakes,
            confirmed=self.confirmed or newer.confirmed,
        )
