"""Changing one setting in config.toml, and leaving the rest as its owner wrote it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds4ctl.config.load import bad_value, check_settings, parse_config
from ds4ctl.config.schema import is_variable, known_key, split_key, value_type_of
from ds4ctl.config.settings import Config
from ds4ctl.config.toml_file import Document, Key, decode, format_key, format_value, parse_toml, read_file
from ds4ctl.errors import BadInput, BadValue, Failed
from ds4ctl.files import exclusive_lock, write_atomically
from ds4ctl.privacy import make_private
from ds4ctl.text import without_passwords

_LONGEST_LIST_ON_A_LINE = 200


def typed_setting(dotted_key: str, text: str) -> Any:
    """The TOML value that a word on the command line stands for, checked."""
    key = known_key(dotted_key)
    value_type = value_type_of(key)
    try:
        if value_type is None:
            return text
        value = value_type.from_word(text)
        value_type.check(value, Path())
        return value
    except BadValue as error:
        problem = bad_value(key, error)
        raise BadInput(problem.message, problem.hint) from None


def set_setting(path: Path, dotted_key: str, value: Any) -> None:
    """Refuses a change that adds a problem. Problems that other keys already had do not stand in its way."""
    set_settings(path, {dotted_key: str(value) if isinstance(value, Path) else value})


def set_settings(path: Path, values: Mapping[str, Any]) -> None:
    """Makes all the changes in one write, or none. A value of None removes its key."""
    _edit(path, {known_key(dotted_key): value for dotted_key, value in values.items()})


def unset_setting(path: Path, dotted_key: str) -> bool:
    """Whether the file had the key. A misspelt key, or a whole section, can be removed too."""
    removed = _edit(path, {split_key(dotted_key): None})
    if not removed:
        known_key(dotted_key)
    return removed


def config_after(path: Path, dotted_key: str, value: Any) -> Config | None:
    """The config as it would be with this value, or with the key removed. None if it would be invalid."""
    try:
        document = decode(read_file(path), path)
        return parse_config(document.encode(_rewrite(document.text, split_key(dotted_key), value)), path)
    except (ValueError, TypeError, LookupError, RecursionError, BadInput):
        return None


@contextmanager
def editing(path: Path) -> Iterator[None]:
    """One editor at a time. The lock is on the folder, because each edit replaces the file."""
    folder = Path(os.path.realpath(path)).parent
    if not os.path.isdir(folder):
        read_file(path)  # Raises the error that says why there is no config.
    try:
        with exclusive_lock(folder):
            yield
    except OSError as error:
        raise Failed(
            f"Cannot write {path}: {error.strerror}.", "Check the folder's permissions and free space."
        ) from error


def require_writable(path: Path) -> None:
    """For a change that is written only after the server has been stopped for it."""
    with editing(path):
        write_atomically(path, read_file(path))


def _edit(path: Path, values: Mapping[Key, Any]) -> bool:
    with editing(path):
        document = decode(read_file(path), path)
        text = document.text
        for key, value in values.items():
            text = _edited(document, text, key, value, path)
        if text != document.text:
            if without_passwords(text) != text:
                make_private(path.resolve())
            write_atomically(path, document.encode(text))
        return text != document.text


def _edited(document: Document, text: str, key: Key, value: Any, path: Path) -> str:
    before = parse_toml(text, path)
    wanted = _changed(before, key, list(value) if isinstance(value, tuple) else value)
    _refuse_new_problems(before, wanted, key if value is not None else None, path)
    if repr(wanted) == repr(before):
        return text
    try:
        text = _rewrite(text, key, value)
        written = decode(document.encode(text), path).text
        reads_back = _flattened(parse_toml(written, path)) == _flattened(wanted)
    except (ValueError, TypeError, LookupError, RecursionError, BadInput):
        reads_back = False
    if not reads_back:
        raise BadInput(f"Cannot safely change {format_key(key)} in {path}.", "Edit the file by hand.")
    return text


def _changed(table: Any, key: Key, value: Any) -> Any:
    """A copy with the key set, or removed if the value is None."""
    name = key[0]
    if value is None and not (isinstance(table, dict) and name in table):
        return table
    copy = dict(table) if isinstance(table, dict) else {}
    copy[name] = _changed(copy.get(name), key[1:], value) if key[1:] else value
    if copy[name] is None:
        del copy[name]
    return copy


def _flattened(table: dict[str, Any], prefix: Key = ()) -> dict[Key, str]:
    """The values, without order or empty tables, in a form where NaN equals itself."""
    values: dict[Key, str] = {}
    for name, item in table.items():
        key = (*prefix, name)
        values |= _flattened(item, key) if isinstance(item, dict) else {key: repr(item)}
    return values


def _refuse_new_problems(before: dict[str, Any], after: dict[str, Any], key: Key | None, path: Path) -> None:
    old = {problem.key for problem in check_settings(before, path)[1]}
    setting = key[:-1] if key and is_variable(key) else key
    for problem in check_settings(after, path)[1]:
        if problem.key not in old or problem.key == setting:
            raise BadInput(problem.message, f"{problem.hint} The config was not changed.".lstrip())


def _rewrite(text: str, key: Key, value: Any) -> str:
    import tomlkit  # It is slow to import, and the daemon seldom needs it.

    document = tomlkit.parse(text if text.endswith("\n") or not text else text + "\n")
    table: Any = document
    for depth, name in enumerate(key[:-1], start=1):
        if not isinstance(table.get(name), dict):
            holds_variables = depth == len(key) - 1 and is_variable(key)
            is_inline = isinstance(table, tomlkit.items.InlineTable) or holds_variables
            table[name] = tomlkit.inline_table() if is_inline else tomlkit.table()
        table = table[name]
    if value is None:
        del table[key[-1]]
    else:
        item = tomlkit.value(format_value(value))
        if isinstance(item, tomlkit.items.Array) and len(item.as_string()) > _LONGEST_LIST_ON_A_LINE:
            item.multiline(True)
        table[key[-1]] = item
    return tomlkit.dumps(document)
