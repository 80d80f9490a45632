"""The server's settings that change what the model computes from a prompt. No checkpoint records them."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ds4ctl.ds4.flags import flag_value, working_directory

_STEERING_FILE = "--dir-steering-file"
_STEERING_SCALES = ("--dir-steering-ffn", "--dir-steering-attn")
# ds4 does not read DS4CTL_CACHE_TAG. It stands for any setting that is not known here.
_VARIABLE = re.compile(r"DS4_\w*(YARN|ABLATE)\w*|DS4_GLM_PREFILL_TRUNC|DS4CTL_CACHE_TAG")


def state_settings(args: Sequence[str], environment: Mapping[str, str], cwd: Path) -> dict[str, str]:
    """Each such flag or variable that is set, with its value. It blocks."""
    found = {name: value for name, value in environment.items() if value and _VARIABLE.fullmatch(name)}
    if file := flag_value(args, _STEERING_FILE):
        found[_STEERING_FILE] = _content_digest(working_directory(args, cwd) / file) or file
        found |= {flag: value for flag in _STEERING_SCALES if (value := flag_value(args, flag))}
    return {name: _one_spelling(value) for name, value in sorted(found.items())}


def _content_digest(path: Path) -> str | None:
    with suppress(OSError):
        if os.path.isfile(path):
            with path.open("rb") as file:
                return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def _one_spelling(value: str) -> str:
    """2 and 2.0 are the same factor."""
    return re.sub(r"\A(-?[0-9]+)\.0*\Z", r"\1", value)
