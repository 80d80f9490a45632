"""A daemon reads the DS4_SUPPORT_* variables when it starts, so a command's own may not be in force."""

import os
import shlex

from ds4ctl.config.settings import SourceSettings
from ds4ctl.control.client import call, is_running
from ds4ctl.control.messages import GetStatus
from ds4ctl.errors import Refused
from ds4ctl.home import Home
from ds4ctl.pin.mode import read_source_spec
from ds4ctl.service.install import find_service, install_options


def ignored_variables(home: Home) -> Refused | None:
    """What to say if this command has variables that the running daemon does not."""
    if not any(name.startswith("DS4_SUPPORT_") for name in os.environ) or not is_running(home):
        return None
    own, pin = read_source_spec(SourceSettings(), home.state, os.environ), call(home, GetStatus()).pin
    if not own.variables or pin.mode in ("dev", "packaged") or (own.reason or "") in (pin.reason or ""):
        return None
    values = " ".join(
        f"{name}={os.environ[name] and shlex.quote(os.environ[name])}" for name in own.variables
    )
    service = find_service(home)
    command = f"service install {install_options(service)}" if service else "restart --daemon"
    return Refused(
        f"The daemon was not started with {values}, and would ignore it.",
        f"To put it in force, run `{values} ds4ctl {command}`. "
        f"To go on without it, run `unset {' '.join(own.variables)}`.",
    )
