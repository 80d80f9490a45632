"""From a client's settings and a node's address to the command and the variables that run that client."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import urlsplit

from ds4ctl.clients.table import Channel, Client, longest_reply
from ds4ctl.errors import BadInput
from ds4ctl.files import read_json

PLACEHOLDER_KEY = "ds4ctl"
"""Some clients refuse to start without a key, even for a server that wants none."""

_LONGEST_PREFILL_SECONDS = 3600
# JavaScript's timers fire at once if they are given more.
_LONGEST_TIMER_MS = 2**31 - 1


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    ctx: int
    hold_seconds: float = 0
    key_file: Path | None = None

    def fill(self, text: str) -> str:
        wait_ms = round(1000 * (self.hold_seconds + _LONGEST_PREFILL_SECONDS))
        return Template(text).safe_substitute(
            url=self.url,
            model=self.model,
            ctx=self.ctx,
            output=longest_reply(self.ctx),
            input=self.ctx - longest_reply(self.ctx),
            wait_ms=min(wait_ms, _LONGEST_TIMER_MS),
            folder=Path(__file__).parent,
        )


@dataclass(frozen=True)
class Invocation:
    """It never holds the key, so all of it can be shown."""

    client: Client
    command: list[str]
    variables: dict[str, str]
    unset: list[str]
    key_file: Path | None

    def environment(self, inherited: Mapping[str, str], key: str) -> dict[str, str]:
        kept = {name: value for name, value in inherited.items() if name not in self.unset}
        return kept | self.variables | {self.client.key_variable: key}

    def as_shell(self) -> str:
        key = f'"$({_key_command(self.key_file)})"' if self.key_file else PLACEHOLDER_KEY
        lines = [f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()]
        lines.append(f"export {self.client.key_variable}={key}")
        if self.unset:
            lines.append(shlex.join(["unset", *self.unset]))
        return "\n".join([*lines, shlex.join(self.command)])


def plan_invocation(
    client: Client, endpoint: Endpoint, args: Sequence[str], inherited: Mapping[str, str]
) -> Invocation:
    flags = [endpoint.fill(arg) for arg in client.args]
    variables: dict[str, str] = {}
    if client.channel == Channel.VARIABLES:
        variables = _as_variables(client, endpoint, inherited)
        args = _with_overrides(client, endpoint, args, inherited)
    elif client.channel == Channel.FLAGS:
        args = _with_flags(client, endpoint, args)
    else:
        variables = {client.json_variable: _as_json(client, endpoint, inherited)}
    variables |= _no_proxy(endpoint, inherited)
    command = [client.name, *flags, *args]
    return Invocation(client, command, variables, _to_unset(client, inherited), endpoint.key_file)


def check_arguments(client: Client, args: Sequence[str]) -> None:
    for word in takewhile("--".__ne__, args):
        if (name := word.partition("=")[0] if word.startswith("--") else word) in client.refused:
            raise BadInput(
                f"With {name}, {client.title} could send your prompts elsewhere than to this node.",
                f"Leave it out, or run `{client.name}` without ds4ctl.",
            )


def _to_unset(client: Client, present: Iterable[str]) -> list[str]:
    return sorted({name for name in (*client.unset, *present) if "*" not in name and client.unsets(name)})


def _with_flags(client: Client, endpoint: Endpoint, args: Sequence[str]) -> list[str]:
    """All `-c` flags come first, since in some releases one after a subcommand drops those before it."""
    own, others = _split_flag(args, "--config", "-c")
    optional, required = (
        [endpoint.fill(f"{s.name}={s.value}") for s in client.settings if s.is_required == is_required]
        for is_required in (False, True)
    )
    # The last value of a name wins.
    return [*(word for setting in (*optional, *own, *required) for word in ("-c", setting)), *others]


def _as_variables(client: Client, endpoint: Endpoint, inherited: Mapping[str, str]) -> dict[str, str]:
    return {
        setting.name: endpoint.fill(setting.value)
        for setting in client.settings
        if setting.is_required or setting.name not in inherited
    }


def _with_overrides(
    client: Client, endpoint: Endpoint, args: Sequence[str], inherited: Mapping[str, str]
) -> list[str]:
    """The arguments, with the `--settings` that keeps the user's files from naming another server."""
    required = {each.name: endpoint.fill(each.value) for each in client.settings if each.is_required}
    given, others = _split_flag(args, "--settings")
    own, files = given[-1] if given else "{}", _settings_files(client, inherited)
    _refuse_managed_settings(client, required["ANTHROPIC_BASE_URL"])
    if not own.lstrip().startswith("{"):
        # The client reads only one --settings, and a file's secrets must not get onto the command line.
        for file in (Path(own), *files):
            taken = {*required, client.key_variable}
            if names := [name for name in _variables_in(file) if name in taken or client.unsets(name)]:
                raise BadInput(
                    f"{file} sets {names[0]}, which cannot be overruled when --settings names a file.",
                    "Remove that variable, or give --settings its JSON directly.",
                )
        return list(args)
    in_files = {name for file in files for name in _variables_in(file)}
    try:
        settings = json.loads(own)
        env = settings.get("env", {})
        settings["env"] = env | required | dict.fromkeys(_to_unset(client, {*env, *in_files}), "")
    except (ValueError, TypeError, RecursionError):
        raise BadInput(
            "--settings is not plain JSON that the node's settings can be added to.", "Correct it."
        ) from None
    if client.key_variable in {*env, *in_files}:
        # The key must not be on the command line, so the client is told how to read it.
        key_file = endpoint.key_file
        settings["env"][client.key_variable] = ""
        settings["apiKeyHelper"] = _key_command(key_file) if key_file else f"echo {PLACEHOLDER_KEY}"
    return ["--settings", json.dumps(settings), *others]


def _refuse_managed_settings(client: Client, url: str) -> None:
    for folder in map(Path, client.managed_folders):
        for file in (folder / "managed-settings.json", *folder.glob("managed-settings.d/*.json")):
            for name, value in _variables_in(file).items():
                is_on = client.unsets(name) and str(value).lower() not in ("", "0", "false")
                if is_on or (name == "ANTHROPIC_BASE_URL" and value != url):
                    raise BadInput(
                        f"{file} sets {name}, so {client.title} could send your prompts to another server.",
                        "Ask this machine's administrator, or use another client.",
                    )


def _split_flag(args: Sequence[str], long: str, short: str | None = None) -> tuple[list[str], list[str]]:
    """The values that the user gave to a flag, and the other arguments."""
    values, others, words = [], [], iter(args)
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word in (long, short):
            values.append(next(words, ""))
        elif word.startswith(f"{long}="):
            values.append(word.removeprefix(f"{long}="))
        elif short and word.startswith(short):
            values.append(word.removeprefix(short).removeprefix("="))
        else:
            others.append(word)
    return values, others


def _settings_files(client: Client, inherited: Mapping[str, str]) -> list[Path]:
    """A project's files are also read from a folder above the current one."""
    own_folder = inherited.get("CLAUDE_CONFIG_DIR")
    places = {"folder": own_folder or Path.home() / ".claude", "home": own_folder or Path.home()}
    paths = [Path(Template(file).substitute(places)) for file in client.settings_files]
    return list(
        dict.fromkeys(folder / path for path in paths for folder in (Path.cwd(), *Path.cwd().parents))
    )


def _variables_in(file: Path) -> dict[str, Any]:
    try:
        document: Any = read_json(file)
        return dict(document["env"].items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}  # The client reports a file that it cannot read.


def _as_json(client: Client, endpoint: Endpoint, inherited: Mapping[str, str]) -> str:
    """The user's own document in the same variable is kept, and added to."""
    try:
        document = json.loads(inherited.get(client.json_variable) or "{}")
        for setting in client.settings:
            *parents, name = map(endpoint.fill, setting.name.split("."))
            table = document
            for parent in parents:
                table = table.setdefault(parent, {})
            if setting.is_required or name not in table:
                table[name] = json.loads(endpoint.fill(setting.value))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise BadInput(
            f"{client.json_variable} is set, and is not plain JSON that the node's settings can be added to.",
            "Correct the variable, or unset it.",
        ) from None
    return json.dumps(document)


def _no_proxy(endpoint: Endpoint, inherited: Mapping[str, str]) -> dict[str, str]:
    """Without this, a client would send the node's prompts and key to the user's web proxy."""
    if not any(name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY") for name in inherited):
        return {}
    hosts = (inherited.get("no_proxy") or inherited.get("NO_PROXY") or "").split(",")
    if "*" not in hosts:
        hosts.append(urlsplit(endpoint.url).hostname or "")
    return dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, dict.fromkeys(hosts))))


def _key_command(key_file: Path) -> str:
    """Unlike `cat`, this leaves out a byte order mark and any line end, as the proxy does."""
    return f"LC_ALL=C tr -cd '!-~' < {shlex.quote(str(key_file))}"
