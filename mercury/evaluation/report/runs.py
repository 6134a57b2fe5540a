"""Find finished evaluations, and decide which of them may be compared."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mercury.checkpoint.training_checkpoint import is_training_checkpoint
from mercury.checkpoint.training_summary import TrainingSummary
from mercury.data.rows import Fields
from mercury.engine.decoding import SAMPLERS
from mercury.engine.options import BUILT_IN_OPTIONS, LATER_OPTIONS
from mercury.errors import MercuryError
from mercury.evaluation.results import (
    RESULTS,
    SAMPLES,
    SEVERAL,
    Results,
    read_results,
    read_samples,
)
from mercury.evaluation.scores import item_scores, natural_sort_key

TRAINED = "train."  # This begins the name of a setting with which an evaluated model was trained.

# Besides the data itself, these settings decide which prompts a run answered.
_PROMPT_SETTINGS = (
    "task.samples",
    "task.instructions",
    "task.shots_as_turns",
    "task.shots_seed",
    "chat",
    "chat_template_kwargs",
)


@dataclasses.dataclass(eq=False)
class Run:
    """A finished evaluation: its folder, and the content of its `results.json`."""

    folder: Path
    results: Results

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The label, the machine, and the settings that had an effect under the run's sampler."""
        settings = {"label": self.results.get("label"), **self.results["settings"]}
        if "machine" in self.results:
            settings["machine"] = self.results["machine"]
        if "checkpoint" in settings and "sampler" in settings:  # These are stored only when set.
            unset = {name: BUILT_IN_OPTIONS[name].default for name in LATER_OPTIONS}
            settings = settings | unset | {"draft_model": None} | settings
        trained = self.training.get("settings", {})
        if self.training and is_training_checkpoint(settings["checkpoint"]):
            trained = trained | {"step": self.training["steps"]}
        settings |= {TRAINED + name: value for name, value in trained.items()}
        # There is no decoder if nothing was generated, or if it is from a plugin that is absent.
        decoder = SAMPLERS.get(str(settings.get("sampler")))
        ignored = set() if decoder is None else decoder.ignored_options()
        return {name: value for name, value in settings.items() if name not in ignored}

    @property
    def training(self) -> TrainingSummary:
        """How the model was trained. It is empty if that is not known."""
        return self.results.get("training") or {}

    @functools.cached_property
    def rows(self) -> list[Fields]:
        """The rows of `samples.jsonl`, or none if only `results.json` was kept."""
        return read_samples(self.folder) if (self.folder / SAMPLES).exists() else []

    @functools.cached_property
    def scores(self) -> dict[int, float]:
        """Each item's mean score, by its id. It is empty for a task without right answers."""
        return item_scores(row for row in self.rows if row.get("correct") is not None)

    def timing_mismatch(self, other: "Run") -> str | None:
        """Return why the two runs' speeds cannot be compared, or None if they can."""
        machine = self.settings.get("machine")
        if machine != other.settings.get("machine") or machine == SEVERAL:
            return "on different hardware"
        if self.settings.get("batch_size") != other.settings.get("batch_size"):
            return "at different batch sizes"
        if self._workload() != other._workload():
            return "on different prompts"
        return None

    def _workload(self) -> list[Any]:
        prompt_settings = [self.settings.get(name) for name in _PROMPT_SETTINGS]
        return [self.results["n"], self.results.get("data"), *prompt_settings]


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Return each run once. A path is a `results.json`, or a folder that is searched for them."""
    files: list[Path] = []
    for path in paths:
        found = [path] if path.is_file() else sorted(path.rglob(RESULTS))
        if not found:
            raise MercuryError(f"no {RESULTS} in {path}, and no training run")
        files += [file.resolve() for file in found]
    runs = [Run(file.parent, read_results(file)) for file in dict.fromkeys(files)]
    for run in runs:
        if not isinstance(run.results.get("n"), int) or "task" not in run.results:
            raise MercuryError(f"{run.folder} holds no finished evaluation")
    return runs


def comparable_groups(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that share a task and its data. Each group becomes one table.

    A group is sorted by its settings, unless all of its runs have labels, as the rows of a
    published table do. Those keep their order.
    """
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        data = run.results.get("data") or {}
        groups.setdefault((run.results["task"], str(data.get("sha256"))), []).append(run)
    for group in groups.values():
        if not all(run.settings["label"] for run in group):
            names = differing_settings(group)
            group.sort(key=lambda run: [natural_sort_key(run.settings.get(name)) for name in names])
    return sorted(groups.values(), key=lambda group: group[0].results["task"])


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """Return the names of the settings that have more than one value among the runs that have them.

    They are in the order of the run with the most settings. A config group, such as `objective`,
    stands for those of its settings that merely follow from the choice.
    """
    values_by_name: dict[str, set[str]] = {}
    for run in sorted(runs, key=lambda run: len(run.settings), reverse=True):
        for name, value in run.settings.items():
            values_by_name.setdefault(name, set()).add(repr(value))  # A list cannot be hashed.
    # A command that did not type a setting of training had its default, which is not recorded.
    summaries = [run.training for run in runs if "typed" in run.training]
    are_training_runs = not any("n" in run.results for run in runs)
    for name, values in values_by_name.items():
        bare = name.removeprefix(TRAINED)
        is_of_training = are_training_runs or name != bare
        is_typed = is_of_training and any(bare in summary["typed"] for summary in summaries)
        if is_typed and any(bare not in summary["settings"] for summary in summaries):
            values.add("default")
    names = [name for name, values in values_by_name.items() if len(values) > 1]
    return [name for name in names if not _follows_from_group(name, names, runs)]


def identifying(run: Run, names: Sequence[str]) -> list[str]:
    """Return `names`, without the run's checkpoint if settings of its training stand for that."""
    is_described = run.training and any(name.startswith(TRAINED) for name in names)
    return [name for name in names if name != "checkpoint" or not is_described]


def labels_of(rows: Sequence[Sequence[Run]], names: Sequence[str]) -> list[str]:
    """Return a distinct label for each row, which is numbered where `names` do not suffice."""
    labels = [label_of(row[0], names) or row[0].folder.name for row in rows]
    return [x if labels.count(x) == 1 else f"{x} ({n})" for n, x in enumerate(labels, 1)]


def label_of(run: Run, names: Sequence[str]) -> str:
    """Return the run's values of the settings `names`, such as "entropy, temperature 0.7"."""
    parts = []
    for name in identifying(run, names):
        value = run.settings.get(name)
        if value is not None:
            is_plain = name in ("sampler", "label", "objective", "experiment")
            parts.append(str(value) if is_plain else f"{name} {value}")
    return ", ".join(parts)


def settings_named(runs: Sequence[Run], name: str) -> list[str]:
    """Return the settings that a user's `name` stands for: an evaluation's, and its model's."""
    return [x for x in (name, TRAINED + name) if any(x in run.settings for run in runs)]


def _follows_from_group(name: str, differing: Sequence[str], runs: Sequence[Run]) -> bool:
    bare = name.removeprefix(TRAINED)
    group = name.removesuffix(bare) + bare.partition(".")[0]
    is_typed = any(bare in run.training.get("typed", ()) for run in runs)
    if group == name or group not in differing or is_typed:
        return False
    pairs = {(repr(run.settings.get(group)), repr(run.settings.get(name))) for run in runs}
    return len(pairs) == len(dict(pairs))


def select_baselines(runs: Sequence[Run], choice: str | None) -> list[Run]:
    """Return the runs that `--baseline` names, or by default the autoregressive ones.

    `choice` is a folder, or a setting written as `name=value`.
    """
    if choice is None:
        return [run for run in runs if run.settings.get("sampler") == "autoregressive"]
    path = Path(choice).resolve()
    if path.exists():
        chosen = [run for run in runs if (run.folder.resolve() / RESULTS).is_relative_to(path)]
    else:
        name, _, value = choice.partition("=")
        spellings = {value, f"{value}.0", value.capitalize()}  # as 0.0 and True are printed
        names = settings_named(runs, name)[:1]
        chosen = [
            run
            for run in runs
            if any(x in run.settings and str(run.settings[x]) in spellings for x in names)
        ]
    if not chosen:
        raise MercuryError(
            f"--baseline {choice} is neither the folder nor a setting of any run listed"
        )
    return chosen


def nearest_baseline(run: Run, baselines: Sequence[Run]) -> Run | None:
    """Return the baseline that differs from `run` in the fewest settings, if there is one."""
    if run in baselines:
        return run
    return min(baselines, key=lambda other: len(differing_settings([run, other])), default=None)
