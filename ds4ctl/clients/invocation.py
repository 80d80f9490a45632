"""From a client's settings and a node's address to the command and the variables that run that client."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from ds4ctl.clients.arguments import split_flag
from ds4ctl.clients.claude_settings import with_settings
from ds4ctl.clients.endpoint import PLACEHOLDER_KEY, Endpoint
from ds4ctl.clients.table import Channel, Client
from ds4ctl.errors import BadInput


@dataclass(frozen=True)
class Invocation:
    """It never holds the key, so all of it can be shown."""

    client: Client
    command: list[str]
    variables: dict[str, str]
    unset: list[str]
    key_command: str | None

    def environment(self, inherited: Mapping[str, str], key: str) -> dict[str, str]:
        kept = {name: value for name, value in inherited.items() if name not in self.unset}
        return kept | self.variables | {self.client.key_variable: key}

    def as_shell(self) -> str:
        key = f'"$({self.key_command})"' if self.key_command else PLACEHOLDER_KEY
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
        args = with_settings(client, endpoint, args, inherited)
    elif client.channel == Channel.FLAGS:
        args = _with_flags(client, endpoint, args)
    else:
        variables = {client.json_variable: _as_json(client, endpoint, inherited)}
    variables |= _no_proxy(endpoint, inherited)
    command = [client.name, *flags, *args]
    return Invocation(client, command, variables, client.to_unset(inherited), endpoint.key_command)


def _with_flags(client: Client, endpoint: Endpoint, args: Sequence[str]) -> list[str]:
    """All `-c` flags come first, since in some releases one after a subcommand drops those before it."""
    own, others = split_flag(args, "--config", "-c")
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
