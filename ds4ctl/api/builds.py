"""What `builds`, `pin`, `update`, `rollback` and `build` report."""

from msgspec import Struct

from ds4ctl.api.bench import BuildBench


class PatchInfo(Struct, frozen=True):
    name: str
    state: str
    """`applied`, `merged` or `conflict`."""
    id: str = ""
    subject: str = ""
    head: str | None = None
    """The last commit of the patch as it was added. None for a patch file."""
    files: tuple[str, ...] = ()
    """The files in conflict."""
    moved_to: str | None = None
    """The head that a pull request had at the last look, if that is another one."""

    @property
    def entry(self) -> str:
        """As `source.patches` has it."""
        return f"{self.name}@{self.id}"

    @property
    def state_with_files(self) -> str:
        return f"{self.state} in {', '.join(self.files)}" if self.files else self.state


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
    pinned_by: str | None = None
    patches: tuple[PatchInfo, ...] = ()
    edits: str | None = None
    """A digest of the local edits that it was built with."""
    bench: BuildBench | None = None

    @property
    def speeds(self) -> dict[str, tuple[float | None, float | None]]:
        """By phase, the speed and its ratio."""
        return {
            "prefill": (self.prefill_speed, self.prefill_ratio),
            "decode": (self.decode_speed, self.decode_ratio),
        }

    @property
    def slowdown(self) -> str | None:
        """In words, if the traffic shows one and `bench` does not."""
        if not self.slower or (self.bench and self.bench.is_slower):
            return None
        ratio, phase = min((ratio or 1, phase) for phase, (_, ratio) in self.speeds.items())
        return f"{phase} is {1 - ratio:.0%} slower than the build before"


class UpdateResult(Struct, frozen=True):
    commit: str | None
    subject: str
    mode: str
    backend: str
    built: bool
    """Whether the compiler ran."""
    serving: bool
    warning: str | None
    patches: tuple[PatchInfo, ...] = ()
    edits: str | None = None


class Commit(Struct, frozen=True):
    commit: str
    subject: str
    time: float
    bad: str | None = None
    """Why `update` will not go to this commit."""
    slow: str | None = None
    """By how much `bench` found it slower than another build."""


class Dropped(Struct, frozen=True):
    commits: list[Commit]
    range: str | None
    """What `patch add` takes to carry them. None if the tip shares no history with the pin."""


class UpdateCheck(Struct, frozen=True):
    pin: str | None
    tip: str
    commits: list[Commit]
    """What the tip has and the pin lacks, newest first."""
    patches: list[PatchInfo] = []
    """Each patch's state against the tip."""
    dropped: Dropped | None = None
    """What the pin has and the tip lacks."""
