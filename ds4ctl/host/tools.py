"""Whether git and make are really installed."""

import shutil
import subprocess
from collections.abc import Mapping

from ds4ctl.errors import Failed
from ds4ctl.text import one_line

_VERSION_SECONDS = 20
_working: set[str] = set()


def require_tool(name: str, environ: Mapping[str, str]) -> None:
    """A Mac without the command line tools still has /usr/bin/git and make, as stubs that only fail."""
    hint = f"On macOS run `xcode-select --install`; on Debian, `apt install {name}`."
    if not (program := shutil.which(name, path=environ.get("PATH"))):
        raise Failed(f"{name} is not installed, or not on the PATH.", hint)
    if program in _working:
        return
    try:
        done = subprocess.run(
            [program, "--version"],
            env=environ,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_VERSION_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return  # The real command will say what is wrong.
    if done.returncode > 0:
        words = one_line(done.stderr.decode(errors="replace").strip()[:300].removesuffix("."))
        raise Failed(f"{program} does not work: {words or f'exit code {done.returncode}'}.", hint)
    _working.add(program)
