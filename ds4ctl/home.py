"""Where one node keeps its config and state."""

import os
from pathlib import Path

from ds4ctl.errors import Failed, Refused


class Home:
    def __init__(self, state: Path, config: Path | None = None) -> None:
        self.state = state
        self.config = config or state / "config.toml"
        self.checkout = state / "checkout"
        self.builds = state / "builds"
        self.build_history = state / "builds.json"
        self.caches = state / "cache"
        self.logs = state / "logs"
        self.daemon_log = self.logs / "daemon.log"
        self.database = state / "index.db"
        self.record = state / "node.json"
        self.dismissals = state / "dismissed.json"
        self.socket = state / "daemon.sock"
        self.proxy_socket = state / "proxy.sock"
        self.proxy_log = self.logs / "proxy.log"
        self.daemon_lock = state / "daemon.lock"
        self.build_lock = state / "build.lock"

    @classmethod
    def find(cls, named: str | None = None) -> "Home":
        """The folder given by `--home` or DS4CTL_HOME, or else the XDG folders."""
        if folder := named or os.environ.get("DS4CTL_HOME"):
            return cls(Path(os.path.abspath(os.path.expanduser(folder))))
        return cls(
            xdg_folder("XDG_STATE_HOME", ".local/state") / "ds4ctl",
            xdg_folder("XDG_CONFIG_HOME", ".config") / "ds4ctl" / "config.toml",
        )

    @property
    def is_one_folder(self) -> bool:
        return self.config.parent == self.state

    def refuse_root(self) -> None:
        """A daemon or a build of root's would leave files that lock the node's owner out."""
        if os.geteuid() != 0:
            return
        for path in (self.daemon_lock, self.build_lock):
            if os.path.exists(path) and (owner := path.stat().st_uid):
                raise Refused(
                    f"The node in {self.state} belongs to user {owner}, whom root's files would lock out.",
                    "Run the command as that user.",
                )

    def create(self) -> None:
        """Make the folders, private because cache files hold prompts in clear."""
        try:
            for folder in (self.state, self.config.parent, self.logs):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.state.stat().st_mode & 0o077:
                self.state.chmod(0o700)
        except OSError as error:
            raise unusable(error) from error


def unusable(error: OSError) -> Failed:
    return Failed(
        f"Cannot use {error.filename} for ds4ctl's state: {error.strerror}.",
        "Make it writable, or name another folder with --home or DS4CTL_HOME.",
    )


def xdg_folder(variable: str, default: str) -> Path:
    # The XDG specification says to ignore a relative path.
    folder = Path(os.environ.get(variable, ""))
    return folder if folder.is_absolute() else Path.home() / default
