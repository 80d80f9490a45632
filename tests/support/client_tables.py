"""The manual's tables of the clients' settings."""

import re

from ds4ctl.clients.table import CLIENTS, Purpose

_PLACE = re.compile(r"(<!-- Written by `make docs`: clients -->\n).*?(<!-- End -->)", re.DOTALL)


def _section(client):
    channel = client.channel.replace("a variable", f"`{client.json_variable}`")
    yield f"### {client.title}\n"
    yield (
        f"`{client.package}` {client.version_tried} needs a context of {client.smallest_context:,}. "
        f"It is set up with {channel}."
    )
    yield "\n| So that it | Settings |\n|---|---|"
    for purpose in Purpose:
        if purpose == Purpose.CONNECT:
            continue
        if settings := [f"`{s.name}={s.value}`" for s in client.settings if s.purpose == purpose]:
            yield f"| {purpose} | {', '.join(settings)} |"


def with_client_tables(page):
    tables = "\n\n".join("\n".join(_section(client)) for client in CLIENTS.values())
    return _PLACE.sub(lambda found: f"{found[1]}{tables}\n{found[2]}", page)
