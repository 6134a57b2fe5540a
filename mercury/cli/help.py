"""`--help`, from the files in `conf/`. Hydra's own drops their comments, and takes seconds."""

import re
import textwrap
from pathlib import Path

import yaml

from mercury.cli.configs import CONF, TABLE, choices

_OPTION = re.compile(r"( *)(\w+):\s*(.*?)\s*(?:#\s(.*))?")
_COLUMN = 34
_FOOT = (
    "These are the defaults. Add --cfg job to a command to see what it, or its experiment, sets."
)

Options = dict[str, tuple[str, str]]  # by name: the default, and what it means


def help_page(name: str, arguments: list[str]) -> str:
    """A choice among `arguments`, such as task=gsm8k, shows that choice's options."""
    chosen = dict(argument.partition("=")[::2] for argument in arguments)
    path = CONF / f"{name}.yaml"
    lines = [yaml.safe_load(path.read_text())["hydra"]["help"]["template"].rstrip(), ""]
    for option, (default, meaning) in _options(path, "", chosen).items():
        start = f"  {option}={default}".ljust(_COLUMN - 2) + "  "
        lines += textwrap.wrap(start + meaning, 110, subsequent_indent=" " * _COLUMN)
    return "\n".join([*lines, "", _FOOT])


def _options(path: Path, prefix: str, chosen: dict[str, str]) -> Options:
    text, options = path.read_text("utf-8"), Options()
    for entry in (yaml.safe_load(text) or {}).get("defaults", ()):
        if isinstance(entry, dict):
            ((group, default),) = entry.items()
            if not group.startswith("override "):
                options |= _group(path.stem, group, chosen.get(group, default))
        elif entry != "_self_":
            stem = entry.partition("@")[0]
            folder, _, name = (
                stem if stem.startswith("/") else f"{prefix[:-1]}/{stem}"
            ).rpartition("/")
            if found := choices(folder.lstrip("/")).get(name):
                options |= _options(found, prefix, chosen)
    above: list[str] = []
    for match in filter(None, map(_OPTION.fullmatch, text.splitlines())):
        indent, key, default, meaning = match.groups("")
        above[len(indent) // 2 :] = [key]
        name = prefix + ".".join(above)
        if above[0] not in ("defaults", "hydra") and (default or meaning):
            inherited = re.sub(r" ?\(.*\)$", "", options.get(name, ("", ""))[1])  # less its default
            options[name] = default or "...", meaning or inherited
    return options


def _group(command: str, group: str, choice: str | None) -> Options:
    files = choices(group)
    if group == "experiment":
        own = [name for name in files if name.startswith(TABLE) == (command == "evaluate")]
        return {group: (choice or "null", f"one of {', '.join(own)}")}
    options = {group: (choice or "null", f"one of {', '.join(files)}")}
    if choice in files:
        options |= _options(files[str(choice)], f"{group}.", {})
        options.pop(f"{group}.name", None)
    return options
