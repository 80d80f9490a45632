"""The part of a remedy that depends on which clients send the requests."""

from collections import Counter
from collections.abc import Collection, Mapping

from ds4ctl.clients.table import CLIENTS, Purpose

_OTHER = "other"


def client_name(user_agent: str) -> str:
    """Its name in the table of clients, from a product such as `claude-cli/2.1.358`."""
    word = user_agent.lower().replace("_", "-").replace("/", "-").partition("-")[0]
    return word if word in CLIENTS else _OTHER


def named(clients: Counter[str]) -> str:
    """Those at fault, as the subject of a sentence."""
    names = [name for name, _ in clients.most_common()]
    return " and ".join([*names[:2], "others"] if len(names) > 3 else names) or "the client"


def advice_for(clients: Collection[str], advice: Mapping[str, str]) -> str:
    """Sentences for the clients at fault, each after a space. With no proxy to name them, for all."""
    seen = {client_name(client) for client in clients}
    return "".join(
        f" In {CLIENTS[name].title}, {text}." for name, text in advice.items() if not seen or name in seen
    )


def settings_advice(purpose: Purpose, wait_ms: int = 3_600_000) -> dict[str, str]:
    """By the client's name, for those that have a setting for this purpose."""
    advice = {}
    for client in CLIENTS.values():
        settings = [f"{each.name}={each.value}" for each in client.settings if each.purpose == purpose]
        if settings:
            text = " and ".join(settings).replace("$model", "MODEL").replace("$wait_ms", str(wait_ms))
            advice[client.name] = f"set {text}"
    return advice
