"""How to use this node from another machine, as `up` and `status` say it."""

from ds4ctl.api.status import Status


def remote_access(status: Status) -> str | None:
    if not status.server.network_urls:
        return None
    first, *others = status.server.network_urls
    key = " --key-file FILE" if status.proxy and status.proxy.key_file else ""
    # With no backticks, the command does not get this node's --home added to it.
    lines = [f"ds4ctl launch claude --url {first}{key}"]
    if key:
        lines.append("FILE is a copy of the key on that machine.")
    if others:
        lines.append(f"It is also at {', '.join(others)}.")
    return "\n".join(lines)
