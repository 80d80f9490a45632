"""What the Makefile runs in place of a compiler: `link.py BACKEND` writes ./ds4-server.

The result is a shell line that execs this Python on the zip archive that follows it. Like a real binary it
is one process, needs nothing from the tree, and does not change when the tree does.
"""

import importlib.util
import json
import marshal
import shlex
import sys
import zipfile
from pathlib import Path


def link(package: Path, profile: dict[str, str], output: Path) -> None:
    unfinished = output.with_suffix(".o")
    unfinished.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$0" "$@"\n')
    with zipfile.ZipFile(unfinished, "a") as archive:
        archive.writestr("__main__.py", f"from {package.name}.__main__ import main\nmain(**{profile!r})\n")
        for source in sorted(package.glob("*.py")):
            name = f"{package.name}/{source.name}"
            print(f"compile {name}")
            code = compile(source.read_bytes(), name, "exec")
            archive.writestr(f"{name}c", importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code))
    unfinished.chmod(0o755)
    unfinished.replace(output)


if __name__ == "__main__":
    settings = json.loads(Path("simulation.json").read_text()) | {"backend": sys.argv[1]}
    link(Path(__file__).parent, settings, Path("ds4-server"))
