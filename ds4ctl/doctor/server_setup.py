"""What must be known about a server to word a remedy for it."""

from dataclasses import dataclass, replace

from ds4ctl.api.events import ListeningEvent
from ds4ctl.api.findings import SettingChange
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.settings import Config
from ds4ctl.config.toml_file import format_key, format_value
from ds4ctl.config.value_types import exact_size
from ds4ctl.ds4.flags import BUDGET_FLAG, DEFAULT_CONTINUED, sets_budget, with_flags
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.server.launch import LaunchSpec, uses_proxy
from ds4ctl.units import GIB, MIB, format_size

SPECULATION_FLAGS = ("--mtp", "--dspark")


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
    fills_empty_slots: bool = False
    args: tuple[str, ...] | None = None
    """The operator's own flags, as the config has them."""
    args_key: str = "server.args"
    inlines_late_system: bool | None = False
    """As `proxy.inline_late_system_messages`, if there is a proxy."""
    restores_reasoning: bool = False
    patches: tuple[str, ...] = ()
    """The names of the patches in the build."""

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
            prefill_chunk=banner.prefill_chunk or cls.prefill_chunk,
        )

    def on_node(self, launch: LaunchSpec | None, target: CacheTarget, config: Config) -> "ServerSetup":
        """This setup from the log, corrected by the current settings of the node that runs the server."""
        setup = replace(self, managed=True, governed=target.governed, budget=target.budget)
        setup = replace(setup, args=tuple(config.server.args), args_key=args_key(config))
        if uses_proxy(config):
            setup = replace(
                setup,
                inlines_late_system=config.proxy.inline_late_system_messages,
                restores_reasoning=config.proxy.restore_reasoning,
            )
        if not launch:
            return setup
        return replace(
            setup,
            fills_empty_slots=launch.build.traits.fills_empty_slots,
            eviction=launch.build.traits.eviction,
            backend=launch.build.backend.partition("-")[0],
            patches=tuple(patch.name for patch in launch.build.patches),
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

    @property
    def schedule(self) -> SaveSchedule:
        """With the server's default interval, if it is unknown or off."""
        return SaveSchedule(self.continued or DEFAULT_CONTINUED, prefill_chunk=self.prefill_chunk)

    @property
    def advised_interval(self) -> int:
        """The nearest interval between checkpoints at which a prefill misses no save."""
        return self.schedule.interval_near(self.schedule.step)

    def may_have(self, *flags: str) -> bool:
        """False if the server is known to run with none of these flags."""
        return self.args is None or any(arg.startswith(flags) for arg in self.args)

    @property
    def no_speculation(self) -> str:
        where = self.args_key if self.managed else "the command line"
        flags = [arg for arg in self.args or () if arg.startswith(SPECULATION_FLAGS)]
        return f"remove {' and '.join(flags) or 'any --mtp or --dspark flag'} from {where}"

    @property
    def ctx_setting(self) -> str:
        return "server.ctx" if self.managed else "--ctx"

    @property
    def newer_build(self) -> str:
        return "`ds4ctl update`" if self.managed else "a newer ds4"

    @property
    def earlier_build(self) -> str:
        return "run `ds4ctl rollback`" if self.managed else "go back to the last good commit"

    def upstream_fix(self, number: int, opened: str, effect: str) -> str:
        """Advice to carry a pull request of ds4. None of those named has been tried here."""
        source = f"https://github.com/antirez/ds4/pull/{number}"
        if f"pr/{number}" in self.patches:
            return f"This build carries {source}, which {effect}."
        under = "" if self.managed else "under ds4ctl, "
        return (
            f"A pull request of {opened} {effect} ({source}). It is untried, and may not "
            f"apply to this commit: {under}`ds4ctl patch add pr/{number}`."
        )

    def how_to_add_flag(self, flag: str) -> str:
        """The start of a sentence, with no full stop."""
        if flag.split()[0] in (self.args or ()):
            return f"Set `{flag}` in {self.args_key}"
        return f"Add `{flag}` to {self.args_key}" if self.managed else f"Start the server with `{flag}`"

    def flag_change(self, flag: str, value: int) -> SettingChange | None:
        if self.args is None:
            return None
        return SettingChange(self.args_key, format_value(list(with_flags(self.args, {flag: value}))))

    def budget_change(self, budget: int) -> SettingChange | None:
        if sets_budget(self.args or ()):
            return self.flag_change(BUDGET_FLAG, budget // MIB)
        return SettingChange("cache.budget", exact_size(budget))

    def how_to_raise_budget(self, budget: int | None) -> str:
        if not (self.budget and budget):
            return f"Double the budget, which is {BUDGET_FLAG}."
        change = f"`{BUDGET_FLAG} {budget // MIB}`"
        if sets_budget(self.args or ()):
            change += f" in {self.args_key}"
        elif self.managed:
            change = f'`ds4ctl config set cache.budget "{exact_size(budget)}"`'
        return f"Raise the budget from {format_size(self.budget)}: {change}."


def args_key(config: Config) -> str:
    """The setting that holds the flags in use. A preset's own flags take the place of `server.args`."""
    preset = config.server.preset
    if preset is not None and config.presets[preset].args is not None:
        return format_key(("presets", preset, "args"))
    return "server.args"
