"""`cache simulate`: what other budgets and policies would have prefilled."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from ds4ctl.cache.defaults import better_schedule
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation import simulator
from ds4ctl.cache.simulation.advice import BUDGETS, Setup, Trials
from ds4ctl.cache.simulation.workload import LONGEST_REQUEST_LINE, MOST_TOKENS, WorkloadRequest, read_workload
from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, dir_option, home_flag, home_option, json_option
from ds4ctl.cli.output import print_json, print_table, say
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import CacheSettings, Config, ServerSettings
from ds4ctl.doctor.cache_advice import NodeHistory, commands_to_reach, read_history
from ds4ctl.ds4.families import all_families
from ds4ctl.ds4.flags import ServerFlags
from ds4ctl.ds4.log.reader import read_lines
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.errors import BadInput
from ds4ctl.units import GIB, format_duration, format_size, parse_size

Settings = TypeVar("Settings", Limits, SaveSchedule)

_POLICIES = ["upstream", "lineage", "unlimited"]
_BAR_WIDTH = 24
_TOKENS = click.IntRange(0, MOST_TOKENS)
_FAMILIES = {family.name: family for family in all_families() if family.variants[0].checkpoint_bytes}
_DAY = 86_400


@dataclass
class _Row:
    policy: str
    budget_bytes: int | None
    outcome: simulator.Outcome

    def to_json(self) -> dict[str, object]:
        return {"policy": self.policy, "budget_bytes": self.budget_bytes, **asdict(self.outcome)}


@click.command()
@click.argument("workload", required=False, shell_complete=completers.files)
@click.option(
    "--budget", "budgets", multiple=True, metavar="SIZE", help="One or several.  [default: 4GiB to 64GiB]"
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    shell_complete=completers.words(simulator.POLICIES),
    metavar="NAME",
    help=f"One or several of {', '.join(simulator.POLICIES)}.  [default: {','.join(_POLICIES)}]",
)
@click.option(
    "--guard-seconds", type=click.FloatRange(0), metavar="N", help="Fresh guard of lineage.  [default: 60]"
)
@click.option("--overdraft", metavar="SIZE", help="Overdraft of lineage.  [default: 0]")
@click.option(
    "--continued-interval",
    type=_TOKENS,
    metavar="N",
    help="The server's checkpoint interval.  [default: 10000]",
)
@click.option("--cold-max", type=_TOKENS, metavar="N", help="The server's cold limit.  [default: 30000]")
@click.option(
    "--prefill-chunk",
    type=click.IntRange(1, MOST_TOKENS),
    metavar="N",
    help="In tokens.  [default: the model's]",
)
@click.option(
    "--family",
    type=click.Choice(list(_FAMILIES)),
    help="Whose file sizes and prefill chunk to use.  [default: deepseek-v4]",
)
@dir_option
@json_option
@home_option
def simulate(
    workload: str | None,
    budgets: tuple[str, ...],
    policies: tuple[str, ...],
    guard_seconds: float | None,
    overdraft: str | None,
    continued_interval: int | None,
    cold_max: int | None,
    prefill_chunk: int | None,
    family: str | None,
    directory: Path | None,
    as_json: bool,
) -> None:
    """Compare budgets and eviction policies by the tokens that they leave to prefill.

    WORKLOAD has one JSON request a line; it may be gzipped, or - for stdin. Without it, this node's own
    history is replayed with its own settings, as an estimate, and better settings are advised.

    \b
    Example:
      ds4ctl cache simulate
      ds4ctl cache simulate week.jsonl --budget 8GiB,16GiB --policy upstream,lineage
      ds4ctl cache simulate week.jsonl --continued-interval 12288 --cold-max 250000
    """
    sizes = list(dict.fromkeys(_size("--budget", text) for text in _listed(budgets)))
    names = list(dict.fromkeys(map(_policy, _listed(policies)))) or _POLICIES
    if 0 in sizes:
        raise BadInput("A budget of 0 holds nothing.", "Give one like --budget 16GiB.")
    if guard_seconds is not None and not math.isfinite(guard_seconds):
        raise BadInput(f"--guard-seconds is {guard_seconds}.", "Give a number of seconds, like 60.")
    node = _node(directory) if workload is None else None
    if node:
        history, config = node
        trials, base, sizes = history.trials, history.setup, sizes or history.budgets
    else:
        trials, sizes = Trials(_read(workload or "")), sizes or list(BUDGETS)
        base = Setup("lineage", Limits(CacheSettings.budget), simulator.DEFAULT_MODEL)
    limits = _changed(
        base.limits,
        guard_seconds=guard_seconds,
        overdraft=None if overdraft is None else _size("--overdraft", overdraft),
    )
    setup = Setup(base.policy, limits, _family_model(family) if family else base.model)
    flags = {"continued": continued_interval, "cold_max": cold_max}
    setup = setup.with_schedule(_changed(setup.model.schedule, prefill_chunk=prefill_chunk, **flags))
    if 0 < setup.model.schedule.cold_max < limits.min_tokens:
        raise BadInput(
            f"The server refuses a cold limit below {limits.min_tokens} tokens.",
            "Give a larger --cold-max, or 0 for no cold checkpoints.",
        )
    rows = [
        _Row(
            name,
            None if name == "unlimited" else size,
            trials.outcome(replace(setup, policy=name).with_budget(size)),
        )
        for name in names
        for size in (sizes[:1] if name == "unlimited" else sizes)
    ]
    documents = [row.to_json() | {"estimate": bool(node)} for row in rows]
    notes = [f"No cache can prefill fewer than the {rows[0].outcome.new_tokens:,} tokens that were new."]
    if node:
        judged = replace(setup, policy=setup.policy if setup.policy in names else names[0])
        enough = None if judged.policy == "unlimited" else trials.enough_budget(judged, sizes)
        # A higher cold limit does no harm here, and a preset with a larger context may need it.
        ctx = max(history.ctx, base.model.schedule.cold_max)
        proposed = _changed(better_schedule(base.model.schedule, ctx), **flags)
        advice = advise(history, config, history.advised_budget(sizes), proposed)
        for row, document in zip(rows, documents, strict=True):
            is_recommended = enough is not None and (row.policy, row.budget_bytes) == (judged.policy, enough)
            document |= {"recommended": is_recommended, "advice": asdict(advice)}
        tried = (
            f"An interval of {proposed.continued:,} and a cold limit of {proposed.cold_max:,} were tried too."
        )
        notes.append(_basis(history))
        own = base.limits.budget
        if enough and enough > own and trials.enough_budget(judged, [own]):
            notes.append(
                f"This node's budget of {format_size(own)} is already within 10% of an unlimited cache."
            )
        elif judged.policy != "unlimited":
            notes.append(_recommendation(trials, judged, enough))
            if enough is None or enough > max(history.largest_budget, base.limits.budget):
                largest = format_size(history.largest_budget)
                notes.append(
                    f"The advice below is held to {largest}: a quarter of the free disk, 128 GiB at most."
                )
        notes += ["", tried, advice.describe()]
    if as_json:
        print_json(documents[0] if len(sizes) == len(names) == 1 else documents)
        return
    say(f"{'Estimate from' if node else 'Simulated'} {_extent(trials.turns)}.\n")
    _print_rows(rows)
    say("\n" + "\n".join(notes))


def _changed(settings: Settings, **options: Any) -> Settings:
    """The settings, with the options that were given."""
    return replace(settings, **{name: value for name, value in options.items() if value is not None})


def _family_model(name: str) -> simulator.ServerModel:
    family = _FAMILIES[name]
    variant = family.variants[0]
    assert variant.checkpoint_bytes
    schedule = SaveSchedule.of(ServerFlags.read((), Path()), family, variant)
    return simulator.ServerModel(schedule, variant.checkpoint_bytes)


def _listed(values: Iterable[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",")]


def _size(flag: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}.") from error


def _policy(name: str) -> str:
    if name.lower() not in simulator.POLICIES:
        raise BadInput(f"There is no policy {name!r}.", f"Choose from {', '.join(simulator.POLICIES)}.")
    return name.lower()


def _read(path: str) -> list[WorkloadRequest]:
    name = "standard input" if path == "-" else path
    try:
        with click.open_file(path, "rb") as source:
            return read_workload(read_lines(cast(BufferedReader, source), LONGEST_REQUEST_LINE), name)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"Cannot read {name}: {cause}.", "docs/simulator.md describes workloads.") from error


def _node(directory: Path | None) -> tuple[NodeHistory, Config]:
    if directory:
        raise BadInput(
            "A cache directory holds no history of requests.",
            "Name a workload, or leave out --dir to replay this node's history.",
        )
    home = current_home()
    config = load_config(home.config) if home.config.exists() else Config(server=ServerSettings(Path()))
    return read_history(home, config), config


def _basis(history: NodeHistory) -> str:
    rebuilt = history.rebuilt
    guess = f" Without the proxy, the conversations of {rebuilt.guessed:,} requests are guesses."
    return (
        f"The server really prefilled {rebuilt.prefilled_tokens:,} tokens.{guess if rebuilt.guessed else ''}"
    )


def _recommendation(trials: Trials, setup: Setup, enough: int | None) -> str:
    if enough is None:
        held = format_size(trials.outcome(setup.unlimited()).peak_bytes)
        return f"No budget tried comes within 10% of an unlimited cache, which would hold {held}."
    return (
        f"Recommended budget: {format_size(enough)} or more. That is the smallest tried at which "
        f"{setup.policy} is within 10% of an unlimited cache."
    )


def _extent(requests: list[WorkloadRequest]) -> str:
    return f"{len(requests):,} requests over {format_duration(requests[-1].t - requests[0].t)}"


def _print_rows(rows: list[_Row]) -> None:
    most = max(row.outcome.prefilled_tokens for row in rows) or 1
    headings = ("POLICY", "BUDGET", "WRITTEN", "PEAK", "PREFILLED", "")
    cells = (
        (
            row.policy,
            format_size(row.budget_bytes),
            format_size(row.outcome.written_bytes),
            format_size(row.outcome.peak_bytes),
            f"{row.outcome.prefilled_tokens:,}",
            "#" * math.ceil(_BAR_WIDTH * row.outcome.prefilled_tokens / most) if len(rows) > 1 else "",
        )
        for row in rows
    )
    print_table(headings, cells, right=headings[1:5])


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
    """The proposed schedule and the governor are advised only if they gain something."""
    trials, current = history.trials, history.setup
    resized = current.with_budget(budget)
    choices = [resized, resized.with_schedule(proposed)]
    choices += [replace(setup, policy="lineage") for setup in choices]
    outcomes = {setup: trials.outcome(setup) for setup in choices}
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
