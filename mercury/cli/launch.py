"""Run a job under Hydra, and hand it plain values.

Hydra's errors become one line that names the nearest valid option. Values that its grammar cannot
parse, such as a path with brackets, are quoted first.
"""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mercury.cli.configs import CONF, TABLE, choices
from mercury.errors import MercuryError, first_line, unknown
from mercury.logs import log_to_stderr
from mercury.registry import plugin_folders

_PATHS = {"run_dir", "checkpoint", "init_from", "prompts", "output", "predictions"}
_PATHS |= {"data.path", "data.validation_path", "data.cache_dir", "task.path"}
_PATHS |= {"tokenizer", "data.tokenizer", "task.shots_path", "task.judge", "trace"}


class Job(NamedTuple):
    values: dict[str, Any]
    swept: str  # what sets this job apart in a sweep, as a folder name; empty outside a sweep

    def run_dir(self) -> Path:
        if not isinstance(self.values["run_dir"], str):
            raise MercuryError(f"run_dir must be a path, got {self.values['run_dir']!r}")
        if Path(self.values["run_dir"]).is_file():
            raise MercuryError(f"run_dir={self.values['run_dir']} is a file; give a folder")
        return Path(self.values["run_dir"], self.swept)


def launch(
    name: str, arguments: list[str], work: Callable[[Job], None], sweeps: bool = True
) -> None:
    typed, swept = list(sys.argv), set[str]()
    arguments = _flags_first(arguments, name)
    sweeping = not {"-m", "--multirun"}.isdisjoint(arguments)
    if sweeping and not sweeps:
        raise MercuryError(f"{name} takes one value per option; sweeps are for evaluate and train")

    for choice in (a.partition("=")[2] for a in arguments if a.startswith("experiment=")):
        own = "evaluate" if choice.startswith(TABLE) else "train"
        if (own == "evaluate") != (name == "evaluate") and choice in choices("experiment"):
            raise MercuryError(f"experiment={choice} is for mercury {own}")

    for group in (x.name for folder in plugin_folders() for x in folder.iterdir() if x.is_dir()):
        choices(group)  # or Hydra would pass over one that has a built-in's name

    launcher, refusals = os.getpid(), list[Exception]()

    def job(config: DictConfig) -> None:
        log_to_stderr()  # A launcher such as submitit runs this in a new process.
        sys.argv = typed  # DDP starts the other ranks with it
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        try:
            work(Job(values, _job_name(swept)))
        except (MercuryError, OSError) as error:
            if os.getpid() != launcher:
                raise
            refusals.append(error)  # raised later, or Hydra would print a line of its own

    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints the error and exits by itself
    try:
        sys.argv = [typed[0], *(_prepared(argument, sweeping, swept) for argument in arguments)]
        if folders := [QuotedString(f"file://{x}", Quote.single) for x in plugin_folders()]:
            sys.argv.append(f"hydra.searchpath=[{','.join(x.with_quotes() for x in folders)}]")
        hydra.main(str(CONF), name, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        untasked = not any(
            argument.startswith(("task=", "experiment=table")) for argument in arguments
        )
        if untasked and "override 'task.path'" in str(error):
            raise MercuryError("task.path needs its task, such as task=gsm8k") from error
        raise _explained(error) from error
    finally:
        sys.argv = typed
    if refusals:
        raise refusals[0]


def _flags_first(arguments: list[str], name: str) -> list[str]:
    """Hydra takes no options on both sides of a flag, and prints pages for a stray word."""
    own_flags = ["--prompt", "--stop"] if name == "sample" else []
    known = get_args_parser()._option_string_actions
    flags, options, takes_word = [], [], False
    for argument in arguments:
        key = argument.partition("=")[0]
        if argument.startswith("-"):
            if key not in known and difflib.get_close_matches(key, own_flags, cutoff=0.75):
                raise unknown("flag", key, own_flags)
            if key not in known:
                option = key.lstrip("-").replace("-", "_")
                raise MercuryError(f"unknown flag '{key}'; for an option, write {option}=VALUE")
            flags.append(argument)
        elif key != argument or argument.startswith("~"):
            options.append(argument)
        elif takes_word:
            flags.append(argument)
        elif os.path.isfile(f"{argument}/config.json"):  # noqa: PTH113 (it may be any text)
            key = "init_from" if name in ("train", "data") else "checkpoint"
            raise MercuryError(f"unexpected '{argument}': write {key}={argument}")
        else:
            raise MercuryError(f"unexpected '{argument}': write name=value, with text in quotes")
        takes_word = argument in known and known[argument].nargs != 0
    return flags + options


def _prepared(argument: str, sweeping: bool, swept: set[str]) -> str:
    key, equals, value = argument.partition("=")
    if argument.startswith("-") or not equals:
        return argument
    is_path = re.sub(r"^\+*rows\.\w+\.", "", key) in _PATHS
    if is_path:
        value = os.path.expanduser(value)  # noqa: PTH111 (Path would rewrite the rest of the text)
    quoted = f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return quoted
    if override.is_sweep_override() and (sweeping or not is_path):
        if not sweeping:
            raise MercuryError(
                f"{argument} has several values: give one, or sweep with -m in train and evaluate"
            )
        swept.add(override.key_or_group)
    elif is_path and value != "null" and value[:1] not in ("'", '"'):
        return quoted  # a folder named 2024 is not a number
    return f"{key}={value}"


def _job_name(swept: set[str]) -> str:
    state = HydraConfig.get()
    if state.mode != RunMode.MULTIRUN:
        return ""
    swept = swept | set(state.sweeper.get("params") or ())
    own = [item for item in state.overrides.task if item.partition("=")[0].lstrip("+") in swept]
    return re.sub(r"[^\w=,.+-]+", "_", ",".join(own)) or str(state.job.num)


def _explained(error: Exception) -> MercuryError:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        return unknown(group, choice, error.options)
    node = getattr(error.__cause__, "parent_node", None)
    missing = re.match(r"Could not override '([^']+)'", str(error))
    if missing and isinstance(node, DictConfig):
        groups = [folder.name for folder in CONF.iterdir() if folder.name in (*node, "experiment")]
        return unknown("option", missing[1], {*_names(node._get_root()), *groups})
    return MercuryError(first_line(error))


def _names(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items_ex(resolve=False):
        if not isinstance(value, DictConfig):
            yield prefix + key
        elif key != "hydra":
            yield from _names(value, f"{prefix}{key}.")
