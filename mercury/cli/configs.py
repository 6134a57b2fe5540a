"""Find the config files, in `conf/` and in the plugin folders, and read the options in them.

This module reads the files without Hydra, which drops their comments and takes a second to import.
The comment after a key is that option's help text.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mercury.errors import MercuryError
from mercury.registry import plugin_classes, plugin_folders
from mercury.schema import options_of

_PACKAGE = Path(__file__).resolve().parent.parent
# An installed package holds a copy of the checkout's `conf/`.
CONF = _PACKAGE / "_conf" if (_PACKAGE / "_conf").is_dir() else _PACKAGE.parent / "conf"

# The config groups in which the name of a plugin's class is a choice, even with no YAML file.
CLASS_GROUPS = ("schedule", "task", "loss", "reward")
# The configs that hold the options of a training run.
TRAINING_CONFIGS = ("train", "data", "info_training")

_KEY_LINE = re.compile(r"(?P<indent> *)(?P<key>\w+):\s*(?P<default>.*?)\s*(?:#\s(?P<help>.*))?")
_DEFAULT_IN_BRACKETS = re.compile(r" ?\(.*\)$")


class ConfigEntry(NamedTuple):
    """One option of a command, as `--help` shows it."""

    default: str
    help: str


def group_files(group: str) -> dict[str, Path]:
    """Return the YAML files of a config group by name, including those of plugins."""
    files: dict[str, Path] = {}
    for root in (CONF, *plugin_folders()):
        for path in sorted((root / group).glob("*.yaml")):
            if files.setdefault(path.stem, path) != path:
                raise MercuryError(f"{path} has the name of another config; rename it")
    return files


def group_classes(group: str) -> dict[str, type]:
    """Return the plugin classes of a config group that no YAML file of their name describes."""
    if group not in CLASS_GROUPS:
        return {}
    files = group_files(group)
    return {name: cls for name, cls in plugin_classes(group).items() if name not in files}


def group_names() -> set[str]:
    """Return the name of every config group: the folders in `conf/` and in the plugin folders."""
    roots = (CONF, *plugin_folders())
    return {path.name for root in roots for path in root.iterdir() if path.is_dir()}


def is_evaluation_experiment(name: str) -> bool:
    """Return whether `experiment=name` is for `mercury evaluate`. The others are for training."""
    return name.startswith("table_")


def require_checkpoint_or_preset(checkpoint: str | None, model: Mapping[str, Any]) -> None:
    """Refuse a command that names neither a checkpoint nor a choice of the `model` group."""
    if checkpoint is None and not model:
        presets = sorted(group_files("model").keys() - {"inherit"})
        raise MercuryError(f"give checkpoint=FOLDER, or model= one of {', '.join(presets)}")


def format_value(value: Any) -> str:
    """Return a value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(format_value(item) for item in value)}]"
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, default=str)


def config_entries(config_name: str, choices: Mapping[str, str]) -> dict[str, ConfigEntry]:
    """Return the options in a command's YAML files, by their dotted names.

    `choices` maps a group to the user's choice, such as task to gsm8k. Any other group contributes
    the options of its default choice.
    """
    return _file_entries(CONF / f"{config_name}.yaml", "", choices)


def _file_entries(path: Path, group: str, choices: Mapping[str, str]) -> dict[str, ConfigEntry]:
    """Return the options of one file of `group`, after those of the files that it includes."""
    text = path.read_text("utf-8")
    entries: dict[str, ConfigEntry] = {}
    for included in (yaml.safe_load(text) or {}).get("defaults", ()):
        if isinstance(included, dict):
            ((subgroup, default),) = included.items()
            if not subgroup.startswith("override "):
                entries |= _group_entries(path.stem, subgroup, choices.get(subgroup, default))
        elif included_path := _included_file(included, group):
            entries |= _file_entries(included_path, group, choices)

    keys: list[str] = []  # The keys that lead to the current line, one for each level of indent.
    for line in text.splitlines():
        if not (match := _KEY_LINE.fullmatch(line)):
            continue
        keys[len(match["indent"]) // 2 :] = [match["key"]]
        if keys[0] in ("defaults", "hydra") or not (match["default"] or match["help"]):
            continue
        name = ".".join([group, *keys] if group else keys)
        # A file that changes an included default keeps its help, without the old default.
        inherited_help = _DEFAULT_IN_BRACKETS.sub("", entries[name].help) if name in entries else ""
        entries[name] = ConfigEntry(match["default"] or "...", match["help"] or inherited_help)
    return entries


def _included_file(entry: str, group: str) -> Path | None:
    """Return the file that an entry of a defaults list names. `_self_`, for one, names none."""
    location = entry.partition("@")[0]
    if not location.startswith("/"):
        location = f"{group}/{location}"
    folder, _, name = location.rpartition("/")
    return group_files(folder.lstrip("/")).get(name)


def _group_entries(config_name: str, group: str, choice: str | None) -> dict[str, ConfigEntry]:
    """Return the entry that lists a group's choices, and the options of the chosen one."""
    files = group_files(group)
    names = [*files, *group_classes(group)]
    if group == "experiment":
        evaluates = config_name == "evaluate"
        names = [name for name in names if is_evaluation_experiment(name) == evaluates]
    entries = {group: ConfigEntry(choice or "null", f"one of {', '.join(names)}")}
    if choice is None or group == "experiment":
        return entries

    class_entries = _class_entries(group, choice)
    if choice not in files:
        return entries | class_entries
    for name, entry in _file_entries(files[choice], group, {}).items():
        if not entry.help and name in class_entries:
            entry = entry._replace(help=class_entries[name].help)
        entries[name] = entry
    entries.pop(f"{group}.name", None)
    return entries


def _class_entries(group: str, choice: str) -> dict[str, ConfigEntry]:
    """Return the fields of the plugin class that `group=choice` selects, if there is one."""
    cls = plugin_classes(group).get(choice) if group in CLASS_GROUPS else None
    if cls is None:
        return {}
    return {
        f"{group}.{name}": ConfigEntry(format_value(declared.default), declared.help)
        for name, declared in options_of(cls).items()
    }
