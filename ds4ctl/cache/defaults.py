"""The cache settings that `init` writes, and that `cache simulate` tries on a node's history."""

from dataclasses import replace
from pathlib import Path

from ds4ctl.ds4.flags import COLD_MAX_FLAG, CONTINUED_FLAG, ServerFlags, with_flags
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.errors import BadInput

# On coding agents' traffic, a shorter interval saves little prefill for the bytes that it writes.
_INTERVAL_TOKENS = 12_288


def better_schedule(schedule: SaveSchedule, ctx: int) -> SaveSchedule:
    """Every interval ends with a prefill chunk, and every first prompt gets a cold checkpoint."""
    return replace(
        schedule, continued=schedule.interval_near(_INTERVAL_TOKENS), cold_max=max(ctx, schedule.min_tokens)
    )


def schedule_flags(schedule: SaveSchedule) -> dict[str, int]:
    return {CONTINUED_FLAG: schedule.continued, COLD_MAX_FLAG: schedule.cold_max}


def default_args(model: Path, ctx: int, args: tuple[str, ...] = ()) -> tuple[str, ...]:
    """`args` with the cache flags for this model. Flags that are there already stay as they are."""
    flags = ServerFlags.read(args, Path())
    try:
        file = inspect_model(model)
        schedule = SaveSchedule.of(flags, file.family, file.variant)
    except BadInput:
        schedule = SaveSchedule.of(flags, None, None)  # The model may still be downloading.
    wanted = schedule_flags(better_schedule(schedule, ctx))
    return with_flags(args, {flag: value for flag, value in wanted.items() if flag not in args})
