"""What the shell offers for a parameter, as `shell_complete=` callbacks.

Every command loads this module, so each callback imports what it needs. They read only files, because a
daemon that hangs must not hang the shell.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from click import Context, Parameter
from click.shell_completion import CompletionItem

from ds4ctl.errors import Failed
from ds4ctl.home import Home

Offers = list[CompletionItem]


def files(_context: Context, _parameter: Parameter, typed: str) -> Offers:
    return [CompletionItem(typed, type="file")]


def folders(_context: Context, _parameter: Parameter, typed: str) -> Offers:
    return [CompletionItem(typed, type="dir")]


def words(choices: Iterable[str]) -> Callable[[Context, Parameter, str], Offers]:
    return lambda _context, _parameter, typed: _starting_with(typed, choices)


def nodes(context: Context, _parameter: Parameter, typed: str) -> Offers:
    from ds4ctl.config.load import load_nodes

    configured = load_nodes(_home(context).config)[0]
    return _starting_with(
        typed, ["local", *(name for name in configured if not configured[name].vllm_events)]
    )


def presets(context: Context, _parameter: Parameter, typed: str) -> Offers:
    from ds4ctl.config.load import load_config

    return _starting_with(typed, load_config(_home(context).config).presets)


def setting_keys(context: Context, _parameter: Parameter, typed: str) -> Offers:
    from ds4ctl.config.load import load_config
    from ds4ctl.config.schema import NAMED_SECTIONS, SECTIONS, SETTINGS

    found = {key: setting for key, setting in SETTINGS.items() if ".NAME." not in key}
    # A broken config is when its owner most needs `config set`.
    with suppress(Failed):
        config = load_config(_home(context).config)
        for section in NAMED_SECTIONS:
            for entry in getattr(config, section):
                found |= {f"{section}.{entry}.{name}": s for name, s in SECTIONS[section].settings.items()}
    return [CompletionItem(key, help=setting.help) for key, setting in found.items() if key.startswith(typed)]


def setting_values(context: Context, parameter: Parameter, typed: str) -> Offers:
    from ds4ctl.config.schema import split_key, value_type_of

    value_type = value_type_of(split_key(context.params["key"]))
    if value_type is None:
        return []
    if value_type.is_path:
        return files(context, parameter, typed)
    return _starting_with(typed, value_type.choices)


def checkpoints(context: Context, _parameter: Parameter, typed: str) -> Offers:
    if context.meta.get("ds4ctl.node", "local") != "local":
        return []
    directory = context.params.get("directory") or _own_cache(_home(context))
    names = os.listdir(os.path.expanduser(directory)) if directory else []
    return _starting_with(typed, sorted(name for name in names if name.endswith(".kv")))


def checkpoints_or_files(context: Context, parameter: Parameter, typed: str) -> Offers:
    return files(context, parameter, typed) if "/" in typed else checkpoints(context, parameter, typed)


def _starting_with(typed: str, choices: Iterable[str]) -> Offers:
    return [CompletionItem(choice) for choice in choices if choice.startswith(typed)]


def _home(context: Context) -> Home:
    return Home.find(context.meta.get("ds4ctl.home"))


def _own_cache(home: Home) -> Path | None:
    from ds4ctl.config.load import load_config
    from ds4ctl.server.state_file import SavedState

    cache = load_config(home.config).cache
    launch = SavedState.load(home.record).launch
    return launch.cache_target(cache).directory if launch and launch.flags.cache_dir else cache.dir
