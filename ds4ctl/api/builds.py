"""What `builds`, `pin`, `update`, `rollback` and `build` report."""

from msgspec import Struct


class BuildEntry(Struct, frozen=True):
    id: str
    commit: str | None
    subject: str
    backend: str
    built_at: float
    current: bool = False
    previous: bool = False
    verdict: str = "untried"
    reason: str | None = None
    """Why `update` will not go to this commit."""
    prefill_speed: float | None = None
    decode_speed: float | None = None
    prefill_ratio: float | None = None
    decode_ratio: float | None = None
    """Each ratio is this build's speed as a share of the speed of the build that it replaced."""
    slower: bool = False


class UpdateResult(Struct, frozen=True):
    commit: str | None
    subject: str
    mode: str
    backend: str
    built: bool
    """Whether the compiler ran."""
    serving: bool
    warning: str | None


class Commit(Struct, frozen=True):
    commit: str
    subject: str
    time: float


class UpdateCheck(Struct, frozen=True):
    pin: str | None
    tip: str
    commits: list[Commit]
    """What the tip has and the pin lacks, newest first."""
