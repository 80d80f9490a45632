"""The list of commands. Each is loaded on demand, which keeps `status`, `--help` and completion quick."""

import os
from importlib import import_module

import click
from click.shell_completion import CompletionItem

from ds4ctl import __version__
from ds4ctl.cli.options import home_option, node_option
from ds4ctl.cli.output import for_this_home
from ds4ctl.errors import Failed, from_exit_code

# Each command's module and its line in --help, under their headings.
GROUPS = {
    "Set up": {
        "init": ("init", "Write a commented config for this machine"),
        "model": ("model", "List, download and delete models"),
        "config": ("config", "Show, check and change the settings"),
        "service": ("service", "Start at boot, under systemd or launchd"),
        "completion": ("completion", "Print the completion script for bash, zsh or fish"),
        "demo": ("demo", "Try it on a simulated server, with no model or GPU"),
    },
    "Run": {
        "up": ("lifecycle", "Start the daemon, and wait until the server answers"),
        "launch": ("launch", "Run claude, codex, opencode or pi against this node"),
        "down": ("lifecycle", "Stop the server and the daemon"),
        "start": ("lifecycle", "Start the server alone"),
        "stop": ("lifecycle", "Stop the server alone"),
        "restart": ("lifecycle", "Restart the server, or the daemon alone"),
        "cancel": ("lifecycle", "End a request that waits or runs"),
        "use": ("use", "List the presets, or switch to one"),
        "daemon": ("lifecycle", "Run the daemon in the foreground"),
    },
    "Watch": {
        "status": ("status", "Show the server's state, and who runs and who waits"),
        "usage": ("usage", "Show who used it, and where the time and the disk went"),
        "tui": ("dashboard", "Open the live dashboard"),
        "logs": ("logs", "Show the server's log"),
        "events": ("events", "Show requests, evictions, restarts and alerts"),
    },
    "Diagnose": {
        "doctor": ("doctor", "Check this node, and say why its turns were slow"),
        "report": ("report", "Say why turns were slow, from any server's log"),
        "cache": ("cache", "List, check, prune and simulate the disk KV cache"),
        "prompt": ("prompt", "Count, check and trim prompts"),
        "profile": ("profile", "Measure the daemon's own CPU and memory"),
    },
    "Update ds4": {
        "pin": ("update", "Show the pin, or pin a commit, branch, tag or PR"),
        "patch": ("patch", "Carry pull requests and other patches on the pin"),
        "update": ("update", "Build the newest commit and switch to it"),
        "rollback": ("update", "Go back to the previous build"),
        "build": ("update", "Build the pin, or rebuild a dev tree"),
        "builds": ("update", "List the kept builds and their speeds"),
        "bench": ("bench", "Measure the speed, or compare two builds or presets"),
    },
    "Several nodes": {
        "fleet": ("fleet", "Show or update every node"),
        "route": ("route", "Rank the nodes for a request"),
        "gateway": ("route", "Print an HAProxy config that picks the warmest node"),
    },
}
SUMMARIES = {name: summary for group in GROUPS.values() for name, (_, summary) in group.items()}
_MODULES = {name: module for group in GROUPS.values() for name, (module, _) in group.items()}
_MODULES["warmth"] = "route"
_FOR_ANY_NODE = (
    *("up", "down", "start", "stop", "restart", "use", "cancel"),
    *("status", "usage", "tui", "logs", "events", "doctor", "profile", "cache", "config"),
    *("pin", "patch", "update", "rollback", "build", "builds", "bench"),
)
# What people bring from other tools, which no measure of spelling would match.
_OTHER_WORDS = {
    "dashboard": "tui",
    "top": "tui",
    "ps": "status",
    "tail": "logs",
    "du": "usage",
    "run": "up",
    "serve": "up",
    "ls": "cache ls",
    "prune": "cache prune",
    "set": "config set",
    "reload": "config reload",
    "install": "service install",
    "uninstall": "service uninstall",
    "nodes": "fleet",
    "pull": "model pull",
    "models": "model ls",
    "help": "--help",
    "version": "--version",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUMMARIES)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """click's own would load every command for its summary."""
        names = [name for name in SUMMARIES if name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [CompletionItem(name, help=SUMMARIES[name]) for name in names] + options

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(import_module(f"ds4ctl.cli.{_MODULES[cmd_name]}"), cmd_name)
        if cmd_name in _FOR_ANY_NODE:
            _offer_node(command)
        for inner in getattr(command, "commands", {}).values():
            # Or click cuts a summary short where it could wrap it.
            inner.short_help = inner.get_short_help_str(limit=200)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-"):
            ctx.fail(f"No such command {args[0][:80]!r}.{_suggestion(args[0][:80].lower())}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, SUMMARIES))
        for heading, group in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), SUMMARIES[name]) for name in group])


def _suggestion(word: str) -> str:
    from difflib import get_close_matches

    if word == "upgrade":
        return (
            " `ds4ctl update` moves ds4 to a newer commit. To upgrade ds4ctl itself, install its new version"
            " as you did this one, and run `ds4ctl restart --daemon`."
        )
    likely = [_OTHER_WORDS[word]] if word in _OTHER_WORDS else get_close_matches(word, SUMMARIES, n=1)
    return f" Did you mean `ds4ctl {likely[0]}`?" if likely else ""


def _offer_node(command: click.Command) -> None:
    if not any(parameter.name == "node" for parameter in command.params):
        node_option(command)
        for inner in getattr(command, "commands", {}).values():
            _offer_node(inner)


@click.group(
    "ds4ctl",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="`ds4ctl COMMAND --help` has each command's options and an example.",
)
@click.version_option(__version__, prog_name="ds4ctl")
@home_option
@node_option
def cli() -> None:
    """Pin, build, supervise and watch ds4-server.

    \b
    Example:
      ds4ctl init && ds4ctl up && ds4ctl launch claude
      ds4ctl tui
    """


def dispatch(arguments: list[str]) -> int:
    """Run a command line, here or on the node that it names, and return its exit code."""
    # Installed completion scripts call this, so it must keep working.
    if arguments[:1] == ["__complete"]:
        from ds4ctl.cli.completion import print_candidates

        print_candidates(arguments[1:])
        return 0
    if os.environ.pop("DS4CTL_RELAYED", None):
        from ds4ctl.cli.remote import interrupt_on_hangup

        interrupt_on_hangup()
    if any(word.partition("=")[0] == "--node" for word in arguments):
        from ds4ctl.cli.remote import relay

        if (relayed := relay(arguments, _FOR_ANY_NODE)) is not None:
            return relayed
    # Not cli.main(), which would turn `| head` into exit code 1.
    try:
        with cli.make_context("ds4ctl", arguments) as context:
            try:
                code: int | None = cli.invoke(context)
            except Failed as error:
                # The error is printed after the context has closed, and only the context knows the home.
                message, hint = for_this_home(error.message), for_this_home(error.hint)
                raise from_exit_code(error.exit_code, message, hint) from error
    except click.exceptions.Exit as done:
        return done.exit_code
    return code or 0
