"""What the governor remembers of a conversation, from the records of its requests."""

from dataclasses import dataclass
from typing import NamedTuple


class ServedRequest(NamedTuple):
    """A request that has ended, or that the server is working on."""

    conversation: str
    file: str | None
    """The last checkpoint that it loaded or saved."""
    cached_tokens: int
    prompt_tokens: int
    output_tokens: int
    time: float


@dataclass(slots=True)
class Conversation:
    file: str | None = None
    """The last checkpoint that it loaded or saved."""
    tokens: int = 0
    reply_tokens: int = 0
    """The length of its last reply, which is 0 while its prompt is being prefilled."""
    active_at: float = 0

    def after(self, request: ServedRequest) -> "Conversation":
        # A hit in memory touches no file, so the conversation goes on from the same checkpoint.
        file = request.file or (self.file if request.cached_tokens else None)
        tokens = request.prompt_tokens + request.output_tokens
        return Conversation(file, tokens, request.output_tokens, request.time)
