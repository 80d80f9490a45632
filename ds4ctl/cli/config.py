"""`ds4ctl config`: show, check and change the settings."""

import os
from contextlib import suppress
from typing import Any

import click

from ds4ctl.cli import completers
from ds4ctl.cli.checkpoint_warning import warn_of_lost_checkpoints
from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import advise, note, print_json, say
from ds4ctl.config.edit import config_after, set_setting, typed_setting, unset_setting
from ds4ctl.config.load import load_config, load_nodes
from ds4ctl.config.schema import effective, is_variable, known_key, split_key
from ds4ctl.config.settings import Config
from ds4ctl.config.toml_file import format_key, format_value
from ds4ctl.config.value_types import ValueType
from ds4ctl.control.client import call
from ds4ctl.control.messages import Reload
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import BadInput, Failed, NotRunning, Refused
from ds4ctl.home import Home
from ds4ctl.proxy.keys import read_key
from ds4ctl.server.addresses import exposure_warning, open_address
from ds4ctl.server.launch import missing_input, resolved_server_args
from ds4ctl.server.state_file import last_good_build

_yes_option = click.option(
    "--yes", is_flag=True, help="Do not ask before making checkpoints unusable or opening the node."
)


@click.group(invoke_without_command=True)
@json_option
@home_option
@click.pass_context
def config(context: click.Context, as_json: bool) -> None:
    """Show, check and change the settings.

    \b
    Example:
      ds4ctl config
      ds4ctl config set cache.budget 64GiB
    """
    if context.invoked_subcommand is None:
        context.invoke(show, as_json=as_json)
    elif as_json:
        raise click.UsageError(f"Put --json after `{context.invoked_subcommand}`.")


@config.command()
@json_option
@home_option
def show(as_json: bool) -> None:
    """Print every setting, with defaults filled in.

    \b
    Example:
      ds4ctl config show --json
    """
    settings = list(effective(load_config(current_home().config)))
    if as_json:
        tree: dict[str, Any] = {}
        for key, kind, value in settings:
            table = tree
            for name in key[:-1]:
                table = table.setdefault(name, {})
            table[key[-1]] = _for_json(kind, value)
        print_json(tree)
        return
    for key, kind, value in settings:
        if value is None:
            say(f"# {format_key(key)} is not set")
        else:
            say(f"{format_key(key)} = {format_value(kind.to_toml(value))}")


@config.command()
@json_option
@home_option
def check(as_json: bool) -> None:
    """Check the config, and the files that it names.

    Exits 2 if the config is invalid. A missing file or an incomplete model is a warning.

    \b
    Example:
      ds4ctl config check
    """
    file = current_home().config
    settings = load_config(file)
    found = check_model(settings.server.model), _missing_input(current_home(), settings), _bad_key(settings)
    problems = [*filter(None, found)]
    if as_json:
        print_json({"path": str(file), "warnings": problems})
        return
    say(f"{file} is valid.")
    for problem in problems:
        note(f"Warning: {problem}")


@config.command()
@click.argument("key", shell_complete=completers.setting_keys)
@json_option
@home_option
def get(key: str, as_json: bool) -> None:
    """Print one setting, or an empty line if it is not set.

    \b
    Example:
      ds4ctl config get server.port
    """
    wanted = known_key(key)
    settings = {name: (kind, value) for name, kind, value in effective(load_config(current_home().config))}
    if is_variable(wanted) and wanted[:-1] in settings:
        written = for_json = settings[wanted[:-1]][1].get(wanted[-1])
    elif wanted in settings:
        kind, value = settings[wanted]
        written, for_json = None if value is None else kind.to_toml(value), _for_json(kind, value)
    else:
        raise BadInput(f"The config has no [{format_key(wanted[:2])}].", "`ds4ctl config` shows what it has.")
    if as_json:
        print_json(for_json)
    elif written is None or isinstance(written, str):
        say(written or "")
    else:
        say(format_value(written))


# A value may be a flag of the server's, such as "-t 4 --chdir x", in which click would otherwise find -h.
@config.command("set", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("key", shell_complete=completers.setting_keys)
@click.argument("value", shell_complete=completers.setting_values)
@_yes_option
@home_option
def set_(key: str, value: str, yes: bool) -> None:
    """Change one setting, and tell a running daemon.

    \b
    Example:
      ds4ctl config set cache.budget 64GiB
      ds4ctl config set server.args "--threads 8"
      ds4ctl config set server.env.DS4_LOCK_FILE /tmp/second.lock
    """
    home = current_home()
    typed = typed_setting(key, value)
    if split_key(key)[0] == "nodes" and not os.path.lexists(home.config):
        _start_fleet_config(home, key, typed)
    _before_edit(home, key, typed, yes)
    set_setting(home.config, key, typed)
    say(f"{format_key(split_key(key))} = {format_value(typed)}")
    _after_edit(home, key)


@config.command()
@click.argument("key", shell_complete=completers.setting_keys)
@_yes_option
@home_option
def unset(key: str, yes: bool) -> None:
    """Remove a setting, so that its default applies.

    \b
    Example:
      ds4ctl config unset cache.dir
    """
    home = current_home()
    _before_edit(home, key, None, yes)
    say(f"Removed {key}." if unset_setting(home.config, key) else f"{key} was not set.")
    _after_edit(home, key)


@config.command()
@home_option
def path() -> None:
    """Print where the config is.

    \b
    Example:
      $EDITOR "$(ds4ctl config path)"
    """
    say(str(current_home().config))


@config.command()
@json_option
@home_option
def reload(as_json: bool) -> None:
    """Make the daemon read the config again.

    Settings that need a new server wait until it is idle. If the config is invalid, the old one stays.

    \b
    Example:
      ds4ctl config reload
    """
    warn_of_lost_checkpoints(current_home())
    pending = call(current_home(), Reload()).pending
    if as_json:
        print_json({"pending": pending})
    else:
        _say_reloaded(pending)


def _for_json(kind: ValueType, value: Any) -> Any:
    """Sizes stay in bytes, as in all of ds4ctl's JSON."""
    return value if isinstance(value, int | None) else kind.to_toml(value)


def _missing_input(home: Home, settings: Config) -> str | None:
    build = last_good_build(home)
    folder = build.dir if build else settings.source.checkout or home.checkout
    missing = missing_input(resolved_server_args(home, settings, folder), folder)
    return missing and f"{missing[0].upper()}{missing[1:]}."


def _bad_key(settings: Config) -> str | None:
    try:
        if file := settings.proxy.api_key_file:
            read_key(file)
    except BadInput as error:
        return f"{error.message} {error.hint}"
    return None


def _start_fleet_config(home: Home, key: str, value: object) -> None:
    """A machine that only looks after other nodes has no use for `init`."""
    home.config.parent.mkdir(parents=True, exist_ok=True)
    home.config.touch(exist_ok=False)
    try:
        set_setting(home.config, key, value)
    except BadInput:
        home.config.unlink()
        raise


def _before_edit(home: Home, key: str, value: object, yes: bool) -> None:
    if split_key(key)[0] not in ("server", "presets", "cache", "proxy"):
        return
    if edited := config_after(home.config, key, value):
        _ask_before_opening(home, edited, yes)
        warn_of_lost_checkpoints(home, edited, ask=not yes)


def _ask_before_opening(home: Home, edited: Config, yes: bool) -> None:
    warning = exposure_warning(open_address(edited))
    with suppress(BadInput):
        if warning == exposure_warning(open_address(load_config(home.config))):
            return
    if warning:
        note(f"Warning: {warning}")
        if not yes and os.isatty(0) and os.isatty(2) and not click.confirm("Go on?", err=True):
            raise Refused("Nothing was changed.")


def _after_edit(home: Home, key: str) -> None:
    try:
        if split_key(key)[0] == "nodes" and not load_nodes(home.config)[1]:
            return
        settings = load_config(home.config)
    except BadInput as error:
        note(f"Warning: the config cannot be used until this is fixed too:\n{error}")
        return
    section, name = split_key(key)[0], split_key(key)[-1]
    preset = split_key(key)[1] if section == "presets" and "." in key else None
    is_model = name == "model" and (section == "server" or preset in settings.presets)
    if is_model and (problem := check_model(settings.with_preset(preset).server.model)):
        note(f"Warning: {problem}")
    if section == "server" and (in_use := settings.server.preset):
        is_overridden = name != "env" and getattr(settings.presets[in_use], name, None) is not None
        if is_overridden:
            note(f"Warning: the preset in use has its own {name}. Change presets.{in_use}.{name} instead.")
    if (section, name) == ("proxy", "api_key_file") and settings.proxy.api_key_file:
        note("Clients that are open get a 401 unless they have this key. Launch them again.")
    try:
        _say_reloaded(call(home, Reload()).pending)
    except NotRunning:
        # A running daemon would have checked the key file itself.
        if section == "proxy" and (problem := _bad_key(settings)):
            note(f"Warning: {problem}")
    except Failed as error:
        message = f"The change is saved, but the daemon has not taken it: {error.message}"
        raise type(error)(message, error.hint) from None


def _say_reloaded(pending: list[str]) -> None:
    say("The daemon has reloaded its config.")
    if pending:
        advise(
            f"Waiting for the server to be idle: {', '.join(pending)}. `ds4ctl restart --now` does not wait."
        )
