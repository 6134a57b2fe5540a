"""Write a command's `--help` page, without importing Hydra or, unless a plugin does, PyTorch."""

import textwrap

import yaml

from mercury.cli.configs import CONF, ConfigEntry, config_entries, format_value
from mercury.cli.options import declared_options
from mercury.registry import plugin_classes
from mercury.schema import Option

_HELP_COLUMN = 34
_PAGE_WIDTH = 110
_FOOTER = (
    "These are the defaults. Where one is null, the value in brackets applies unless a checkpoint"
    " has its own.\nAdd --cfg job to a command to see what it, or its experiment, sets."
)


def help_page(config_name: str, arguments: list[str]) -> str:
    """Return the page. A choice among `arguments`, such as task=gsm8k, shows its own options."""
    choices = {}
    for argument in arguments:
        group, _, choice = argument.partition("=")
        choices[group] = choice
    entries = config_entries(config_name, choices)
    for name, declared in declared_options(config_name).items():
        entries[name] = ConfigEntry("null", _describe(name, declared))

    config = yaml.safe_load((CONF / f"{config_name}.yaml").read_text("utf-8"))
    lines = [config["hydra"]["help"]["template"].rstrip(), ""]
    for name, entry in entries.items():
        setting = f"  {name}={entry.default}  ".ljust(_HELP_COLUMN)
        lines += textwrap.wrap(
            setting + entry.help, _PAGE_WIDTH, subsequent_indent=" " * _HELP_COLUMN
        )
    return "\n".join([*lines, "", _FOOTER])


def _describe(name: str, declared: Option) -> str:
    """Return a declared option's help text, followed by its default in brackets."""
    text = declared.help
    if name == "sampler" and (samplers := plugin_classes("sampler")):
        text += f"; from plugins, {', '.join(samplers)}"
    if declared.default in (None, (), {}):
        return text
    return f"{text} ({format_value(declared.default)})".lstrip()
