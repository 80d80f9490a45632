"""What `doctor` reports. It reads files only, so it is the same with a daemon or without."""

import time
from dataclasses import dataclass

from ds4ctl.api.findings import ClosedFinding, Finding
from ds4ctl.api.status import Totals
from ds4ctl.build.store import packaged_build
from ds4ctl.config.settings import Config
from ds4ctl.doctor.analyzer import Analyzer, costliest_first
from ds4ctl.doctor.cache_advice import with_simulated_advice
from ds4ctl.doctor.disk_findings import disk_findings
from ds4ctl.doctor.dismissals import read_dismissals, without_dismissed
from ds4ctl.doctor.proxy_checks import proxy_checks
from ds4ctl.doctor.rules.engine import with_card_reading
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.server.card_checks import read_weights_off_card
from ds4ctl.server.launch import LaunchSpec, plan_launch, target_before_launch, uses_proxy
from ds4ctl.server.preflight import Check, cache_failure, run_checks
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.setup import Setup
from ds4ctl.server.state_file import SavedState, build_that_would_run

WINDOW_DAYS = 7
_NEED_SIMULATION = ("early-eviction", "write-volume")
_MOST_EVENTS = 250_000


@dataclass(frozen=True)
class Checkup:
    totals: Totals
    findings: list[Finding]
    checks: list[Check]
    launch: LaunchSpec | None
    """What a start would run now. None before the first build."""
    closed: list[ClosedFinding]
    """Those that were cured or dismissed."""


def check_node(home: Home, config: Config) -> Checkup:
    saved, cache = SavedState.load(home.record), config.cache
    build = build_that_would_run(home, saved)
    is_running = bool(saved.run and ServerProcess.find(saved.run.identity))
    if binary := config.server.packaged_binary:
        build = packaged_build(binary, config.build.backend)
    launch = plan_launch(home, config, build) if build else None
    own_pid = saved.run.identity.pid if saved.run and is_running else None
    checks = run_checks(launch, own_pid) if launch else _checks_before_a_build(config)
    if uses_proxy(config):
        # That check is of the private port, which is chosen anew at each start.
        checks = [check for check in checks if check.name != "port"]
    checks += proxy_checks(config, saved)
    if (failed := saved.trials.failed) and Setup.of(config, failed.build).is_like(failed):
        problem, hint = saved.trials.reason.partition("\n")[0], saved.trials.reason.rpartition("\n")[2]
        checks.append(Check("config", False, f"a change was taken back. {problem}", hint))
    target = launch.cache_target(cache) if launch else target_before_launch(cache)
    analyzer, totals = Analyzer(closes=True), Totals()
    if home.database.exists():
        try:
            with open_ledger(home.database) as history:
                totals = history.totals()
                analyzer.analyze_all(history.stream(time.time() - WINDOW_DAYS * 86400, _MOST_EVENTS))
        except Failed as error:
            checks.append(Check("history", False, error.message, error.hint))
    setup = analyzer.setup.on_node(launch, target, config)
    findings = analyzer.findings(setup=setup)
    if any(finding.id in _NEED_SIMULATION for finding in findings):
        findings = analyzer.findings(setup=with_simulated_advice(setup, home, config))
    if own_pid and saved.launch and saved.run and saved.run.answered:
        findings = with_card_reading(findings, read_weights_off_card(saved.launch, own_pid))
    findings = costliest_first([*findings, *disk_findings(home, target)])
    findings, dismissed = without_dismissed(findings, read_dismissals(home), time.time())
    return Checkup(totals, findings, checks, launch, [*analyzer.closed(setup), *dismissed])


def _checks_before_a_build(config: Config) -> list[Check]:
    model, problem = config.server.model, check_model(config.server.model)
    hint = "Run `ds4ctl config set server.model FILE`."
    checks = [
        Check("build", False, "nothing is built yet", "Run `ds4ctl up`."),
        Check("model", False, problem, hint) if problem else Check("model", True, f"{model} is a whole GGUF"),
    ]
    if failure := cache_failure(config.cache.dir):
        checks.append(Check("cache", False, failure.reason, failure.hint))
    return checks
