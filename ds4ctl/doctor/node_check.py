"""The `doctor` document. It reads files only, so it is the same with a daemon or without."""

import time
from dataclasses import asdict, dataclass

from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import BuildStore
from ds4ctl.cache.ledger.events import Totals
from ds4ctl.cache.ledger.reader import open_ledger
from ds4ctl.config.settings import Config
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.finding import Finding, costliest_first
from ds4ctl.doctor.node_findings import node_setup, upkeep_findings
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.server.launch import LaunchSpec, plan_launch, target_before_launch
from ds4ctl.server.preflight import Check, cache_obstacle, run_checks
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.state_file import SavedState

WINDOW_DAYS = 7
_MOST_EVENTS = 250_000


@dataclass(frozen=True)
class Checkup:
    totals: dict[str, int]
    findings: list[Finding]
    checks: list[Check]
    launch: LaunchSpec | None
    """What a start would run now. None before the first build."""


def check_node(home: Home, config: Config) -> Checkup:
    record, cache = SavedState.load(home.record), config.cache
    build = record.launch.build if record.launch else None
    is_running = bool(record.run and ServerProcess.find(record.run.identity))
    if not is_running:
        builds = BuildStore(home.builds)
        build = (
            builds.get(BuildHistory.read(home.build_history).current or "")
            or build
            or next(iter(builds.all()), None)
        )
    launch = plan_launch(home, config, build) if build else None
    own_pid = record.run.identity.pid if record.run and is_running else None
    checks = run_checks(launch, own_pid) if launch else _checks_before_a_build(config)
    scope = launch.scope(cache) if launch else target_before_launch(cache)
    analyzer, totals = Analyzer(), asdict(Totals())
    if home.database.exists():
        try:
            with open_ledger(home.database) as history:
                totals |= (history.state("chronicle") or {}).get("totals", {})
                analyzer.fold(history.stream(time.time() - WINDOW_DAYS * 86400, _MOST_EVENTS))
        except Failed as error:
            checks.append(Check("history", False, error.message, error.hint))
    findings = analyzer.findings(setup=node_setup(analyzer.setup, launch, scope))
    return Checkup(totals, costliest_first([*findings, *upkeep_findings(home, scope)]), checks, launch)


def _checks_before_a_build(config: Config) -> list[Check]:
    model, problem = config.server.model, check_model(config.server.model)
    hint = "Run `ds4ctl config set server.model FILE`."
    checks = [
        Check("build", False, "nothing is built yet", "Run `ds4ctl up`."),
        Check("model", False, problem, hint) if problem else Check("model", True, f"{model} is a whole GGUF"),
    ]
    if failure := cache_obstacle(config.cache.dir):
        checks.append(Check("cache", False, failure.reason, failure.hint))
    return checks
