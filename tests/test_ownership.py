"""An object's fields are assigned only by the module that defines its class.

Outside the daemon, the fields of a plain record (a dataclass or a struct) may be filled in by its users. The
dashboard is not checked, since Textual's widgets are driven by assigning their attributes.
"""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "ds4ctl"


@cache
def nodes_of(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Subscript | ast.Attribute | ast.ClassDef)]


def assigned_attributes(tree):
    for node in nodes_of(tree):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if isinstance(node.value, ast.Attribute):
                yield node.value
        elif isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield node


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def record_fields(tree):
    for node in nodes_of(tree):
        if isinstance(node, ast.ClassDef):
            yield from (line.target.id for line in node.body if isinstance(line, ast.AnnAssign))


def foreign_assignments(sources):
    """Goes by the field's name, so a name that no module declares is taken to be a library's."""
    trees = {name: ast.parse(text) for name, text in sources.items()}
    owners = defaultdict(set)
    for name, tree in trees.items():
        fields = [attribute.attr for attribute in assigned_attributes(tree) if is_own(attribute)]
        for field in [*fields, *record_fields(tree)]:
            owners[field].add(name)
    in_records = {field for tree in trees.values() for field in record_fields(tree)}
    return [
        f"{name}:{attribute.lineno}: {ast.unparse(attribute)}"
        for name, tree in trees.items()
        for attribute in assigned_attributes(tree)
        if not is_own(attribute) and owners[attribute.attr] and name not in owners[attribute.attr]
        if name.startswith("daemon/") or attribute.attr not in in_records
    ]


@pytest.mark.parametrize("line", ["node.build = 1", "a, self._node.build = 1, 2", "node.build[0] += 1"])
def test_an_assignment_from_another_module_is_found(line):
    owner = "class Node:\n    def __init__(self):\n        self.build = None\n"
    assert len(foreign_assignments({"node": owner, "other": line})) == 1
    assert foreign_assignments({"node": owner + line}) == []


@pytest.mark.slow
def test_no_module_assigns_the_fields_of_another():
    paths = [path for path in SOURCE.rglob("*.py") if not path.is_relative_to(SOURCE / "tui")]
    sources = {str(path.relative_to(SOURCE)): path.read_text() for path in paths}
    assert foreign_assignments(sources) == []
