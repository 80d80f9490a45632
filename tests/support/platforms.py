"""Imitating other systems. These prove how ds4ctl reacts, and nothing about those systems."""

import sys
from pathlib import Path
from types import SimpleNamespace


def add_quirks(node, *quirks):
    """For the node's later processes. tests/support/mac/sitecustomize.py has the quirks."""
    node.env["PYTHONPATH"] = str(Path(__file__).with_name("mac"))
    node.env["DS4CTL_TEST_QUIRKS"] = " ".join(quirks)


def as_darwin(monkeypatch, *modules):
    """Only these modules are told, since psutil and the standard library must go on working."""
    for module in modules:
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin", executable=sys.executable))


def write_tool(folder, name, script):
    """A shell script that stands in for a program. Returns the folder, for the PATH."""
    tools = folder / "tools"
    tools.mkdir(exist_ok=True)
    (tools / name).write_text(f"#!/bin/sh\n{script}\n")
    (tools / name).chmod(0o755)
    return tools


def add_tool(node, name, script):
    node.env["PATH"] = f"{write_tool(node.folder, name, script)}:{node.env['PATH']}"
