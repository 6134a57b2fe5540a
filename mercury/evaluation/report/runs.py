"""Find evaluations, and tell which may be compared."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mercury.data.rows import Fields
from mercury.engine.decoding import DECODERS
from mercury.errors import MercuryError
from mercury.evaluation.results import (
    RESULTS,
    SAMPLES,
    SEVERAL,
    Results,
    read_results,
    read_samples,
)
from mercury.evaluation.scores import in_order, item_scores

_DIFFUSION_ONLY = ("refinement_steps", "block_size")


@dataclasses.dataclass(eq=False)
class Run:
    folder: Path
    results: Results

    @property
    def causal(self) -> bool:
        return self.results["settings"].get("sampler") == "autoregressive"

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Those that took effect, and the machine."""
        own = {"label": self.results.get("label"), **self.results["settings"]}
        unused: tuple[str, ...] = _DIFFUSION_ONLY if self.causal else ()
        unused += ("refinement_steps",) * (checked := own.get("sampler") == "verified")
        rule = DECODERS.get(str(own.get("sampler")))  # a plugin's may be absent
        unused += ("threshold",) * bool(rule and not rule.uses_threshold)
        unused += ("revision", "temperature_schedule") * (self.causal or checked)
        own |= {"machine": self.results["machine"]} if "machine" in self.results else {}
        return {name: value for name, value in own.items() if name not in unused}

    @functools.cached_property
    def rows(self) -> list[Fields]:
        return read_samples(self.folder) if (self.folder / SAMPLES).exists() else []

    @functools.cached_property
    def scores(self) -> dict[int, float]:
        return item_scores(row for row in self.rows if row.get("correct") is not None)

    def timed_unlike(self, other: "Run") -> str | None:
        """What keeps the two speeds from being a ratio."""
        ours, theirs = self.settings, other.settings
        if ours.get("machine") != theirs.get("machine") or ours.get("machine") == SEVERAL:
            return "on different hardware"
        if ours.get("batch_size") != theirs.get("batch_size"):
            return "at different batch sizes"
        return None if self._workload() == other._workload() else "on different prompts"

    def _workload(self) -> tuple[Any, ...]:
        names = "task.samples", "task.shots_as_turns", "chat"
        return self.results["n"], self.results.get("data"), *map(self.settings.get, names)


def find_runs(places: Iterable[Path]) -> list[Run]:
    files: dict[Path, None] = {}
    for place in places:
        found = [place] if place.is_file() else sorted(place.rglob(RESULTS))
        if not found:
            raise MercuryError(f"no {RESULTS} in {place}")
        files |= dict.fromkeys(path.resolve() for path in found)
    runs = [Run(path.parent, read_results(path)) for path in files]
    for run in runs:
        if not isinstance(run.results.get("n"), int) or "task" not in run.results:
            raise MercuryError(f"{run.folder} holds no finished evaluation")
    return runs


def comparable(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of each task and data, in the order of their settings unless they have labels."""
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        data = run.results.get("data") or {}
        groups.setdefault((run.results["task"], str(data.get("sha256"))), []).append(run)
    for group in groups.values():
        names = [] if all(run.settings["label"] for run in group) else varied(group)
        group.sort(key=lambda run: [in_order(run.settings.get(name)) for name in names])
    return sorted(groups.values(), key=lambda group: group[0].results["task"])


def varied(runs: Sequence[Run]) -> list[str]:
    """The settings that tell the runs apart."""
    settings = sorted((run.settings for run in runs), key=len, reverse=True)
    names = dict.fromkeys(name for own in settings for name in own)
    return [name for name in names if len({repr(own[name]) for own in settings if name in own}) > 1]


def baselines(runs: Sequence[Run], choice: str | None) -> list[Run]:
    """`choice` is a folder or `name=value`. Without one, the autoregressive runs."""
    if choice is None:
        return [run for run in runs if run.causal]
    name, _, value = choice.partition("=")
    folder = Path(choice).resolve()
    if folder.exists():
        chosen = [run for run in runs if (run.folder.resolve() / RESULTS).is_relative_to(folder)]
    else:
        spellings = {value, f"{value}.0"}
        chosen = [
            run for run in runs if name in run.settings and str(run.settings[name]) in spellings
        ]
    if not chosen:
        raise MercuryError(
            f"--baseline {choice} is neither the folder nor a setting of any run listed"
        )
    return chosen


def nearest(run: Run, candidates: Sequence[Run]) -> Run | None:
    """The baseline that differs from `run` in the fewest settings."""
    if run in candidates:
        return run
    return min(candidates, key=lambda other: len(varied([run, other])), default=None)
