"""Named schedules, rules and tasks, and the users' folders that add to them.

Only the environment can name such a folder, so opening a checkpoint never brings in code of its
own. The environment also reaches every process that a command starts.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from mercury.errors import MercuryError, first_line

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry]):
    """The plugins are imported at the first look."""

    def __init__(self, kind: str, entries: Mapping[str, Entry] | None = None) -> None:
        self._kind, self._entries = kind, dict(entries or {})
        self._origins: dict[str, str] = {}

    def add(self, name: str, entry: Entry, origin: str) -> None:
        """The same `origin` may add a name again, as a notebook's cell does."""
        if name in self._entries and self._origins.get(name) != origin:
            raise MercuryError(f"there is a {self._kind} named '{name}' already")
        self._entries[name], self._origins[name] = entry, origin

    def __getitem__(self, name: str) -> Entry:
        _import_plugins(*plugin_folders())
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        _import_plugins(*plugin_folders())
        return iter(self._entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def plugin_folders() -> list[Path]:
    named = filter(None, os.environ.get("MERCURY_PLUGINS", "").split(os.pathsep))
    folders = [Path(name).expanduser().resolve() for name in named]
    for folder in (folder for folder in folders if not folder.is_dir()):
        raise MercuryError(f"MERCURY_PLUGINS names {folder}, which is no folder")
    return folders


@functools.cache
def _import_plugins(*folders: Path) -> None:
    """By their own names, so that what they define can be pickled for a worker."""
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        for path in sorted(folder.glob("[!._]*.py")):
            try:
                module = importlib.import_module(path.stem)
            except Exception as error:  # it is the user's code
                kind = type(error).__name__
                raise MercuryError(f"plugin {path}: {kind}: {first_line(error)}") from error
            if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
                raise MercuryError(f"plugin {path} has the name of another module; rename it")
