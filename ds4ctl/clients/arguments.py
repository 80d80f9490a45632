"""Reading the arguments that the user gave for a client."""

from collections.abc import Sequence
from itertools import takewhile

from ds4ctl.clients.table import Client
from ds4ctl.errors import BadInput


def check_arguments(client: Client, args: Sequence[str]) -> None:
    for word in takewhile("--".__ne__, args):
        if (name := word.partition("=")[0] if word.startswith("--") else word) in client.refused:
            raise BadInput(
                f"With {name}, {client.title} could send your prompts elsewhere than to this node.",
                f"Leave it out, or run `{client.name}` without ds4ctl.",
            )


def split_flag(args: Sequence[str], long: str, short: str | None = None) -> tuple[list[str], list[str]]:
    """The values that the user gave to a flag, and the other arguments."""
    values, others, words = [], [], iter(args)
    for word in words:
        if word == "--":
            others += [word, *words]
        elif word in (long, short):
            values.append(next(words, ""))
        elif word.startswith(f"{long}="):
            values.append(word.removeprefix(f"{long}="))
        elif short and word.startswith(short):
            values.append(word.removeprefix(short).removeprefix("="))
        else:
            others.append(word)
    return values, others
