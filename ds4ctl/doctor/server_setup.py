"""What must be known about a server to word a remedy for it."""

from dataclasses import dataclass, replace

from ds4ctl.api.events import ListeningEvent
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.units import GIB, MIB, format_size


@dataclass(frozen=True)
class ServerSetup:
    """A field is None if its value is unknown."""

    managed: bool = False
    """Whether ds4ctl runs this server, so that a remedy is a ds4ctl command and not a flag."""
    governed: bool = False
    eviction: str | None = None
    """The server's own eviction rule, as in `Traits`."""
    backend: str | None = None
    ctx: int | None = None
    slots: int = 1
    has_cache: bool | None = None
    budget: int | None = None
    cold_max: int | None = None
    continued: int | None = None
    prefill_chunk: int = SaveSchedule.prefill_chunk
    advised_budget: int | None = None
    """What a simulation of the node's history advises. Only `doctor` takes the time to run one."""

    @classmethod
    def from_banner(cls, banner: ListeningEvent) -> "ServerSetup":
        has_cache: bool | None = bool(banner.cache_dir)
        if not has_cache and banner.ctx is None:
            # The line before the cache's line is missing too, so a paste may have cut both off.
            has_cache = None
        return cls(
            eviction="original" if banner.decays_hits is False else None,
            backend=banner.backend,
            ctx=banner.ctx,
            slots=banner.slots,
            has_cache=has_cache,
            budget=banner.budget_bytes,
            cold_max=banner.cold_max,
            continued=banner.continued,
        )

    def on_node(self, launch: LaunchSpec | None, target: CacheTarget) -> "ServerSetup":
        """This setup from the log, corrected by the current settings of the node that runs the server."""
        setup = replace(self, managed=True, governed=target.governed, budget=target.budget)
        if not launch:
            return setup
        return replace(
            setup,
            eviction=launch.build.traits.eviction,
            backend=launch.build.backend.partition("-")[0],
            ctx=launch.flags.ctx,
            slots=launch.flags.slots,
            cold_max=launch.flags.cold_max,
            continued=launch.flags.continued,
            prefill_chunk=launch.flags.prefill_chunk or self.prefill_chunk,
        )

    @property
    def larger_budget(self) -> int | None:
        """The budget to suggest when the current one is too small."""
        return max(2 * self.budget, 32 * GIB) if self.budget else None

    def how_to_add_flag(self, flag: str) -> str:
        """The start of a sentence, with no full stop."""
        return f"Add `{flag}` to server.args" if self.managed else f"Start the server with `{flag}`"

    def how_to_raise_budget(self) -> str:
        if not (self.budget and self.larger_budget):
            return "Double the budget, which is --kv-disk-space-mb."
        if self.managed:
            change = f'ds4ctl config set cache.budget "{self.larger_budget // GIB} GiB"'
        else:
            change = f"--kv-disk-space-mb {self.larger_budget // MIB}"
        return f"Raise the budget from {format_size(self.budget)}: `{change}`."
