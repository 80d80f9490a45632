"""Tries other settings on a node's own history, for `cache simulate` and `doctor`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.simulation.simulator import Outcome, ServerModel, simulate
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.ds4.save_schedule import SaveSchedule
from ds4ctl.units import GIB

BUDGETS = tuple(size * GIB for size in (4, 8, 16, 32, 64))
_GOOD_ENOUGH = 1.1


@dataclass(frozen=True)
class Setup:
    """All the settings that a simulation depends on."""

    policy: str
    limits: Limits
    model: ServerModel

    def with_budget(self, budget: int) -> "Setup":
        return replace(self, limits=replace(self.limits, budget=budget))

    def with_schedule(self, schedule: SaveSchedule) -> "Setup":
        return replace(self, model=replace(self.model, schedule=schedule))

    def unlimited(self) -> "Setup":
        return Setup("unlimited", Limits(0), self.model)


class Trials:
    """Simulates one workload under any number of setups, each only once."""

    def __init__(self, turns: list[WorkloadRequest]) -> None:
        self.turns = turns
        self._outcomes: dict[Setup, Outcome] = {}

    def outcome(self, setup: Setup) -> Outcome:
        if setup.policy == "unlimited":
            setup = setup.unlimited()
        if setup not in self._outcomes:
            self._outcomes[setup] = simulate(self.turns, setup.policy, setup.limits, model=setup.model)
        return self._outcomes[setup]

    def enough_budget(self, setup: Setup, budgets: Iterable[int]) -> int | None:
        """The smallest of the budgets that comes within a tenth of an unlimited cache."""
        most = self.outcome(setup.unlimited()).prefilled_tokens * _GOOD_ENOUGH
        fitting = (
            size for size in sorted(budgets) if self.outcome(setup.with_budget(size)).prefilled_tokens <= most
        )
        return next(fitting, None)

    def advised_budget(self, setup: Setup, budgets: Iterable[int]) -> int:
        """The setup's own budget, unless it is too small and a larger one of these prefills less."""
        current = setup.limits.budget
        larger = [current, *(size for size in budgets if size > current)]
        return self.enough_budget(setup, larger) or min(
            sorted(larger), key=lambda size: self.outcome(setup.with_budget(size)).prefilled_tokens
        )
