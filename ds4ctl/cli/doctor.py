"""`doctor`: what is wrong with this node, what it costs, and what to change."""

import platform

import click

from ds4ctl.build.history import BuildHistory
from ds4ctl.cli.cache_diff import print_miss
from ds4ctl.cli.options import current_home, home_option, json_option, refuse_together
from ds4ctl.cli.output import for_this_home, print_fields, print_json, say
from ds4ctl.cli.report import markdown_option, print_closed, print_findings
from ds4ctl.cli.status import totals_fields
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.control.client import refused_to_daemon
from ds4ctl.doctor.bug_report import as_markdown, code_facts, public_flags
from ds4ctl.doctor.dismissals import dismiss
from ds4ctl.doctor.node_check import WINDOW_DAYS, Checkup, check_node
from ds4ctl.doctor.rules import RULES
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.host.gpu import GpuReader
from ds4ctl.host.system import total_memory
from ds4ctl.queries.recent_misses import explain_recent_misses
from ds4ctl.server.preflight import Check
from ds4ctl.units import format_size

_HEALTHY = f"No findings in the last {WINDOW_DAYS} days."


@click.command()
@click.option(
    "--show-text", is_flag=True, help="Also show where recent prompts parted. This prints prompt text."
)
@click.option(
    "--self-test", is_flag=True, help="Try each call to the system in a temporary home, for a bug report."
)
@click.option("--dismiss", "dismissed_id", metavar="ID", help="Hide a finding, and say when it comes back.")
@click.option("--test-alert", is_flag=True, help="Run alerts.command once, and say whether it worked.")
@markdown_option
@json_option
@home_option
def doctor(
    show_text: bool,
    self_test: bool,
    dismissed_id: str | None,
    test_alert: bool,
    markdown: bool,
    as_json: bool,
) -> None:
    """Check this node, and say why its turns were slow. It needs no daemon.

    \b
    Example:
      ds4ctl doctor
      ds4ctl doctor --markdown > bug.md
      ds4ctl doctor --self-test
      ds4ctl doctor --dismiss slot-stealing
    """
    refuse_together(markdown=markdown, json=as_json)
    refuse_together(markdown=markdown, show_text=show_text)
    others = {"dismiss": dismissed_id is not None, "test_alert": test_alert}
    refuse_together(markdown=markdown, **others)
    refuse_together(self_test=self_test, show_text=show_text, **others)
    if self_test:
        from ds4ctl.cli.self_test import print_self_test

        print_self_test(as_json)
        return
    home = current_home()
    config = load_config(home.config)
    if test_alert:
        _test_alert(home, config, as_json)
        return
    checkup = check_node(home, config)
    if dismissed_id is not None:
        _dismiss(home, checkup, dismissed_id, as_json)
        return
    if refusal := refused_to_daemon(home):
        checkup.checks.append(Check("daemon", False, f"for the daemon, {refusal.reason}", refusal.hint))
    if markdown:
        say(as_markdown(_facts(checkup, config), checkup.findings, _HEALTHY))
        return
    misses = explain_recent_misses(home) if show_text else []
    if as_json:
        document = {"totals": checkup.totals, "findings": checkup.findings, "checks": checkup.checks}
        document["closed"] = checkup.closed
        if show_text:
            document["misses"] = [miss.to_json() for miss in misses]
        print_json(document)
        return
    print_fields(
        [(check.name, for_this_home(_outcome(check))) for check in checkup.checks if _says_something(check)]
    )
    say()
    print_fields(totals_fields(checkup.totals))
    print_findings(checkup.findings, "No finding is open." if checkup.closed else _HEALTHY)
    print_closed(checkup.closed)
    for miss in misses:
        say()
        print_miss(miss)
    if show_text and not misses:
        say("\nNo recent miss left two checkpoints to compare.")


def _test_alert(home: Home, config: Config, as_json: bool) -> None:
    import asyncio

    from ds4ctl.daemon.monitoring.alerts import make_alert, run_alert_command

    if not config.alerts.command:
        raise Failed("No alert command is set.", "Set alerts.command; docs/monitoring.md has recipes.")
    alert = make_alert("test", "This is a test of ds4ctl's alerts.")
    if failure := asyncio.run(run_alert_command(config.alerts.command, home.config.parent, alert)):
        raise Failed(f"alerts.command failed: {failure}", "Correct it in the config, and try again.")
    if as_json:
        print_json(alert)
    else:
        say("alerts.command took a test alert, and ended with exit code 0.")


def _dismiss(home: Home, checkup: Checkup, finding_id: str, as_json: bool) -> None:
    open_ids = [finding.id for finding in checkup.findings]
    # The daemon looks at a shorter time, so it may show a finding that is not open here.
    known = {*open_ids, *(each.id for each in checkup.closed), *(each.id for each in RULES)}
    if finding_id not in known:
        hint = f"The open ones are: {', '.join(open_ids)}." if open_ids else "No finding is open."
        raise BadInput(f"There is no finding {finding_id!r} to dismiss.", hint)
    when = dismiss(home, finding_id)
    if as_json:
        print_json({"dismissed": finding_id, "comes_back": when})
    else:
        say(f"Dismissed {finding_id}. {when}")


def _says_something(check: Check) -> bool:
    """Most nodes never meet these troubles, so their absence is no news."""
    return check.warning or not check.ok or check.name not in ("family", "pi-ds4", "lock")


def _outcome(check: Check) -> str:
    if check.warning:
        return f"warning: {check.detail}"
    return f"ok: {check.detail}" if check.ok else f"FAILED: {check.detail}\n{check.hint}".strip()


def _facts(checkup: Checkup, config: Config) -> list[tuple[str, str | None]]:
    launch = checkup.launch
    gpus = [gpu.name or gpu.vendor for gpu in GpuReader().read(None)]
    machine = f"{platform.system()} {platform.machine()}, {format_size(total_memory())} of memory"
    return [
        ("Commit", launch.build.commit if launch else None),
        *(code_facts(launch.build, BuildHistory.read(current_home().build_history)) if launch else ()),
        ("Backend", launch.build.backend if launch else None),
        ("Flags", public_flags(launch.args if launch else config.server.args)),
        ("Cache", f"policy {config.cache.policy}, budget {format_size(config.cache.budget)}"),
        ("Hardware", ", ".join([machine, *gpus])),
        ("Failed checks", ", ".join(check.name for check in checkup.checks if not check.ok) or "none"),
        *totals_fields(checkup.totals),
    ]
