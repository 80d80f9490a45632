"""Where one node keeps its config and state."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from ds4ctl.errors import Failed, Refused

_MARK = ".ds4ctl-home"
# ds4ctl replaces or removes these without looking at what they hold.
_OWN_FILES = (
    *("builds.json", "node.json", "dismissed.json", "last-good-config.toml", "gateway.lua", "service.draft"),
    *("index.db", "daemon.lock", "daemon.sock", "proxy.sock", "requests.jsonl", "requests.jsonl.1"),
    *("logs/daemon.log", "logs/daemon.log.1", "logs/proxy.log", "logs/start-error.txt"),
)
# A home of 0.1.0 has no mark, and is known by the beginning of any one of these files.
_SIGNS_OF_A_HOME = {
    "node.json": rb'{\s*"format": \d+,\s*"wanted":',
    "builds.json": rb'{\s*"format": \d+,\s*"current":',
    "builds/*/.ds4ctl-build.json": rb"",
    "logs/daemon.log": rb"(?s).* daemon \d+ is up in ",
    "logs/start-error.txt": rb"(?s).*(config\.toml|ds4ctl)",
    "gateway.lua": rb".*`ds4ctl gateway` writes",
}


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
        self.journal = state / "requests.jsonl"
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

    def refuse_foreign_files(self) -> None:
        """A folder that is no home yet must hold nothing that ds4ctl would overwrite."""
        if os.path.exists(self.state / _MARK) or not os.path.isdir(self.state) or self._is_unmarked_home():
            return
        hint = "Name a folder of its own for the home, with --home or DS4CTL_HOME"
        # A new tmpfs has the mode of /tmp too, but nobody else uses it.
        prepared = {self.config, self.logs, self.caches, self.builds, self.checkout}
        if self.state.stat().st_mode & stat.S_ISVTX and set(self.state.iterdir()) - prepared:
            raise Refused(f"{self.state} is shared by all users, and a home is made private.", f"{hint}.")
        if taken := [name for name in _OWN_FILES if os.path.lexists(self.state / name)]:
            raise Refused(
                f"{self.state} is not a home of ds4ctl's, which would overwrite {', '.join(taken)} there.",
                f"{hint}, or move what is in the way.",
            )

    def _is_unmarked_home(self) -> bool:
        for pattern, beginning in _SIGNS_OF_A_HOME.items():
            with suppress(OSError):
                for path in filter(Path.is_file, self.state.glob(pattern)):
                    with path.open("rb") as file:
                        if re.match(beginning, file.read(4096)):
                            return True
        return False

    def create(self) -> None:
        """Make the folders, private because cache files hold prompts in clear."""
        self.refuse_foreign_files()
        try:
            for folder in (self.state, self.config.parent, self.logs):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.state.stat().st_mode & 0o077:
                self.state.chmod(0o700)
        except OSError as error:
            raise unusable(error) from error
        # A full disk must not stop a start, and the home is still known by its files.
        with suppress(OSError):
            (self.state / _MARK).touch(0o600, exist_ok=False)


def unusable(error: OSError) -> Failed:
    return Failed(
        f"Cannot use {error.filename} for ds4ctl's state: {error.strerror}.",
        "Make it writable, or name another folder with --home or DS4CTL_HOME.",
    )


def xdg_folder(variable: str, default: str) -> Path:
    # The XDG specification says to ignore a relative path.
    folder = Path(os.environ.get(variable, ""))
    return folder if folder.is_absolute() else Path.home() / default
