"""What to do about macOS's privacy settings, which refuse a service what they allow a terminal."""

import errno
import os
import sys


def privacy_hint(error: OSError) -> str | None:
    """File permissions give EACCES, so EPERM from opening a file is the privacy settings' doing."""
    if sys.platform == "darwin" and error.errno == errno.EPERM:
        return disk_access_hint()
    return None


def disk_access_hint() -> str:
    return (
        f"In System Settings, under Privacy & Security, give Full Disk Access to "
        f"{os.path.realpath(sys.executable)}, and run `ds4ctl restart --daemon`. Or keep the model and the "
        "cache out of Desktop, Documents, Downloads and external disks."
    )


def local_network_hint(error_text: str) -> str:
    """A clause to end an error with, or nothing. It takes text, since ssh and httpx2 give no errno."""
    if sys.platform == "darwin" and os.strerror(errno.EHOSTUNREACH) in error_text:
        return " (macOS's Local Network privacy blocks a user's service: install it with --system)"
    return ""
