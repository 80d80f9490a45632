"""`ds4ctl launch`: run a coding agent against this node."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import click

from ds4ctl.api.status import ServerInfo
from ds4ctl.cli import completers
from ds4ctl.cli.lifecycle import bring_up
from ds4ctl.cli.options import current_home, home_option
from ds4ctl.cli.output import note, say
from ds4ctl.clients.invocation import PLACEHOLDER_KEY, Endpoint, check_arguments, plan_invocation
from ds4ctl.clients.table import CLIENTS, Client
from ds4ctl.config.settings import Config
from ds4ctl.control.client import call, is_running
from ds4ctl.control.messages import GetStatus
from ds4ctl.ds4.families import all_families
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.errors import BadInput, Failed
from ds4ctl.privacy import write_as_before
from ds4ctl.proxy.keys import read_key
from ds4ctl.server.last_good_config import config_for_start
from ds4ctl.server.launch import configured_flags, uses_proxy
from ds4ctl.server.presets import require_preset


# With -h as a flag, a client's own -ph would be read as a request for this help.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("name", metavar="CLIENT", type=click.Choice(list(CLIENTS)))
@click.argument("args", metavar="[-- ARGS]", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--print", "only_print", is_flag=True, help="Print the same as shell commands, and run nothing."
)
@click.option(
    "--preset",
    metavar="NAME",
    shell_complete=completers.presets,
    help="Ask for this preset in every request.",
)
@home_option
def launch(name: str, args: tuple[str, ...], only_print: bool, preset: str | None) -> None:
    """Run claude, codex, opencode or pi against this node.

    It starts the node if need be, and edits none of the client's files. Other arguments go to the client, as
    does all that follows --. The exit code is the client's.

    \b
    Example:
      ds4ctl launch claude
      ds4ctl launch codex -- exec "Explain this repository"
      ds4ctl launch opencode --print
      ds4ctl launch pi --preset qwen
    """
    home, client = current_home(), CLIENTS[name]
    check_arguments(client, args)
    config, _ = config_for_start(home)
    status = call(home, GetStatus()) if is_running(home) else None
    server = status.server if status else None
    if preset is not None:
        config = require_preset(config, preset)
        if not uses_proxy(config) or (status and status.server.pid and not status.proxy):
            raise BadInput(
                "Only the proxy can load the preset that a request names, and none runs.",
                "Run `ds4ctl config set proxy.enabled true`, or switch with `ds4ctl use`.",
            )
    if only_print:
        endpoint = _endpoint(client, config, server, home.state, preset)
        # Only the variables that decide where prompts go count, so that all the settings are printed.
        routes = {
            name: value
            for name, value in os.environ.items()
            if name.upper().endswith(("_PROXY", "_CONFIG_DIR")) or client.unsets(name)
        }
        say(plan_invocation(client, endpoint, args, routes).as_shell())
        return
    if not (program := shutil.which(client.name)):
        raise Failed(
            f"{client.title} is not installed: there is no `{client.name}` on PATH.",
            f"Install it with `npm install -g {client.package}`.",
        )
    key = read_key(file) if (file := config.proxy.api_key_file) else PLACEHOLDER_KEY
    if not server or server.state not in ("serving", "sleeping"):
        server = bring_up(home).server
    invocation = plan_invocation(
        client, _endpoint(client, config, server, home.state, preset), args, os.environ
    )
    # Python ignores these signals, and the client and its tools would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    write_as_before()
    try:
        os.execve(program, invocation.command, invocation.environment(os.environ, key))
    except OSError as error:
        hint = f"Install it again with `npm install -g {client.package}`."
        raise Failed(f"Cannot run {program}: {error.strerror}.", hint) from None


def _endpoint(
    client: Client, config: Config, server: ServerInfo | None, folder: Path, preset: str | None
) -> Endpoint:
    """What runs counts, since the config may have been edited since its start."""
    flags = configured_flags(config, folder)
    url, model, ctx = flags.url, flags.model, flags.ctx
    if server:
        url = server.url
    if server and not preset:
        ctx = server.ctx or ctx
        model = Path(server.model.path) if server.model else model
    if not url:
        raise BadInput(
            "This node is a worker, which takes no requests.", "Run the client on the coordinator."
        )
    if ctx < 2 * client.first_prompt_tokens:
        setting = f"presets.{config.server.preset}.ctx" if config.server.preset else "server.ctx"
        note(
            f"Warning: {client.title} opens with about {client.first_prompt_tokens:,} tokens, and the "
            f"context is {ctx:,}. Raise {setting}, or use a client with a shorter prompt."
        )
    return Endpoint(
        url, preset or _api_name(model), ctx, config.proxy.hold_seconds, config.proxy.api_key_file
    )


def _api_name(model: Path) -> str:
    """The server answers to any name, so a model that ds4ctl does not know gets that of ds4's first."""
    family = all_families()[0]
    with suppress(BadInput):
        file = inspect_model(model)
        if file.variant:
            return file.variant.api_name
        family = file.family or family
    return family.variants[0].api_name
