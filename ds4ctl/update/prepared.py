"""A build that is ready to run, with what has to be recorded once it has proved itself."""

from dataclasses import dataclass, replace

from ds4ctl.api.builds import UpdateResult
from ds4ctl.build.store import Build


@dataclass(frozen=True)
class PreparedBuild:
    build: Build
    mode: str
    commit: str | None
    """The pin, or HEAD when frozen or dev. It differs from `build.commit` when an older build stands in."""
    warning: str | None = None
    built: bool = False
    """Whether the compiler ran."""
    moves: bool = False
    """Whether `commit_pin` puts the checkout at `commit`."""
    writes_pin: bool = False
    """Whether `commit_pin` writes `commit` to the config."""
    pinned_by: str | None = None
    """The name that is written with the pin."""
    patches: tuple[str, ...] | None = None
    """The entries that are written with the pin. None leaves `source.patches` as it is."""
    notes: tuple[str, ...] = ()
    """What the command tells its operator once. A `warning` lasts, and `status` shows it."""

    @property
    def changes_pin(self) -> bool:
        return self.moves or self.writes_pin

    def with_warning(self, warning: str | None) -> "PreparedBuild":
        return replace(self, warning="\n".join(filter(None, (self.warning, warning))) or None)

    def result(self, serving: bool) -> UpdateResult:
        return UpdateResult(
            commit=self.commit,
            subject=self.build.subject,
            mode=self.mode,
            backend=self.build.backend,
            built=self.built,
            serving=serving,
            warning=self.with_warning("\n".join(self.notes)).warning,
            patches=self.build.patches,
            edits=self.build.edits,
        )
