"""What `doctor` reports. It reads files only, so it is the same with a daemon or without."""

import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.api.findings import ClosedFinding, Finding
from ds4ctl.api.status import Totals
from ds4ctl.build.store import packaged_build
from ds4ctl.config.settings import Config
from ds4ctl.doctor.analyzer import Analyzer, costliest_first
from ds4ctl.doctor.cache_advice import with_simulated_advice
from ds4ctl.doctor.disk_findings import disk_findings
from ds4ctl.doctor.dismissals import read_dismissals, without_dismissed
from ds4ctl.doctor.rules.engine import with_card_reading
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.proxy.keys import read_key
from ds4ctl.server.addresses import exposure_warning, public_address
from ds4ctl.server.card_checks import read_weights_off_card
from ds4ctl.server.launch import LaunchSpec, configured_flags, plan_launch, target_before_launch, uses_proxy
from ds4ctl.server.preflight import Check, cache_failure, port_failure, run_checks
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.setup import Setup
from ds4ctl.server.state_file import SavedState, build_that_would_run

WINDOW_DAYS = 7
_NEED_SIMULATION = ("early-eviction", "write-volume")
_MOST_EVENTS = 250_000
_OFF = (
    "off, so web pages can use the node, and clients lose their turn during a restart or an update. "
    "`ds4ctl config unset proxy.enabled` turns it on."
)
_NOT_YET = "not in front of the running server, so web pages can use it. `ds4ctl restart` puts it there."
_KEY_UNCHECKED = "the running server has no proxy in front of it, so it answers without the key"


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


def proxy_checks(config: Config, saved: SavedState) -> list[Check]:
    """They tell of what runs, and of the config only where nothing does."""
    if configured_flags(config, Path()).is_worker:
        return []
    running = saved.launch if saved.run and ServerProcess.find(saved.run.identity) else None
    bare = running.flags if running and not running.is_proxied else None
    checks = [Check("proxy", True, _OFF)]
    if uses_proxy(config):
        state = _NOT_YET if bare else "on, so requests wait for the server"
        checks = [_port_check(config, saved), Check("proxy", True, state, warning=bool(bare))]
    if path := config.proxy.api_key_file:
        if bare:
            return [*checks, Check("key", False, _KEY_UNCHECKED, "Run `ds4ctl up`, which restarts it.")]
        try:
            read_key(path)
            checks.append(_shared_key_check(path) or Check("key", True, f"requests need the key in {path}"))
        except BadInput as error:
            checks.append(Check("key", False, error.message, error.hint))
    elif warning := exposure_warning((bare.host, bare.port) if bare else public_address(config)):
        checks.append(Check("key", True, warning, warning=True))
    return checks


def _shared_key_check(path: Path) -> Check | None:
    """The key file is the operator's own, so ds4ctl does not change its mode."""
    if not path.stat().st_mode & 0o066:
        return None
    remedy = f"Run `chmod 600 {shlex.quote(str(path))}`."
    return Check("key", True, f"other users can read or change the key in {path}. {remedy}", warning=True)


def _own_ports(saved: SavedState) -> set[int]:
    """The ports that this node's running proxy and server hold."""
    proxy, ports = saved.proxy, set()
    if proxy.current and proxy.address and ServerProcess.find(proxy.current):
        ports.add(proxy.address[1])
    if saved.run and saved.launch and ServerProcess.find(saved.run.identity):
        ports.add(saved.launch.flags.port)
    return ports


def _port_check(config: Config, saved: SavedState) -> Check:
    host, port = public_address(config)
    if failure := port_failure(host, port, only_address=port in _own_ports(saved)):
        return Check("port", False, failure.reason, failure.hint)
    return Check("port", True, f"no other program listens on port {port}")
