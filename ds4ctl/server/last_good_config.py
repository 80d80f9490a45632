"""A copy of the last accepted config, so that a bad edit cannot leave a running server without a daemon."""

from contextlib import suppress
from pathlib import Path

from ds4ctl.config.load import load_config, parse_config
from ds4ctl.config.settings import Config
from ds4ctl.config.toml_file import read_file
from ds4ctl.errors import BadInput
from ds4ctl.files import write_atomically
from ds4ctl.home import Home
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.state_file import SavedState


def config_for_start(home: Home) -> tuple[Config, str | None]:
    """The config, and a warning if it is the copy. With no server to look after, a bad config is an error."""
    try:
        return load_config(home.config), None
    except BadInput as error:
        run = SavedState.load(home.record).run
        if run and ServerProcess.find(run.identity) and (config := read_copy(home)):
            return config, f"The config is invalid, so the last good one is in use. {error}"
        raise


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
