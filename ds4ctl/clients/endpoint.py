"""What a client has to be told about a node."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from string import Template

from ds4ctl.clients.table import KEY_VARIABLE, longest_reply

PLACEHOLDER_KEY = "ds4ctl"
"""Some clients refuse to start without a key, even for a server that wants none."""

_LONGEST_PREFILL_SECONDS = 3600
# JavaScript's timers fire at once if they are given more.
_LONGEST_TIMER_MS = 2**31 - 1


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    ctx: int
    hold_seconds: float = 0
    key_file: Path | None = None
    is_key_inherited: bool = False
    """Whether the user has put the key in DS4CTL_API_KEY."""

    @property
    def key_command(self) -> str | None:
        """Prints the key without any byte order mark or line end, as the proxy reads it."""
        visible = "LC_ALL=C tr -cd '!-~'"
        if self.key_file:
            return f"{visible} < {shlex.quote(str(self.key_file))}"
        return f"printenv {KEY_VARIABLE} | {visible}" if self.is_key_inherited else None

    def fill(self, text: str) -> str:
        wait_ms = round(1000 * (self.hold_seconds + _LONGEST_PREFILL_SECONDS))
        return Template(text).safe_substitute(
            url=self.url,
            model=self.model,
            ctx=self.ctx,
            output=longest_reply(self.ctx),
            input=self.ctx - longest_reply(self.ctx),
            wait_ms=min(wait_ms, _LONGEST_TIMER_MS),
            folder=Path(__file__).parent,
        )
