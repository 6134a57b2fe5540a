"""Run a command's jobs under Hydra, and hand each one plain Python values.

The arguments are checked first, and values that Hydra's grammar cannot parse, such as a path with
brackets, are quoted. Hydra's errors become one line that names the nearest valid option.
"""

import difflib
import glob
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mercury.cli.configs import (
    CONF,
    TRAINING_CONFIGS,
    group_files,
    group_names,
    is_evaluation_experiment,
)
from mercury.cli.generated_configs import generated_configs
from mercury.errors import MercuryError, first_line, unknown
from mercury.logs import log_to_stderr
from mercury.registry import plugin_folders

logger = logging.getLogger(__name__)

# The options that name a file or a folder. Their values are text, even if they look like numbers.
_PATH_OPTIONS = {
    *("run_dir", "checkpoint", "init_from", "tokenizer", "draft_model"),
    *("prompts", "predictions", "output", "trace"),
    *("data.path", "data.validation_path", "data.cache_dir", "data.tokenizer"),
    *("task.path", "task.shots_path", "task.judge"),
}
_GLOB = re.compile(r"glob\((.+)\)")
_TABLE_ROW_PREFIX = re.compile(r"^\+*rows\.\w+\.")


class Job(NamedTuple):
    """One run of a command. A sweep has a job for each combination of the swept values."""

    values: dict[str, Any]
    # The swept values as a folder name, such as "seed=1,top_p=0.9". It is empty outside a sweep.
    swept: str
    choices: Mapping[str, str | None] = {}  # for each config group, such as objective
    typed: tuple[str, ...] = ()  # the keys that the command line sets

    def run_dir(self) -> Path:
        """Return the folder for this job's results. In a sweep, each job has a subfolder."""
        run_dir = self.values["run_dir"]
        if not isinstance(run_dir, str):
            raise MercuryError(f"run_dir must be a path, got {run_dir!r}")
        if Path(run_dir).is_file():
            raise MercuryError(f"run_dir={run_dir} is a file; give a folder")
        return Path(run_dir, self.swept)


def launch(
    config_name: str, arguments: list[str], run_job: Callable[[Job], None], sweeps: bool = True
) -> None:
    """Compose `conf/<config_name>.yaml` with `arguments`, and call `run_job` for each job.

    If one job of a sweep has bad input, the others still run, and the first error is raised last.
    """
    flags, overrides = _split_flags(config_name, arguments)
    is_sweep = "-m" in flags or "--multirun" in flags
    if is_sweep and not sweeps:
        raise MercuryError(
            f"{config_name} takes one value per option; sweeps are for evaluate and train"
        )
    _check_experiment(config_name, overrides)
    if plugin_folders():
        for group in sorted(group_names()):
            group_files(group)  # Hydra would ignore a plugin's file that has a built-in name.
    overrides, swept_keys = _prepare_overrides(overrides, is_sweep)

    original_argv = list(sys.argv)
    launcher_pid = os.getpid()
    job_errors: list[Exception] = []

    def hydra_job(config: DictConfig) -> None:
        log_to_stderr()  # A launcher such as submitit runs this in a new process.
        sys.argv = original_argv  # Lightning starts the other ranks with these arguments.
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        state = HydraConfig.get()
        choices = {x: y for x, y in state.runtime.choices.items() if not x.startswith("hydra/")}
        typed = tuple(item.partition("=")[0].lstrip("+~") for item in state.overrides.task)
        job = Job(values, _sweep_folder(swept_keys), choices, typed)
        if job.swept:
            logger.info("job %d: %s", state.job.num + 1, job.swept)
        try:
            run_job(job)
        except (MercuryError, OSError) as error:
            if os.getpid() != launcher_pid:
                raise
            if job.swept:
                logger.warning("warning: job %s failed: %s", job.swept, error)
            job_errors.append(error)  # If it were raised now, Hydra would print a line too.

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Without this, Hydra prints an error and exits.
    try:
        sys.argv = [original_argv[0], *flags, *overrides, *_plugin_search_path()]
        with generated_configs(config_name):
            hydra.main(str(CONF), config_name, version_base="1.3")(hydra_job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise _explain(error, overrides) from error
    finally:
        sys.argv = original_argv
    if job_errors:
        raise job_errors[0]


def _split_flags(config_name: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return Hydra's flags with their values, and the `name=value` overrides.

    Hydra does not accept overrides on both sides of a flag, and answers a stray word with pages of
    text, so any other argument is refused here.
    """
    hydra_flags = get_args_parser()._option_string_actions
    flags: list[str] = []
    overrides: list[str] = []
    flag_needs_value = False
    for argument in arguments:
        key, equals, _ = argument.partition("=")
        if argument.startswith("-"):
            if key not in hydra_flags:
                raise _unknown_flag(config_name, key)
            flags.append(argument)
        elif equals or argument.startswith("~"):
            overrides.append(argument)
        elif flag_needs_value:
            flags.append(argument)
        else:
            raise _stray_word(config_name, argument)
        flag_needs_value = argument in hydra_flags and hydra_flags[argument].nargs != 0
    return flags, overrides


def _unknown_flag(config_name: str, flag: str) -> MercuryError:
    text_flags = ["--prompt", "--stop"] if config_name == "sample" else []
    if difflib.get_close_matches(flag, text_flags, cutoff=0.75):
        return unknown("flag", flag, text_flags)
    option = flag.lstrip("-").replace("-", "_")
    return MercuryError(f"unknown flag '{flag}'; for an option, write {option}=VALUE")


def _stray_word(config_name: str, word: str) -> MercuryError:
    # The word may be any text, and `Path.is_file` raises for one that is too long to be a path.
    if os.path.isfile(f"{word}/config.json"):  # noqa: PTH113
        key = "init_from" if config_name in TRAINING_CONFIGS else "checkpoint"
        return MercuryError(f"unexpected '{word}': write {key}={word}")
    return MercuryError(f"unexpected '{word}': write name=value, with text in quotes")


def _check_experiment(config_name: str, overrides: list[str]) -> None:
    """Refuse a training experiment in `evaluate`, and an evaluation's anywhere else."""
    for override in overrides:
        key, _, name = override.partition("=")
        if key != "experiment" or name not in group_files("experiment"):
            continue
        evaluates = is_evaluation_experiment(name)
        if evaluates != (config_name == "evaluate"):
            command = "evaluate" if evaluates else "train"
            raise MercuryError(f"experiment={name} is for mercury {command}")


def _prepare_overrides(overrides: list[str], is_sweep: bool) -> tuple[list[str], set[str]]:
    """Return the overrides, quoted where Hydra would misread them, and the keys that are swept."""
    prepared = []
    swept_keys = set()
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:  # `~name` deletes an option, and has no value.
            prepared.append(override)
            continue
        is_path = _TABLE_ROW_PREFIX.sub("", key) in _PATH_OPTIONS
        if is_path:
            # `Path.expanduser` would also rewrite the rest of the text.
            value = os.path.expanduser(value)  # noqa: PTH111
            if pattern := _GLOB.fullmatch(value):
                prepared.append(f"{key}={_matches_of(pattern[1], override, is_sweep)}")
                swept_keys.add(key.lstrip("+"))
                continue
        try:
            parsed = OverridesParser.create().parse_override(f"{key}={value}")
        except HydraException:
            value = _quote(value)
        else:
            if parsed.is_sweep_override() and is_sweep:
                _refuse_empty_sweep(parsed, override)
                swept_keys.add(parsed.key_or_group)
            elif parsed.is_sweep_override() and not is_path:
                raise MercuryError(
                    f"{override} has several values: give one, or sweep with -m in train and"
                    " evaluate"
                )
            elif is_path and value != "null" and not value.startswith(("'", '"')):
                value = _quote(value)
        prepared.append(f"{key}={value}")
    return prepared, swept_keys


def _refuse_empty_sweep(parsed: Override, override: str) -> None:
    """Hydra would run no job, and report success."""
    if isinstance(pattern := parsed.value(), Glob):
        is_group = parsed.key_or_group in group_names()
        is_empty = not is_group or not pattern.filter(list(group_files(parsed.key_or_group)))
    else:
        is_empty = parsed.is_discrete_sweep() and not any(True for _ in parsed.sweep_iterator())
    if is_empty:
        raise MercuryError(f"{override} sweeps over no values")


def _matches_of(pattern: str, override: str, is_sweep: bool) -> str:
    """Return a sweep over the paths that match. Hydra's own `glob` matches config names alone."""
    if not is_sweep:
        raise MercuryError(f"{override} is a sweep: add -m, in train or evaluate")
    # `Path.glob` takes no absolute pattern.
    pattern = os.path.expanduser(pattern.strip("'\""))  # noqa: PTH111
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not matches:
        raise MercuryError(f"{override} matches nothing")
    return f"choice({','.join(map(_quote, matches))})"


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _plugin_search_path() -> list[str]:
    """Return the override that makes Hydra look in the plugin folders, if there are any."""
    folders = [_quote(f"file://{folder}") for folder in plugin_folders()]
    return [f"hydra.searchpath=[{','.join(folders)}]"] if folders else []


def _sweep_folder(swept_keys: set[str]) -> str:
    """Return the running job's swept values as a folder name, or "" outside a sweep."""
    state = HydraConfig.get()
    if state.mode != RunMode.MULTIRUN:
        return ""
    keys = swept_keys | set(state.sweeper.get("params") or ())
    swept = [item for item in state.overrides.task if item.partition("=")[0].lstrip("+") in keys]
    return re.sub(r"[^\w=,.+-]+", "_", ",".join(swept)) or str(state.job.num)


def _explain(error: Exception, overrides: list[str]) -> MercuryError:
    """Return a one-line error in place of one of Hydra's or OmegaConf's."""
    chose_task = any(item.startswith(("task=", "experiment=table")) for item in overrides)
    if not chose_task and "override 'task.path'" in str(error):
        return MercuryError("task.path needs its task, such as task=gsm8k")
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        return unknown(group, choice, error.options)
    node = getattr(error.__cause__, "parent_node", None)
    unknown_key = re.match(r"Could not override '([^']+)'", str(error))
    if unknown_key and isinstance(node, DictConfig):
        groups = group_names().intersection([*node, "experiment"])
        return unknown("option", unknown_key[1], groups.union(_option_names(node._get_root())))
    return MercuryError(first_line(error))


def _option_names(node: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every option in a composed config, except Hydra's own."""
    for key, value in node.items_ex(resolve=False):
        if not isinstance(value, DictConfig):
            yield prefix + key
        elif key != "hydra":
            yield from _option_names(value, f"{prefix}{key}.")
