"""The base of the findings in which something that happened to one request cost the next its conversation."""

from abc import abstractmethod
from collections import deque
from dataclasses import dataclass

from ds4ctl.doctor.context import Context, Diagnosis
from ds4ctl.doctor.counts import Line
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.turns import LEAST_LOSS, SLACK, Turn

_USUAL_GROWTH = 0.15
_ONE_MESSAGE_TOKENS = 2048


@dataclass(frozen=True)
class Loss:
    known_tokens: int
    """How much of the prompt the server would have reused, but for this finding."""
    form: str
    lines: list[Line]


class LostConversation(Detector):
    """It is asked before the findings of `BLAME_ORDER`, which would blame the client's history."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._explained: deque[Turn] = deque(maxlen=8)

    @abstractmethod
    def loss_of(self, diagnosis: Diagnosis) -> Loss | None:
        """What the turn lost to this finding, if the evidence shows that it is the cause."""

    def before_blame(self, diagnosis: Diagnosis) -> None:
        turn = diagnosis.classification.turn
        if turn in self._explained:
            # A turn is diagnosed again when later turns seem to confirm a pattern.
            diagnosis.unexplained_tokens = 0
            return
        if turn.lost_cache_to_images or not (loss := self.loss_of(diagnosis)):
            return
        charged = sum(charge.tokens for charge in diagnosis.charges.values())
        tokens = min(loss.known_tokens, turn.prompt) - turn.cached - charged
        if tokens >= LEAST_LOSS:
            self._explained.append(turn)
            self.charge(diagnosis, tokens, loss.form, loss)
            if diagnosis.classification.kind != "repeat":
                diagnosis.unexplained_tokens = 0


def may_continue(prompt: int, earlier_prompt: int, earlier_length: int) -> bool:
    """Whether a prompt has the length of that conversation's next turn, with or without its last reply."""
    return earlier_prompt - SLACK <= prompt <= earlier_length * (1 + _USUAL_GROWTH) + _ONE_MESSAGE_TOKENS
