"""A copy of the last accepted config, so that a bad edit cannot leave a node without a daemon."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4ctl.config.load import check_settings, load_config, parse_config
from ds4ctl.config.schema import SECTIONS
from ds4ctl.config.settings import Config, ProxySettings, ServerSettings
from ds4ctl.config.toml_file import decode, parse_toml, read_file
from ds4ctl.errors import BadInput
from ds4ctl.files import write_atomically
from ds4ctl.home import Home
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.state_file import SavedState


def config_for_start(home: Home, is_attended: bool = False) -> tuple[Config, str | None]:
    """The config, and a warning if it is the copy.

    An operator who starts a node that was shut down is told of a bad config. So is everyone if the copy could
    open the node further than the config means to.
    """
    try:
        return load_config(home.config), None
    except BadInput as error:
        saved, copy = SavedState.load(home.record), read_copy(home)
        if not copy or (is_attended and not (saved.run or saved.asleep)):
            raise
        config = _with_access_of_file(copy, home.config)
        if not (config or any(ServerProcess.find(identity) for identity in saved.identities)):
            raise
        return config or copy, f"The config is invalid, so the last good one is in use. {error}"


def _with_access_of_file(copy: Config, path: Path) -> Config | None:
    """The copy with the file's [proxy] and address. None if a fault in the file may concern those."""
    try:
        raw = parse_toml(decode(read_file(path), path).text, path)
    except BadInput:
        return None
    values, problems = check_settings(raw, path)
    # A misspelt section may be [proxy], and a key in the wrong section may belong to it.
    guarded = ("host", "port", *SECTIONS["proxy"].settings)
    if any(len(p.key) == 1 or p.key[0] == "proxy" or p.key[-1] in guarded for p in problems):
        return None
    address = {name: values.get(("server",), {}).get(name) for name in ("host", "port")}
    default = ServerSettings(Path())
    server = replace(
        copy.written_server or copy.server,
        host=address["host"] or default.host,
        port=address["port"] or default.port,
    )
    proxy = ProxySettings(**values.get(("proxy",), {}))
    return replace(copy, server=server, written_server=None, proxy=proxy).with_preset(server.preset)


def read_copy(home: Home) -> Config | None:
    try:
        return parse_config(_copy(home).read_bytes(), home.config)
    except (BadInput, OSError):
        return None


def keep_copy(home: Home, accepted: Config) -> None:
    """Copies the file, unless it has been edited since it was accepted."""
    with suppress(BadInput, OSError):
        data = read_file(home.config)
        if parse_config(data, home.config) == accepted and read_copy(home) != accepted:
            write_atomically(_copy(home), data)


def _copy(home: Home) -> Path:
    return home.state / "last-good-config.toml"
