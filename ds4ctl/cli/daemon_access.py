"""Asking the daemon whether it may read the model and the cache. A service lacks the terminal's grants."""

from ds4ctl.control.client import call
from ds4ctl.control.messages import CheckAccess, Refusal
from ds4ctl.errors import Failed
from ds4ctl.home import Home


def refused_to_daemon(home: Home) -> Refusal | None:
    """None as well if no daemon runs, or if it is too old to be asked."""
    try:
        return call(home, CheckAccess())
    except Failed:
        return None
