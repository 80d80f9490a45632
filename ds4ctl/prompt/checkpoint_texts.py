"""The prompts inside a cache directory's checkpoints. The server may delete any of them at any moment."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ds4ctl.ds4 import kv
from ds4ctl.errors import BadInput
from ds4ctl.prompt.matching import Checkpoint
from ds4ctl.prompt.template import Template, from_prompts


def checkpoint_text(path: Path) -> bytes:
    try:
        with kv.opened(os.path.realpath(path)) as descriptor:
            # The file is judged by its content, so that a copy under any name can be read.
            size = os.fstat(descriptor).st_size
            problem, header = kv.parse_header(os.pread(descriptor, 64, 0), size)
            if header and header.version == 2:
                problem, header = kv.inspect(str(path.parent), path.name, os.fstat(descriptor))[-2:]
            if not header or size < header.payload_offset:
                raise BadInput(
                    f"{path} holds no whole prompt ({problem}).", "`ds4ctl cache ls` lists the checkpoints."
                )
            return b"".join(kv.text_blocks(descriptor, header))
    except OSError as error:
        hint = (
            "It may have been evicted." if isinstance(error, FileNotFoundError) else "Name a checkpoint file."
        )
        raise BadInput(f"Cannot read {path}: {error.strerror}.", hint) from error
    except ValueError as error:
        raise BadInput(f"Cannot read the text of {path}: {error}.") from error


def read_text(directory: Path, name: str) -> bytes:
    """Empty if the file has gone or is damaged."""
    with suppress(BadInput):
        return checkpoint_text(directory / name)
    return b""


def read_template(directory: Path, newest_first: Iterable[Checkpoint]) -> Template:
    return from_prompts((read_text(directory, c.name), c.ctx_size) for c in newest_first if c.in_format)
