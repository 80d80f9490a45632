"""Turning the system messages that follow a conversation's first reply into user text.

ds4 moves every system message to the front of the prompt, so a late one costs the whole cache.
"""

from ds4ctl.proxy.reading import Kind, Message, Reading


def inline_late_system_messages(reading: Reading) -> None:
    """A late message that stands among a turn's calls and results goes after the last of those results."""
    ordered, put_off = list[Message](), list[Message]()
    previous, has_reply = Kind.OTHER, False
    for message in reading.messages:
        kind = message.kind
        if kind is Kind.SYSTEM and has_reply:
            reading.set_field(message, "role", lambda _: b'"user"')
            put_off.append(Message(Kind.OTHER, message.start, message.stop))
            continue
        if put_off and kind is not Kind.RESULT and not (kind is Kind.CALL and previous is Kind.CALL):
            ordered += put_off
            put_off = []
        ordered.append(message)
        previous, has_reply = kind, has_reply or kind in (Kind.REPLY, Kind.CALL)
    reading.messages = ordered + put_off
