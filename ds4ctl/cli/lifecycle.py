"""Starting and stopping the daemon and the server, and ending a request."""

import os
from contextlib import suppress

import click

from ds4ctl.api.status import DaemonStatus
from ds4ctl.build.store import describe_source
from ds4ctl.cli.checkpoint_warning import warn_of_lost_checkpoints
from ds4ctl.cli.options import current_home, home_flag, home_option, json_option, refuse_together, yes_option
from ds4ctl.cli.output import note, print_json, say
from ds4ctl.cli.pin_variables import ignored_variables
from ds4ctl.cli.status import remote_access
from ds4ctl.config.load import load_config
from ds4ctl.control.client import call
from ds4ctl.control.messages import (
    CancelRequest,
    Detach,
    Down,
    GetStatus,
    Ping,
    Restart,
    SaveAndStop,
    Start,
    Stop,
)
from ds4ctl.control.protocol import UPGRADE_HINT
from ds4ctl.control.spawn import await_exit, find_daemon, start_daemon
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.server.last_good_config import config_for_start
from ds4ctl.server.state_file import SavedState
from ds4ctl.service.install import find_service, replace_daemon, start_service
from ds4ctl.service.manager import NoManager, Service
from ds4ctl.units import counted


@click.command()
@yes_option
@json_option
@home_option
def up(yes: bool, as_json: bool) -> None:
    """Start the daemon in the background, and wait until the server answers.

    The first time, this clones and builds ds4. Ctrl-C ends only the waiting.
    If a service is installed, it starts that.

    \b
    Example:
      ds4ctl up
    """
    home = current_home()
    status = bring_up(home, yes)
    _show(status, as_json)
    if status.server.url and not as_json:
        say(f"To connect: `ds4ctl{home_flag(home)} launch claude`, or codex, opencode or pi.")
        say(f"Other clients use {status.server.url}/v1, without /v1 for Anthropic's API.")
        if status.proxy and status.proxy.key_file:
            say(f"They need the key in {status.proxy.key_file}.")
        if remote := remote_access(status):
            say(f"From another machine: {remote}")


def bring_up(home: Home, yes: bool = False) -> DaemonStatus:
    if find_daemon(home):
        return call(home, Start(yes=yes), note)
    warn_of_lost_checkpoints(home)
    _start_daemon(home)
    return call(home, Start(retry=False, yes=yes), note)


def _reachable_service(home: Home) -> Service | None:
    """A user's service on a Mac has no manager until somebody logs in at the screen."""
    if not (service := find_service(home)):
        return None
    try:
        service.status()
    except NoManager as error:
        note(
            f"Warning: {error.message} The daemon runs without its service, so nothing restarts it. For one "
            "that needs no login, run `ds4ctl service uninstall`, then `ds4ctl service install --system`."
        )
        return None
    return service


def _start_daemon(home: Home) -> None:
    # A bad config is reported here, before a service retries it for ever.
    config_for_start(home, is_attended=True)
    if service := _reachable_service(home):
        note(f"Starting {service.name}, with the environment that `ds4ctl service install` gave it.")
        start_service(service)
    else:
        start_daemon(home)


@click.command()
@home_option
def down() -> None:
    """Stop the server, letting it save its conversation, and then the daemon.

    An installed service is stopped too, until `up` or the next boot.

    \b
    Example:
      ds4ctl down
    """
    home = current_home()
    stopped = stop_both(home, find_service(home))
    say("The server and the daemon have stopped." if stopped else "Nothing is running.")


def stop_both(home: Home, service: Service | None) -> bool:
    """Whether anything was running. A daemon started by hand may be there beside an installed service."""
    stopped = service is not None and _stop_service(service)
    if pid := find_daemon(home):
        try:
            call(home, Down(), note)
        except Failed as error:
            if error.hint != UPGRADE_HINT:
                raise
            # A daemon of another version leaves its server to this one.
            call(home, Detach())
            await_exit(home, pid)
            stop_orphan(home)
        await_exit(home, pid)
        return True
    return stop_orphan(home) or stopped


def _stop_service(service: Service) -> bool:
    try:
        if not service.status().active:
            return False
    except NoManager as error:
        note(f"Warning: {error.message} If {service.name} is active, it will start the daemon again.")
        return False
    note(f"Stopping {service.name}, which waits for the server to save its conversation.")
    if service.cuts_stops_short:
        # If no daemon can do this, the manager's SIGTERM stops the server.
        with suppress(Failed):
            call(service.home, SaveAndStop(), note)
    service.stop()
    return True


def stop_orphan(home: Home) -> bool:
    """Stop a server or a proxy that a killed daemon left running. Returns whether there was one."""
    from ds4ctl.daemon.main import run_daemon

    saved = SavedState.load(home.record)
    if saved.problem:
        raise Failed(saved.problem, "If ds4-server is still running, send it one SIGTERM yourself.")
    if not (saved.run or saved.proxy.identities):
        return False
    run_daemon(home, log_to_stderr=True, only_stop=True)
    return True


@click.command()
@yes_option
@json_option
@home_option
def start(yes: bool, as_json: bool) -> None:
    """Start the server under a running daemon, and wait until it answers.

    \b
    Example:
      ds4ctl start
    """
    _show(call(current_home(), Start(yes=yes), note), as_json)


@click.command()
@click.option("--when-idle", is_flag=True, help="Let open requests finish first.")
@click.option("-y", "--yes", is_flag=True, help="Cut open replies without asking.")
@json_option
@home_option
def stop(when_idle: bool, yes: bool, as_json: bool) -> None:
    """Stop the server. It stays stopped until `start` or `up`.

    On a terminal, it asks before it cuts a reply.

    \b
    Example:
      ds4ctl stop --when-idle
    """
    home = current_home()
    if not (when_idle or yes) and os.isatty(0) and os.isatty(2):
        _confirm_cutting_replies(home)
    _show(call(home, Stop(when_idle), note), as_json)


def _confirm_cutting_replies(home: Home) -> None:
    if not (requests := call(home, GetStatus()).requests):
        return
    if not click.confirm(f"This cuts {counted(len(requests), 'open request')}. Stop now?", err=True):
        raise Failed("The server keeps running.", "`ds4ctl stop --when-idle` lets open requests finish.")


@click.command()
@click.option(
    "--daemon", "daemon_alone", is_flag=True, help="Restart the daemon and keep the server running."
)
@click.option("--now", is_flag=True, help="Cut open replies.")
@click.option("--when-idle", is_flag=True, help="Let open requests finish first. This is the default.")
@yes_option
@json_option
@home_option
def restart(daemon_alone: bool, now: bool, when_idle: bool, yes: bool, as_json: bool) -> None:
    """Restart the server, with the current config. Open requests finish first.

    \b
    Example:
      ds4ctl restart
      ds4ctl restart --daemon    # after upgrading ds4ctl
    """
    home = current_home()
    refuse_together(daemon=daemon_alone, now=now, when_idle=when_idle)
    if not daemon_alone and (refusal := ignored_variables(home)):
        raise refusal
    try:
        _show(_restart_daemon(home) if daemon_alone else call(home, Restart(yes, now), note), as_json)
    except KeyboardInterrupt:
        if not (now or daemon_alone):
            note("The server still restarts once it is idle. `ds4ctl restart --now` does not wait.")
        raise


def _restart_daemon(home: Home) -> DaemonStatus:
    pid = call(home, Ping())
    # A config that the next daemon would refuse must not end the daemon that runs.
    load_config(home.config)
    run = SavedState.load(home.record).run
    was_serving = run and run.answered and not run.stopping
    if service := _reachable_service(home):
        replace_daemon(service, pid)
    else:
        call(home, Detach())
        await_exit(home, pid)
        start_daemon(home)
    return call(home, Start(retry=False), note) if was_serving else call(home, GetStatus())


@click.command()
@click.option("--quiet", is_flag=True, help="Log only to logs/daemon.log, not to stderr as well.")
@home_option
def daemon(quiet: bool) -> None:
    """Run the daemon in the foreground.

    SIGTERM or Ctrl-C stops the server too. SIGHUP reloads the config.

    \b
    Example:
      ds4ctl daemon
    """
    from ds4ctl.daemon.main import run_daemon

    run_daemon(current_home(), log_to_stderr=not quiet)


def _show(status: DaemonStatus, as_json: bool) -> None:
    said: list[str] = []
    for warning in filter(None, (status.pin.reason, ignored_variables(current_home()), *status.warnings)):
        # A failed build is the pin's reason, and for a moment also why the config is not in force.
        if not any(earlier in str(warning) for earlier in said):
            said.append(str(warning))
            note(f"Warning: {warning}")
    for finding in status.findings:
        if finding.id == "weights-off-gpu":
            note(f"Warning ({finding.id}): {finding.summary} {finding.remedy}")
    server = status.server
    if server.pending:
        note(f"Pending until the server is idle: {', '.join(server.pending)}.")
    if as_json:
        print_json(status)
    elif server.state == "serving":
        pin = status.pin
        build = pin.binary if pin.mode == "packaged" else "a dev tree"
        if server.commit:
            build = describe_source(server.commit, pin.patches, pin.edits)
        where = f"at {server.url}" if server.url else "as a worker"
        say(f"Serving {build} {where} (pid {server.pid}).")
    elif server.reason.startswith(server.state):
        say(f"The server is {server.state}.")
    else:
        say(f"The server is {server.state}: {server.reason}.")


@click.command()
@click.argument("request_id", metavar="ID")
@home_option
def cancel(request_id: str) -> None:
    """End a request that waits or runs. Its client gets an error, and is told not to retry.

    `status` shows each request's ID.

    \b
    Example:
      ds4ctl cancel 3f9a61c07b2e
    """
    client = call(current_home(), CancelRequest(request_id.strip().lower()))
    say(f"Cancelled the request from {client or 'a client with no name'}.")
