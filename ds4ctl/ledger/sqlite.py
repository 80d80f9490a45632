"""The one place that imports sqlite-utils.

It imports numpy and pandas whenever they are installed, only to learn their column types. ds4ctl stores
neither, and they would take memory that the model could use. So they are hidden while sqlite-utils loads:
Python refuses to import a module whose entry in `sys.modules` is None.
"""

import sys

_hidden = [name for name in ("numpy", "pandas") if name not in sys.modules]
sys.modules.update(dict.fromkeys(_hidden))  # type: ignore[arg-type]
try:
    from sqlite_utils import Database, Migrations
finally:
    for _name in _hidden:
        del sys.modules[_name]

__all__ = ["Database", "Migrations"]
