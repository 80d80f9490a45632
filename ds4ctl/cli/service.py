"""Running the daemon as a systemd or launchd service."""

import os

import click

from ds4ctl.cli.lifecycle import stop_both, stop_orphan
from ds4ctl.cli.options import current_home, home_option
from ds4ctl.cli.output import advise, note, say
from ds4ctl.control.client import refused_to_daemon
from ds4ctl.control.spawn import find_daemon
from ds4ctl.errors import Failed
from ds4ctl.service.install import KINDS, choose_service, find_service, install_service, service_text
from ds4ctl.service.systemd import is_stopped_within, pause_after

kind_option = click.option(
    "--kind", type=click.Choice(list(KINDS)), help="The manager (default: launchd on macOS, else systemd)."
)
system_option = click.option(
    "--system", is_flag=True, help="A system service: it starts at boot, and runs as you."
)


@click.group()
@home_option
def service() -> None:
    """Run the daemon as a systemd or launchd service.

    \b
    Example:
      ds4ctl service install
    """


@service.command()
@kind_option
@system_option
@home_option
def install(kind: str | None, system: bool) -> None:
    """Install the service and start it. A running server is taken over, not restarted.

    Run it again to give the service this shell's PATH and DS4_* variables.

    \b
    Example:
      ds4ctl service install
      ds4ctl service install --system    # calls sudo itself
    """
    chosen = choose_service(current_home(), kind, system)
    changed = install_service(chosen)
    say(f"Installed {chosen.file}." if changed else f"{chosen.file} is up to date.")
    advise(f"The daemon runs as {chosen.name}. `ds4ctl up` waits until the server answers.")
    if advice := chosen.advice():
        note(advice)
    if refusal := refused_to_daemon(chosen.home):
        raise Failed(f"The service cannot start the server: {refusal.reason}.", refusal.hint)


@service.command()
@kind_option
@system_option
@home_option
def uninstall(kind: str | None, system: bool) -> None:
    """Stop the server and the daemon, and remove the service. The home is kept.

    Without options, it removes whichever service this home has.

    \b
    Example:
      ds4ctl service uninstall
    """
    home = current_home()
    found = find_service(home)
    if not found or kind not in (None, found.kind) or (system and not found.system):
        say(f"No such service is installed for {home.state}.")
        return
    stop_both(home, found)
    found.unregister()
    advise(f"Removed {found.file}. Nothing is running; `ds4ctl up` starts the node without a service.")


@service.command("print")
@kind_option
@system_option
@home_option
def print_file(kind: str | None, system: bool) -> None:
    """Print the file that `install` would write. Either kind works on any system.

    \b
    Example:
      ds4ctl service print --kind launchd
    """
    click.echo(service_text(choose_service(current_home(), kind, system)).encode(), nl=False)


@service.command("after-exit", hidden=True)
@system_option
@click.argument("unit")
@home_option
def after_exit(system: bool, unit: str) -> None:
    """The unit runs this after each daemon. Installed units name it, so it must keep working.

    \b
    Example:
      ds4ctl service after-exit ds4ctl.service
    """
    home = current_home()
    if not is_stopped_within(pause_after(os.environ), unit, system):
        # A stop would go unseen until the next daemon starts, so this exits without Python's clean-up.
        os._exit(0)
    if not find_daemon(home):
        stop_orphan(home)
