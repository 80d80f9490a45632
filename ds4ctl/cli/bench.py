"""`ds4ctl bench`: measure what runs, or compare it with the previous build or a preset."""

import sys
from contextlib import ExitStack

import click

from ds4ctl.api.bench import BenchProgress, BenchResult, Estimate
from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.control.client import exchange
from ds4ctl.control.messages import Bench
from ds4ctl.control.protocol import decode_as
from ds4ctl.errors import BadInput
from ds4ctl.units import parse_duration

_STEPS = 1000
_SHORTEST_BUDGET, _LONGEST_BUDGET = 10, 86400


@click.command()
@click.option(
    "--against",
    metavar="previous|PRESET",
    shell_complete=completers.presets,
    help="Compare with the previous build, or with a preset.",
)
@click.option("--budget", metavar="TIME", default="10m", help="The longest that it may take (default: 10m).")
@json_option
@home_option
def bench(against: str | None, budget: str, as_json: bool) -> None:
    """Measure prefill and decode, at the depths of this node's traffic.

    Clients wait during a round, and are served between rounds. A comparison loads the two in turn, and always
    ends on what ran before, also after Ctrl-C.

    \b
    Example:
      ds4ctl bench --against previous --budget 30m
    """
    try:
        seconds = parse_duration(budget)
    except ValueError as error:
        raise BadInput(f"--budget: {error}.") from error
    if not _SHORTEST_BUDGET <= seconds <= _LONGEST_BUDGET:
        raise BadInput("--budget must be between 10s and 24h.")
    result = _run(Bench(against, seconds))
    if as_json:
        print_json(result)
    else:
        _print(result)


def _run(operation: Bench) -> BenchResult:
    bar, shown = click.progressbar(length=_STEPS, file=sys.stderr), ""

    def show(value: object) -> None:
        nonlocal shown
        progress = decode_as(BenchProgress, value)
        if progress.done is not None and sys.stderr.isatty():
            if not bar.entered:
                stack.enter_context(bar)
            bar.label = progress.line
            bar.update(int(progress.done * _STEPS) - bar.pos)
        elif progress.line != shown:
            stack.close()
            note(shown := progress.line)

    with ExitStack() as stack:
        return decode_as(BenchResult, exchange(current_home(), operation, show))


def _print(result: BenchResult) -> None:
    rows = [
        [row.name, *(f"{speed:,.1f}" if speed else "n/a" for speed in (row.prefill_speed, row.decode_speed))]
        for row in result.rows
    ]
    if result.change:
        rows.append(["difference", _percent(result.prefill_change), _percent(result.decode_change)])
    print_table(("", "PREFILL T/S", "DECODE T/S"), rows, right=("PREFILL T/S", "DECODE T/S"))
    if result.verdict in ("faster", "slower"):
        say(f"\nWhat runs is {result.verdict}: {_percent(result.change)} overall.")
        if saved := result.minutes_saved_a_day:
            verb, sign = ("saves", 1) if result.verdict == "faster" else ("costs", -1)
            low, high = sorted((sign * saved.low, sign * saved.high))
            minutes = f"{sign * saved.value:z.1f} minutes a day ({low:z.1f} to {high:z.1f})"
            say(f"On this node's traffic, that {verb} about {minutes}.")
    elif result.change:
        say(f"\nThere is no clear difference: {_percent(result.change)} overall.")
    elif result.verdict:
        say("\nThere is no clear difference, since too few rounds gave a speed. Try a larger --budget.")
    if not result.rows[0].prefill_speed:
        note("The time or the context was too small for a prefill that is long enough to have a speed.")


def _percent(change: Estimate | None) -> str:
    return f"{change.value:+z.1%} ({change.low:+z.1%} to {change.high:+z.1%})" if change else "n/a"
