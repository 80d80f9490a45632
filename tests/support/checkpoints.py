"""Hand-made checkpoints and log lines, for cases that no capture has."""

import hashlib
import struct
import time

from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.ds4.log.parser import LogParser

MIB = 2**20
NOW = 1_798_200_000


def write_checkpoint(
    directory, text, tokens=1000, size=MIB, hits=0, created=None, abi=2, version=1, ctx=4096
):
    """A sparse `cold` checkpoint of exactly `size` bytes."""
    text, created = text.encode(), int(created or time.time())
    fields = (
        version,
        2,
        1,
        0,
        0,
        tokens,
        hits,
        ctx,
        abi,
        created,
        created,
        size - 52 - len(text),
        len(text),
    )
    path = directory / f"{hashlib.sha1(text).hexdigest()}.kv"
    with open(path, "wb") as file:
        file.write(struct.pack("<3sBBBBBIIIB3xQQQI", b"KVC", *fields) + text)
        file.write(struct.pack("<4s12I", b"DSV4", 2, 0, 0, 0, 0, 0, tokens, 0, 0, 0, 0, 0))
        file.truncate(size)
    return path


def stamped(*bodies, at=None):
    stamp = time.strftime("%m%d %H:%M:%S", time.localtime(at))
    return "".join(f"{stamp} ds4-server: {body}\n" for body in bodies)


def stored(tokens=1000, size=MIB):
    return f"kv cache stored tokens={tokens} trimmed=0 reason=cold size={size / MIB:.2f} MiB save=5.0 ms"


def evicted(path=None, tokens=1000, size=MIB, hits=0):
    fields = f"tokens={tokens} hits={hits} size={size / MIB:.2f} MiB"
    return (
        f"kv cache evicted reason=disk-cache-full {fields} file={path}"
        if path
        else f"kv cache evicted {fields}"
    )


def fold(text):
    """The chronicle of a whole log, and its events."""
    event_builder = EventBuilder()
    events = event_builder.fold(LogParser(NOW).parse(text.splitlines()))
    return event_builder, events + event_builder.end_run()
