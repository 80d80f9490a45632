"""`cache simulate`: what other budgets and policies would have prefilled."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from io import BufferedReader
from pathlib import Path
from typing import cast

import click

from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.ledger.reader import open_ledger
from ds4ctl.cache.simulation import replay, simulator
from ds4ctl.cache.simulation.workload import WorkloadRequest, read_workload
from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import print_json, print_table, say
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import CacheSettings
from ds4ctl.ds4.log.reader import read_lines
from ds4ctl.errors import BadInput, Failed
from ds4ctl.units import GIB, format_duration, format_size, parse_size

_BUDGETS = [size * GIB for size in (4, 8, 16, 32, 64)]
_POLICIES = ["upstream", "lineage", "unlimited"]
_MOST_EVENTS = 40_000
_BAR_WIDTH = 24


@dataclass
class _Row:
    policy: str
    budget_bytes: int | None
    estimate: bool
    outcome: simulator.Outcome
    recommended: bool = False

    def to_json(self) -> dict[str, object]:
        row = {"policy": self.policy, "budget_bytes": self.budget_bytes, "estimate": self.estimate}
        advice = {"recommended": self.recommended} if self.estimate else {}
        return {**row, **asdict(self.outcome), **advice}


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
@dir_option
@json_option
@home_option
def simulate(
    workload: str | None,
    budgets: tuple[str, ...],
    policies: tuple[str, ...],
    guard_seconds: float | None,
    overdraft: str | None,
    directory: Path | None,
    as_json: bool,
) -> None:
    """Compare budgets and eviction policies by the tokens that they leave to prefill.

    WORKLOAD has one JSON request a line; it may be gzipped, or - for stdin. Without it, this node's own
    history is replayed with its own settings, as an estimate, and a budget is recommended.

    \b
    Example:
      ds4ctl cache simulate
      ds4ctl cache simulate week.jsonl --budget 8GiB,16GiB --policy upstream,lineage
    """
    sizes = list(dict.fromkeys(_size("--budget", text) for text in _listed(budgets)))
    names = list(dict.fromkeys(map(_policy, _listed(policies)))) or _POLICIES
    if 0 in sizes:
        raise BadInput("A budget of 0 holds nothing.", "Give one like --budget 16GiB.")
    if guard_seconds is not None and not math.isfinite(guard_seconds):
        raise BadInput(f"--guard-seconds is {guard_seconds}.", "Give a number of seconds, like 60.")
    history = _history(directory) if workload is None else None
    requests = history.turns if history else _read(workload or "")
    config = current_home().config
    settings = load_config(config).cache if history and config.exists() else CacheSettings()
    extra = settings.overdraft if overdraft is None else _size("--overdraft", overdraft)
    guard = settings.guard_seconds if guard_seconds is None else guard_seconds
    sizes = sizes or sorted({*_BUDGETS, settings.budget})
    rows = [
        _simulate(requests, name, Limits(size, extra, guard), estimate=bool(history))
        for name in names
        for size in (sizes[:1] if name == "unlimited" else sizes)
    ]
    advice = (
        _advise(history, rows, "upstream" if settings.policy == "server" else "lineage") if history else ""
    )
    if as_json:
        print_json(rows[0].to_json() if len(sizes) == len(names) == 1 else [row.to_json() for row in rows])
        return
    say(f"{'Estimate from' if history else 'Simulated'} {_extent(requests)}.\n")
    _print_rows(rows)
    if advice:
        say(f"\n{advice}")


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
            return read_workload(read_lines(cast(BufferedReader, source)), name)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"Cannot read {name}: {cause}.", "docs/simulator.md describes workloads.") from error


def _history(directory: Path | None) -> replay.Replay:
    if directory:
        raise BadInput(
            "A cache directory holds no history of requests.",
            "Name a workload, or leave out --dir to replay this node's history.",
        )
    with open_ledger(current_home().database) as ledger:
        history = replay.rebuild(ledger.events(_MOST_EVENTS, replay.KINDS))
    if not history.turns:
        raise Failed("This node has served no requests yet.", "Use it for a while, or name a workload.")
    return history


def _simulate(requests: list[WorkloadRequest], policy: str, limits: Limits, estimate: bool) -> _Row:
    budget = None if policy == "unlimited" else limits.budget
    outcome = simulator.simulate(requests, policy, limits)
    return _Row(policy, budget, estimate, outcome)


def _advise(history: replay.Replay, rows: list[_Row], in_force: str) -> str:
    """Marks the recommended row, and says why."""
    policies = [row.policy for row in rows]
    policy = in_force if in_force in policies else policies[0]
    tried = {
        r.budget_bytes: r.outcome.prefilled_tokens for r in rows if r.policy == policy and r.budget_bytes
    }
    unlimited = simulator.simulate(history.turns, "unlimited", Limits(0))
    budget = replay.recommend(tried, unlimited.prefilled_tokens)
    for row in rows:
        row.recommended = budget is not None and (row.policy, row.budget_bytes) == (policy, budget)
    basis = (
        f"The server really prefilled {history.prefilled_tokens:,} tokens. The log names no conversation, so "
        f"{history.guessed:,} requests were tied to one by a guess.\n"
    )
    if budget is None:
        return (
            f"{basis}No budget tried comes within 10% of an unlimited cache, which would hold "
            f"{format_size(unlimited.peak_bytes)}. Try a larger --budget."
        )
    return (
        f"{basis}Recommended budget: {format_size(budget)}, the smallest tried at which {policy} is within "
        "10% of an unlimited cache."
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
