"""What `cache simulate` advises for a node, and what that would save."""

from dataclasses import dataclass

from ds4ctl.cli.options import current_home, home_flag
from ds4ctl.config.settings import Config
from ds4ctl.doctor.cache_advice import NodeHistory, commands_to_reach
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.units import GIB

_DAY = 86_400


@dataclass(frozen=True)
class Advice:
    """The figures are estimates. A history of less than a day counts as a whole day."""

    commands: list[str]
    tokens_saved_a_day: int
    minutes_saved_a_day: float | None
    """None if no prefill has been timed."""
    written_bytes_a_day: int
    written_bytes_a_day_now: int

    def describe(self) -> str:
        written = f"{self.written_bytes_a_day / GIB:,.1f} GiB a day"
        if not self.commands:
            return f"No change of settings is advised. Checkpoints write {written}."
        saved = f"{self.tokens_saved_a_day:,} tokens"
        if self.minutes_saved_a_day is not None:
            saved = f"{self.minutes_saved_a_day:,.1f} minutes ({saved})"
        return (
            f"These settings would save about {saved} of prefill a day.\n"
            f"They would write {written} in place of {self.written_bytes_a_day_now / GIB:,.1f}. "
            "A change restarts the server once it is idle.\n"
            + "\n".join(f"  {command}" for command in self.commands)
        )


def advise(history: NodeHistory, config: Config, budget: int, proposed: SaveSchedule) -> Advice:
    """The proposed schedule is advised only if it gains something, since a change costs a restart."""
    trials, current = history.trials, history.setup
    resized = current.with_budget(budget)
    outcomes = {setup: trials.outcome(setup) for setup in (resized, resized.with_schedule(proposed))}
    best = min(outcomes, key=lambda setup: (outcomes[setup].prefilled_tokens, outcomes[setup].written_bytes))
    before, after = trials.outcome(current), trials.outcome(best)
    days = max((trials.turns[-1].t - trials.turns[0].t) / _DAY, 1)
    saved = (before.prefilled_tokens - after.prefilled_tokens) / days
    speed, program = history.prefill_speed, f"ds4ctl{home_flag(current_home())}"
    return Advice(
        commands=[
            command.replace("ds4ctl", program, 1) for command in commands_to_reach(best, current, config)
        ],
        tokens_saved_a_day=round(saved),
        minutes_saved_a_day=round(saved / speed / 60, 1) if speed else None,
        written_bytes_a_day=round(after.written_bytes / days),
        written_bytes_a_day_now=round(before.written_bytes / days),
    )
