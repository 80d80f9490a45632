"""`ds4ctl launch`: run a coding agent against this node, or against one on another machine."""

import os
import re
import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

import click

from ds4ctl.cli import completers
from ds4ctl.cli.lifecycle import bring_up
from ds4ctl.cli.options import current_home, home_option
from ds4ctl.cli.output import note, say
from ds4ctl.clients.arguments import check_arguments
from ds4ctl.clients.endpoint import PLACEHOLDER_KEY, Endpoint
from ds4ctl.clients.invocation import plan_invocation
from ds4ctl.clients.remote_node import ask_for_model, base_url
from ds4ctl.clients.table import CLIENTS, KEY_VARIABLE, Client
from ds4ctl.config.settings import ProxySettings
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

_TYPED_WORDS = "ds4ctl.launch.typed"


class _LaunchCommand(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Keeps the words before `--`, since parsing loses their order."""
        context.meta[_TYPED_WORDS] = list(takewhile("--".__ne__, args))
        return super().parse_args(context, args)


# With -h as a flag, a client's own -ph would be read as a request for this help.
@click.command(
    cls=_LaunchCommand, context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]}
)
@click.argument("name", metavar="CLIENT", type=click.Choice(list(CLIENTS)))
@click.argument("args", metavar="[-- ARGS]", nargs=-1, type=click.UNPROCESSED)
@click.option("--url", metavar="URL", help="Use the node or the ds4-server at this address.")
@click.option(
    "--key-file",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help=f"With --url, read the key from this file instead of {KEY_VARIABLE}.",
)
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
def launch(
    name: str,
    args: tuple[str, ...],
    url: str | None,
    key_file: Path | None,
    only_print: bool,
    preset: str | None,
) -> None:
    """Run claude, codex, opencode or pi against this node, or against the one at --url.

    It starts this node if need be, and edits none of the client's files. With --url it needs no config. Other
    arguments go to the client, as does all that follows --. The exit code is the client's.

    \b
    Example:
      ds4ctl launch claude
      ds4ctl launch claude --url http://box:8000 --key-file ~/.ds4-key
      ds4ctl launch codex -- exec "Explain this repository"
      ds4ctl launch opencode --print
      ds4ctl launch pi --preset qwen
    """
    client = CLIENTS[name]
    check_arguments(client, args)
    _refuse_unclear_print(client, args)
    if key_file and url is None:
        raise BadInput("--key-file goes with --url.", "This node's own key is named by proxy.api_key_file.")
    program = None if only_print else _find_program(client)
    if url is None:
        endpoint, key = _this_node(preset, will_run=not only_print)
    else:
        endpoint, key = _other_node(base_url(url), key_file, preset)
    if endpoint.ctx < client.smallest_context:
        note(f"Warning: {_lack_of_room(client, endpoint.ctx)}")
    if program:
        _become(program, client, endpoint, args, key or PLACEHOLDER_KEY)
    # Only the variables that decide where prompts go count, so that all the settings are printed.
    routes = {
        name: value
        for name, value in os.environ.items()
        if name.upper().endswith(("_PROXY", "_CONFIG_DIR")) or client.unsets(name)
    }
    say(plan_invocation(client, endpoint, args, routes).as_shell())


def _refuse_unclear_print(client: Client, args: Sequence[str]) -> None:
    """With a prompt beside it, --print may well be meant for the client."""
    typed = click.get_current_context().meta[_TYPED_WORDS]
    if not (client.has_print_flag and client.name in typed):
        return
    later = typed[typed.index(client.name) + 1 :]
    if "--print" in later:
        beside = [later[0], *later[later.index("--print") + 1 :][:1]]
        if any(word in args and not word.startswith("-") for word in beside):
            raise BadInput(
                f"Both ds4ctl and {client.title} have a --print, and it is not clear which is meant.",
                f"For the client's, write `ds4ctl launch {client.name} -- --print PROMPT`. "
                f"For shell commands, write `ds4ctl launch {client.name} --print -- PROMPT`.",
            )


def _find_program(client: Client) -> str:
    if not (program := shutil.which(client.name)):
        raise Failed(
            f"{client.title} is not installed: there is no `{client.name}` on PATH.",
            f"Install it with `npm install -g {client.package}`.",
        )
    return program


def _become(program: str, client: Client, endpoint: Endpoint, args: Sequence[str], key: str) -> NoReturn:
    invocation = plan_invocation(client, endpoint, args, os.environ)
    # Python ignores these signals, and the client and its tools would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    write_as_before()
    try:
        os.execve(program, invocation.command, invocation.environment(os.environ, key))
    except OSError as error:
        hint = f"Install it again with `npm install -g {client.package}`."
        raise Failed(f"Cannot run {program}: {error.strerror}.", hint) from None


def _lack_of_room(client: Client, ctx: int) -> str:
    if ctx <= client.first_prompt_tokens:
        harm = "The server will refuse even its first prompt"
    elif client.room(ctx) <= 0:
        harm = "It will compact the conversation at every turn"
    else:
        harm = f"It will compact the conversation whenever that gains about {client.room(ctx):,} tokens"
    fitting = " or ".join(other.name for other in CLIENTS.values() if ctx >= other.smallest_context)
    return (
        f"{client.title} needs a context of {client.smallest_context:,}, and the node's is {ctx:,}. {harm}. "
        "Raise server.ctx, the ctx of the preset in use or a bare server's --ctx"
        f"{f', or launch {fitting}' if fitting else ''}."
    )


def _other_node(url: str, key_file: Path | None, preset: str | None) -> tuple[Endpoint, str | None]:
    """The endpoint and the key. Neither the config nor the home is touched."""
    if key_file:
        try:
            key = read_key(key_file := key_file.expanduser().absolute())
        except BadInput as error:
            raise BadInput(
                error.message, "Give --key-file a copy of the node's proxy.api_key_file."
            ) from None
    else:
        key = os.environ.get(KEY_VARIABLE, "").removeprefix("\ufeff").strip()
        if not re.fullmatch("[!-~]*", key):
            raise BadInput(
                f"{KEY_VARIABLE} holds more than one word of ASCII text.", "Put the key alone in it."
            )
    model = ask_for_model(url, key or None, preset)
    # A node does not say how long it holds a request, so the default is assumed.
    endpoint = Endpoint(url, model.id, model.context_length, ProxySettings.hold_seconds, key_file, bool(key))
    return endpoint, key


def _this_node(preset: str | None, will_run: bool) -> tuple[Endpoint, str | None]:
    """The endpoint and the key. What runs counts, since the config may have been edited since its start."""
    home = current_home()
    try:
        config, _ = config_for_start(home)
    except BadInput as error:
        raise BadInput(
            error.message, f"{error.hint}\nFor a node on another machine, add --url URL."
        ) from None
    status = call(home, GetStatus()) if is_running(home) else None
    if preset is not None:
        config = require_preset(config, preset)
        if not uses_proxy(config) or (status and status.server.pid and not status.proxy):
            raise BadInput(
                "Only the proxy can load the preset that a request names, and none runs.",
                "Run `ds4ctl config set proxy.enabled true`, or switch with `ds4ctl use`.",
            )
    key_file = config.proxy.api_key_file
    key = read_key(key_file) if key_file and will_run else None
    if will_run and not (status and status.server.state in ("serving", "sleeping")):
        status = bring_up(home)
    flags = configured_flags(config, home.state)
    url, model, ctx = status.server.url if status else flags.url, flags.model, flags.ctx
    if status and not preset:
        ctx = status.server.ctx or ctx
        model = Path(status.server.model.path) if status.server.model else model
    if not url:
        raise BadInput(
            "This node is a worker, which takes no requests.", "Run the client on the coordinator."
        )
    return Endpoint(url, preset or _api_name(model), ctx, config.proxy.hold_seconds, key_file), key


def _api_name(model: Path) -> str:
    """The server answers to any name, so a model that ds4ctl does not know gets that of ds4's first."""
    family = all_families()[0]
    with suppress(BadInput):
        file = inspect_model(model)
        if file.variant:
            return file.variant.api_name
        family = file.family or family
    return family.variants[0].api_name
