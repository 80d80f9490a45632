"""What a service runs, as whom and with what environment, whichever manager is to run it."""

import hashlib
import os
import pwd
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.control.spawn import own_command
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.text import one_line, without_passwords

# These folders are listed even if they do not exist yet, so that a toolkit installed later is found.
_TOOL_FOLDERS = {
    "systemd": ("/usr/local/cuda/bin", "/opt/rocm/bin"),
    "launchd": ("/opt/homebrew/bin",),
}
_SYSTEM_FOLDERS = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin")
_CARRIED = {
    *("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "ROCM_PATH", "HIP_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
    *("DEVELOPER_DIR", "LD_LIBRARY_PATH", "PYTHONPATH"),
}


@dataclass(frozen=True)
class Definition:
    name: str
    program: tuple[str, ...]
    """ds4ctl and its home, without a command."""
    environment: Mapping[str, str]
    logs: Path
    user: str | None = None
    """Only a system service names a user."""


def service_name(home: Home, system: bool) -> str:
    """Plain `ds4ctl` is for a user's usual home. System services share one list among all users."""
    state = os.path.realpath(home.state)
    if not system and state == os.path.realpath(Path.home() / ".local/state/ds4ctl"):
        return "ds4ctl"
    words = re.findall(r"[A-Za-z0-9]+", os.path.basename(state)[:24])
    digest = hashlib.sha256(os.fsencode(state)).hexdigest()[:8]
    return "-".join(["ds4ctl", *(word for word in words if word != "ds4ctl"), digest])


def define(home: Home, kind: str, system: bool, environ: Mapping[str, str]) -> Definition:
    # An empty DS4_SUPPORT_PIN has a meaning of its own, so empty values are carried too.
    environment = {name: environ[name] for name in sorted(environ) if _is_carried(name)}
    environment["PATH"] = search_path(kind, environ.get("PATH", ""))
    if not home.is_one_folder:
        environment["DS4CTL_HOME"] = ""
        environment["XDG_STATE_HOME"] = str(home.state.parent)
        environment["XDG_CONFIG_HOME"] = str(home.config.parent.parent)
    program = tuple(own_command(home))
    for text in (*program, *(f"{name}={value}" for name, value in environment.items())):
        if without_passwords(text) != text:
            raise BadInput(
                f"A service file cannot hold {text}: other users could read the password.",
                "Unset that variable, and give its value to source.repo or server.env in the config.",
            )
        if one_line(text) != text:
            raise BadInput(
                f"A service file cannot hold {text!a}: it has a control character or is not UTF-8.",
                "Rename that folder, or unset that variable.",
            )
    user = (sudo_user(environ) or _own_user()) if system else None
    return Definition(service_name(home, system), program, environment, home.logs, user)


def search_path(kind: str, path: str) -> str:
    """The installing shell's folders come first, so that the service builds with the same compilers."""
    folders = [folder for folder in path.split(":") if folder.startswith("/")]
    return ":".join(dict.fromkeys([*folders, *_TOOL_FOLDERS[kind], *_SYSTEM_FOLDERS]))


def sudo_user(environ: Mapping[str, str]) -> str | None:
    """Who became root through sudo to run this command."""
    user = environ.get("SUDO_USER", "")
    return user if os.geteuid() == 0 and user != "root" and re.fullmatch(r"[\w.@-]+", user) else None


def _own_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _is_carried(name: str) -> bool:
    return name in _CARRIED or bool(re.fullmatch(r"DS4_\w+", name, re.ASCII))
