"""The questions of the answer check, and what counts as a right answer.

Facts are checked and wording never is, since the state of the cache changes even a greedy reply.
"""

import json
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from ds4ctl.server.unfit_checkpoints import CHECK_MARK

PREFILL_SECONDS = 20
"""The long prompt is cut to what the server prefills in this time. Finding that out takes at most as long."""
FEWEST_TOKENS = 64
_TOOL_PROMPT_TOKENS = 500
_SECRETS = (
    *("walrus", "saffron", "lantern", "glacier", "trumpet", "orchid", "pelican", "marble", "compass"),
    *("violin", "cactus", "falcon", "biscuit", "meteor", "anvil", "juniper", "lobster", "tundra", "velvet"),
)
# Words as short and common as these are about one token each.
_FILLER = ("the", "old", "red", "big", "wet", "cat", "dog", "fox", "cow", "sat", "ran", "saw", "and", "day")
_TOOL = {
    "name": "get_weather",
    "description": "Returns the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}

Document = dict[str, Any]


class Question(StrEnum):
    RECALL = "recall a word from a long prompt"
    TOOL = "call a tool"
    RESTORE = "recall a word after a restore from disk"


@dataclass(frozen=True)
class Reply:
    """An error counts as an empty reply."""

    text: str = ""
    calls: tuple[str, ...] = ()
    """The tools that were called with arguments that can be read."""

    @classmethod
    def read(cls, body: bytes) -> "Reply":
        try:
            message = json.loads(body)["choices"][0]["message"]
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = tuple(f["name"] for f in functions if isinstance(json.loads(f["arguments"]), dict))
            return cls(str(message.get("content") or ""), calls)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return cls()


Ask = Callable[[Document], Awaitable[Reply]]


def completion(messages: list[Document], max_tokens: int) -> Document:
    """This model name turns thinking off, whichever model is loaded."""
    return {"model": "deepseek-chat", "messages": messages, "max_tokens": max_tokens, "temperature": 0}


def _user(text: str) -> Document:
    return {"role": "user", "content": text}


def filler(tokens: int, chance: random.Random) -> str:
    return " ".join(chance.choices(_FILLER, k=tokens))


async def affordable_tokens(ask: Ask, wanted: int, clock: Callable[[], float] = time.monotonic) -> int:
    """How long a prompt may be, or 0 if the server is too slow for any.

    A prefill cannot be called off, so the probes grow from one word, each sized by the one before it.
    """
    tokens, speed, began, chance = 6, 0.0, clock(), random.Random()
    text = "Hi"
    while True:
        start = clock()
        await ask(completion([_user(text)], 1))
        speed, before = tokens / max(clock() - start, 1e-6), speed
        left = PREFILL_SECONDS - (clock() - began)
        longer = int(min(8 * tokens, speed * left / 2))
        if speed * PREFILL_SECONDS >= wanted or speed < 1.2 * before or longer < 1.5 * tokens:
            affordable = min(int(speed * PREFILL_SECONDS), wanted)
            return affordable if affordable >= FEWEST_TOKENS else 0
        tokens, text = longer, f"{CHECK_MARK} {filler(longer, chance)}"


async def ask_all(ask: Ask, tokens: int, seed: int) -> dict[Question, bool]:
    """Whether each question was answered rightly. The same seed asks the same questions."""
    chance = random.Random(seed)
    first, second = chance.sample(_SECRETS, 2)
    secrets = f"The first secret word is {first}. The second secret word is {second}."
    notes = f"{CHECK_MARK} {seed}\n{secrets}\n\n{filler(tokens, chance)}"
    talk = [_user(f"{notes}\n\nWhat is the first secret word? Reply with that word alone.")]
    recalled = await ask(completion(talk, 16))
    results = {Question.RECALL: first in recalled.text.lower()}
    # Any other prompt makes the server save the long one to disk.
    if tokens >= _TOOL_PROMPT_TOKENS:
        order = _user(f"{CHECK_MARK} {seed}\nUse the tool {_TOOL['name']} for the city Oslo.")
        called = await ask(completion([order], 96) | {"tools": [{"type": "function", "function": _TOOL}]})
        results[Question.TOOL] = _TOOL["name"] in called.calls
    else:
        await ask(completion([_user("Hi")], 1))
    # The first reply does not give the second word away, so that can come only from the restored state.
    talk += [{"role": "assistant", "content": recalled.text}]
    talk += [_user("What is the second secret word? Reply with that word alone.")]
    return results | {Question.RESTORE: second in (await ask(completion(talk, 16))).text.lower()}
