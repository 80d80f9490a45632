"""The entry point: finds the command, and turns errors into messages and exit codes."""

import os
import sys
from importlib import import_module

import click

from ds4ctl import __version__
from ds4ctl.cli.options import home_option, node_option
from ds4ctl.errors import Failed
from ds4ctl.text import plain

# Command to module, in the order of --help. Loading on demand keeps `status` quick.
_MODULES = {
    "init": "init",
    "up": "lifecycle",
    "down": "lifecycle",
    "status": "status",
    "tui": "dashboard",
    "start": "lifecycle",
    "stop": "lifecycle",
    "restart": "lifecycle",
    "daemon": "lifecycle",
    "service": "service",
    "logs": "history",
    "events": "history",
    "report": "report",
    "doctor": "doctor",
    "profile": "profile",
    "cache": "cache",
    "prompt": "prompt",
    "route": "route",
    "gateway": "gateway",
    "warmth": "route",
    "pin": "pinning",
    "update": "pinning",
    "rollback": "pinning",
    "build": "pinning",
    "builds": "pinning",
    "fleet": "fleet",
    "config": "config",
    "demo": "demo",
}
_FOR_ANY_NODE = (
    *("up", "down", "start", "stop", "restart"),
    *("status", "tui", "logs", "events", "doctor", "profile", "cache", "config"),
    *("pin", "update", "rollback", "build", "builds"),
)
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"ds4ctl.cli.{_MODULES[cmd_name]}"), cmd_name)
        if cmd_name in _FOR_ANY_NODE:
            _offer_node(command)
        return command


def _offer_node(command: click.Command) -> None:
    if not any(parameter.name == "node" for parameter in command.params):
        node_option(command)
        for inner in getattr(command, "commands", {}).values():
            _offer_node(inner)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ds4ctl")
@home_option
@node_option
def cli() -> None:
    """Pin, build, supervise and watch ds4-server.

    \b
    Example:
      ds4ctl init --model ~/models/ds4flash.gguf && ds4ctl up
      ds4ctl tui
    """


def _run() -> int | None:
    if os.environ.pop("DS4CTL_RELAYED", None):
        from ds4ctl.cli.relay import interrupt_on_hangup

        interrupt_on_hangup()
    if any(word.partition("=")[0] == "--node" for word in sys.argv):
        from ds4ctl.cli.relay import relay

        if (relayed := relay(sys.argv[1:], _FOR_ANY_NODE)) is not None:
            return relayed
    code: int | None = cli.main(prog_name="ds4ctl", standalone_mode=False)
    return code


def main() -> None:
    try:
        code = _run()
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        code = _INTERRUPTED
    except Failed as error:
        click.echo(f"Error: {plain(str(error))}", err=True)
        code = error.exit_code
    except BrokenPipeError:
        # The reader has seen enough, as with `| head`. Spare Python's last flush the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 0
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        click.echo(plain(f"Error: {where}{error.strerror or error}."), err=True)
        code = Failed.exit_code
    sys.exit(code)
