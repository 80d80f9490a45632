"""The cache flags that ds4ctl passes to the server, and that `cache simulate` tries on a history."""

from dataclasses import replace

from ds4ctl.ds4.flags import COLD_MAX_FLAG, CONTINUED_FLAG, ServerFlags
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


def tuned_flags(flags: ServerFlags) -> dict[str, int]:
    """For the model and the context of these flags. It blocks.

    An unknown family gets the interval for the usual chunk, which suits any smaller one too.
    """
    try:
        file = inspect_model(flags.model)
        schedule = SaveSchedule.of(flags, file.family, file.variant)
    except BadInput:
        schedule = SaveSchedule.of(flags, None, None)
    return schedule_flags(better_schedule(schedule, flags.ctx))
