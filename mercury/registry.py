"""Named classes that users can add to, and the folders that hold their plugins.

Only the environment can name such a folder, so opening a checkpoint never brings in code of its
own. The environment also reaches every process that a command starts.
"""

import functools
import importlib
import os
import sys
from abc import ABC
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from mercury.errors import MercuryError, first_line
from mercury.schema import Checked, Option, options_of, unchecked_fields

Entry = TypeVar("Entry")

_REGISTRIES: dict[str, "Registry[Any]"] = {}  # by kind, once the module of that kind is imported


class Registry(Mapping[str, Entry]):
    """The classes of one `kind`, such as "schedule", by name. Reading it imports the plugins."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Entry] = {}
        self._modules: dict[str, str] = {}  # for each name, the module that added it
        _REGISTRIES[kind] = self

    def add(self, name: str, entry: Entry, module: str) -> None:
        """Add `entry`. The same `module` may add a name again, as a notebook's cell does."""
        if name in self._entries and self._modules.get(name) != module:
            raise MercuryError(f"there is a {self.kind} named '{name}' already")
        self._entries[name] = entry
        self._modules[name] = module

    def added_by_users(self) -> dict[str, Entry]:
        """Return the entries that are not built in."""
        return {
            name: x for name, x in self.items() if not self._modules[name].startswith("mercury.")
        }

    def __getitem__(self, name: str) -> Entry:
        import_plugins()
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        import_plugins()
        return iter(self._entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Registered(Checked, ABC):
    """The base of every kind of class that is chosen by name.

    A subclass is a dataclass. Its `name` selects it, and its fields are its options.
    """

    name: ClassVar[str]
    registry: ClassVar[Registry[Any]]  # set by the base class of each kind

    @classmethod
    def add_to_registry(cls) -> None:
        """A kind may override this, to refuse more or to register the class in another form."""
        cls.registry.add(cls.name, cls, cls.__module__)


Class = TypeVar("Class", bound=type[Registered])


def register_class(cls: Class) -> Class:
    """Check that `cls` is complete and that its options have types that can be checked; add it."""
    if "name" not in vars(cls) or "__dataclass_fields__" not in vars(cls):
        raise MercuryError(f"{cls.__name__} needs a name, and @dataclass below @register")
    if missing := sorted(cls.__abstractmethods__):
        raise MercuryError(f"{cls.__name__} needs a method '{missing[0]}'")
    if not cls.__module__.startswith("mercury.") and (unchecked := unchecked_fields(cls)):
        raise MercuryError(
            f"{cls.__name__}.{unchecked[0]} must be int, float, bool, str, dict, a Literal,"
            " or tuple[X, ...] or X | None of those"
        )
    cls.add_to_registry()
    return cls


def plugin_classes(kind: str) -> dict[str, Any]:
    """Return the users' classes of one kind by name. Without plugins this imports nothing."""
    import_plugins()
    return _REGISTRIES[kind].added_by_users() if kind in _REGISTRIES else {}


def plugin_options(kind: str) -> dict[str, Option]:
    """Return the options that the users' classes of one kind declare, by name."""
    return {
        name: declared._replace(help=f"for {kind}={owner}: {declared.help}".rstrip(": "))
        for owner, cls in plugin_classes(kind).items()
        for name, declared in options_of(cls).items()
    }


def plugin_folders() -> list[Path]:
    """Return the folders that MERCURY_PLUGINS names."""
    named = filter(None, os.environ.get("MERCURY_PLUGINS", "").split(os.pathsep))
    folders = [Path(name).expanduser().resolve() for name in named]
    for folder in folders:
        if not folder.is_dir():
            raise MercuryError(f"MERCURY_PLUGINS names {folder}, which is no folder")
    return folders


def import_plugins() -> None:
    """Import the files of the plugin folders, unless that has been done."""
    _import_folders(*plugin_folders())


@functools.cache
def _import_folders(*folders: Path) -> None:
    """Import each file by its own name, so that what it defines can be pickled for a worker."""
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
