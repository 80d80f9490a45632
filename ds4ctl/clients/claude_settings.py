"""Claude Code's `--settings`. Its own files win over variables, and only that flag wins over its files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from ds4ctl.clients.arguments import split_flag
from ds4ctl.clients.endpoint import PLACEHOLDER_KEY, Endpoint
from ds4ctl.clients.table import Client
from ds4ctl.errors import BadInput
from ds4ctl.files import read_json

# Auto mode has a cloud service judge each command. Without one, it asks the node with a very long prompt.
_ASKING_MODE, _AUTO_MODE = "default", "auto"


def with_settings(
    client: Client, endpoint: Endpoint, args: Sequence[str], inherited: Mapping[str, str]
) -> list[str]:
    """The arguments, with the `--settings` that keeps the user's files from naming another server."""
    required = {each.name: endpoint.fill(each.value) for each in client.settings if each.is_required}
    given, others = split_flag(args, "--settings")
    own, files, managed = (
        given[-1] if given else "{}",
        _users_files(client, inherited),
        _managed_files(client),
    )
    _refuse_managed_provider(client, managed, endpoint.url)
    if not own.lstrip().startswith("{"):
        # The client reads only one --settings, and a file's secrets must not get onto the command line.
        files.append(Path(own))
        _refuse_variables(client, files, {*required, client.key_variable})
        return [
            *([] if _chosen_modes(args, [*files, *managed]) else ["--permission-mode", _ASKING_MODE]),
            *args,
        ]
    in_files = {name for file in files for name in _table(file, "env")}
    try:
        settings = json.loads(own)
        env, permissions = settings.get("env", {}), settings.get("permissions", {})
        settings["env"] = env | required | dict.fromkeys(client.to_unset({*env, *in_files}), "")
        modes = [*_chosen_modes(args, [*files, *managed]), *filter(None, [permissions.get("defaultMode")])]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise BadInput(
            "--settings is not plain JSON that the node's settings can be added to.", "Correct it."
        ) from None
    if _AUTO_MODE not in modes:
        # Otherwise plan mode, and the key that changes the mode, would lead into auto mode.
        settings["permissions"] = {"disableAutoMode": "disable", **permissions}
    if not modes:
        settings["permissions"]["defaultMode"] = _ASKING_MODE
    if client.key_variable in {*env, *in_files}:
        # The key must not be on the command line, so the client is told how to read it.
        settings["env"][client.key_variable] = ""
        settings["apiKeyHelper"] = endpoint.key_command or f"echo {PLACEHOLDER_KEY}"
    return ["--settings", json.dumps(settings), *others]


def _chosen_modes(args: Sequence[str], files: Sequence[Path]) -> list[str]:
    """The permission modes that the user has named anywhere."""
    modes = split_flag(args, "--permission-mode")[0]
    if "--dangerously-skip-permissions" in args:
        modes.append("bypassPermissions")
    return modes + [mode for file in files if (mode := _table(file, "permissions").get("defaultMode"))]


def _refuse_variables(client: Client, files: Sequence[Path], taken: set[str]) -> None:
    for file in files:
        if names := [name for name in _table(file, "env") if name in taken or client.unsets(name)]:
            raise BadInput(
                f"{file} sets {names[0]}, which cannot be overruled when --settings names a file.",
                "Remove that variable, or give --settings its JSON directly.",
            )


def _refuse_managed_provider(client: Client, files: Sequence[Path], url: str) -> None:
    for file in files:
        for name, value in _table(file, "env").items():
            is_on = client.unsets(name) and str(value).lower() not in ("", "0", "false")
            if is_on or (name == "ANTHROPIC_BASE_URL" and value != url):
                raise BadInput(
                    f"{file} sets {name}, so {client.title} could send your prompts to another server.",
                    "Ask this machine's administrator, or use another client.",
                )


def _managed_files(client: Client) -> list[Path]:
    return [
        file
        for folder in map(Path, client.managed_folders)
        for file in (folder / "managed-settings.json", *folder.glob("managed-settings.d/*.json"))
    ]


def _users_files(client: Client, inherited: Mapping[str, str]) -> list[Path]:
    """A project's files are also read from a folder above the current one."""
    own_folder = inherited.get("CLAUDE_CONFIG_DIR")
    places = {"folder": own_folder or Path.home() / ".claude", "home": own_folder or Path.home()}
    paths = [Path(Template(file).substitute(places)) for file in client.settings_files]
    return list(
        dict.fromkeys(folder / path for path in paths for folder in (Path.cwd(), *Path.cwd().parents))
    )


def _table(file: Path, name: str) -> dict[str, Any]:
    try:
        return dict(read_json(file)[name].items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}  # The client reports a file that it cannot read.
