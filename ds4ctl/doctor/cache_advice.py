"""A node's history and cache settings, as the simulator needs them, and the commands that change them."""

import shlex
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from statistics import StatisticsError, linear_regression

from ds4ctl.api.events import Event, ListeningEvent, RequestEvent, StoreEvent
from ds4ctl.cache.defaults import schedule_flags
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation import replay
from ds4ctl.cache.simulation.advice import BUDGETS, Setup, Trials
from ds4ctl.cache.simulation.simulator import DEFAULT_MODEL, ServerModel
from ds4ctl.config.settings import Config
from ds4ctl.config.template import fitted_budget, free_space, held_bytes
from ds4ctl.config.toml_file import format_value
from ds4ctl.config.value_types import exact_size
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.server_setup import ServerSetup, args_key
from ds4ctl.ds4.flags import BUDGET_FLAG, ServerFlags, sets_budget, with_flags
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.ledger.speeds import LEAST_PREFILLED
from ds4ctl.server.launch import configured_flags, plan_launch
from ds4ctl.server.state_file import SavedState, build_that_would_run
from ds4ctl.units import MIB

_MOST_EVENTS = 40_000


@dataclass(frozen=True)
class NodeHistory:
    rebuilt: replay.Replay
    trials: Trials
    setup: Setup
    """The node's settings as they are."""
    ctx: int
    largest_budget: int
    """What `init` would give a node on this disk."""
    prefill_speed: float | None

    @property
    def budgets(self) -> list[int]:
        """The budgets that are worth a try."""
        return sorted({*BUDGETS, self.setup.limits.budget, max(self.largest_budget, BUDGETS[0])})

    def advised_budget(self, budgets: Sequence[int]) -> int:
        return self.trials.advised_budget(
            self.setup, (size for size in budgets if size <= self.largest_budget)
        )


def read_history(home: Home, config: Config) -> NodeHistory:
    with open_ledger(home.database) as ledger:
        events = _of_the_last_cache(ledger.events(_MOST_EVENTS, (*replay.KINDS, "listening")))
    name_short_lived_stores(events)
    if any(isinstance(event, RequestEvent) and not event.conversation for event in events):
        events = [*map(Analyzer().analyze, events)]  # Earlier releases recorded no conversation.
    rebuilt = replay.rebuild(events)
    if not rebuilt.turns:
        raise Failed(
            "This node has served no requests with this model yet.", "Use it for a while, or name a workload."
        )
    build = build_that_would_run(home, SavedState.load(home.record))
    flags = plan_launch(home, config, build).flags if build else configured_flags(config, home.state)
    cache = config.cache
    budget, overdraft = (
        (flags.budget, 0) if sets_budget(config.server.args) else (cache.budget, cache.overdraft)
    )
    setup = Setup(
        "lineage" if cache.policy == "lineage" else "upstream",
        Limits(budget, overdraft, cache.guard_seconds, flags.min_tokens),
        _server_model(flags, events, consumes_hits=bool(build and build.traits.consumes_hits)),
    )
    folder = flags.cache_dir or home.caches
    largest = fitted_budget(free_space(folder) + held_bytes(folder))
    return NodeHistory(rebuilt, Trials(rebuilt.turns), setup, flags.ctx, largest, _prefill_speed(events))


def _of_the_last_cache(events: Sequence[Event]) -> list[Event]:
    """Each model has a cache of its own, so the requests to the others took no room in this one."""
    by_cache: list[tuple[str | None, Event]] = []
    cache = None
    for event in events:
        if isinstance(event, ListeningEvent) and event.cache_dir:
            cache = PurePath(event.cache_dir).name  # The rest of the path changes when a home is moved.
        by_cache.append((cache, event))
    return [event for its_cache, event in by_cache if its_cache in (cache, None)]


def name_short_lived_stores(events: Sequence[Event]) -> None:
    """A file that was evicted before any scan saw it is named only by its eviction.

    Without the name, the replay cannot tell that a later prompt wrote the same checkpoint again.
    """
    unnamed: defaultdict[int | None, deque[Event]] = defaultdict(deque)
    known = set()
    for event in events:
        if isinstance(event, StoreEvent) and event.file:
            known.add(event.file)
        elif isinstance(event, StoreEvent):
            unnamed[event.tokens].append(event)
        elif event.removes_file and event.file in known:
            known.remove(event.file)
        elif event.removes_file and event.file and unnamed[event.tokens]:
            # Among files of one length, the server evicts the oldest first.
            unnamed[event.tokens].popleft().file = event.file


def with_simulated_advice(setup: ServerSetup, home: Home, config: Config) -> ServerSetup:
    """The setup with the budget that `cache simulate` would advise, and the model's prefill chunk."""
    with suppress(Failed, OSError):
        history = read_history(home, config)
        return replace(
            setup,
            advised_budget=history.advised_budget(history.budgets),
            prefill_chunk=history.setup.model.schedule.prefill_chunk,
        )
    return setup


def _server_model(flags: ServerFlags, events: Sequence[Event], consumes_hits: bool) -> ServerModel:
    family = variant = None
    with suppress(BadInput):
        file = inspect_model(flags.model)
        family, variant = file.family, file.variant
    sizes = (variant and variant.checkpoint_bytes) or _fitted_sizes(events)
    return ServerModel(SaveSchedule.of(flags, family, variant), sizes, consumes_hits)


def _fitted_sizes(events: Sequence[Event]) -> Callable[[int], int]:
    """For a model with no known formula, the node's own stores show how a checkpoint grows."""
    stores = [(e.tokens, e.size) for e in events if isinstance(e, StoreEvent) and e.tokens and e.size]
    try:
        per_token, fixed = linear_regression([tokens for tokens, _ in stores], [size for _, size in stores])
    except StatisticsError:
        return DEFAULT_MODEL.payload_bytes
    return lambda tokens: max(round(fixed + per_token * tokens), 0)


def _prefill_speed(events: Sequence[Event]) -> float | None:
    timed = [
        (event.uncached_tokens, event.prefill_seconds)
        for event in events
        if isinstance(event, RequestEvent)
        and event.prefill_seconds
        and event.uncached_tokens >= LEAST_PREFILLED
    ]
    return sum(tokens for tokens, _ in timed) / sum(seconds for _, seconds in timed) if timed else None


def commands_to_reach(wanted: Setup, current: Setup, config: Config) -> list[str]:
    """The commands that give the node this budget, this policy and these flags."""
    settings, flags, budget = {}, {}, wanted.limits.budget
    if wanted.model.schedule != current.model.schedule:
        flags = schedule_flags(wanted.model.schedule)
    if budget != current.limits.budget:
        if sets_budget(config.server.args):
            flags[BUDGET_FLAG] = budget // MIB
        else:
            settings["cache.budget"] = exact_size(budget)
    if wanted.policy != current.policy:
        settings["cache.policy"] = wanted.policy
    if flags:
        settings[args_key(config)] = format_value(list(with_flags(config.server.args, flags)))
    return [shlex.join(["ds4ctl", "config", "set", key, value]) for key, value in settings.items()]
