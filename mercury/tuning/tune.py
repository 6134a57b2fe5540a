"""Search for the fastest decoding options that keep a task's accuracy.

The task's items are split into a tuning half and a confirming half. The reference is the most
careful way to decode, with one token for each pass. The search has three stages:

1. Build the series of candidates. A series is one combination of sampler, block size, threshold,
   revision and cache, with more and more refinement steps: 1, 2, 4, and so on.
2. Find the first candidate of each series that is accurate enough on the tuning half.
3. Run the fastest of those on the confirming half, which the search has not seen. If it is accurate
   enough there too, it is the result. If not, its series moves on to its next accurate candidate,
   and this stage is repeated.

If no candidate is both faster than the reference and accurate enough, the reference is the result.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mercury.api import LanguageModel
from mercury.data.rows import Fields
from mercury.engine.decoding import SAMPLERS
from mercury.engine.options import Options
from mercury.errors import MercuryError
from mercury.evaluation import questions
from mercury.evaluation.questions import KeyedPrompt
from mercury.evaluation.scores import Estimate, item_scores, paired_difference
from mercury.evaluation.tasks.base import QuestionTask
from mercury.schema import as_arguments

logger = logging.getLogger(__name__)

Settings = dict[str, Any]  # Some decoding options, by name.

# The built-in options that trade accuracy for speed. The others, such as `max_tokens` and
# `temperature`, say what is wanted: every trial shares them, and they are not saved.
_SPEED_OPTIONS = (
    "sampler",
    "refinement_steps",
    "threshold",
    "block_size",
    "revision",
    "cache",
    "temperature_schedule",
)
_THRESHOLDS = (0.9, 0.6)
_REVISIONS = (0.0, 0.3)
_TIE_RATIO = 1.1  # A time within this ratio of the fastest differs from it only by noise.
_ROUNDING_MARGIN = 1e-9


class Trial(NamedTuple):
    """Some settings, and the graded rows that they gave."""

    settings: Settings
    rows: list[Fields]

    @property
    def num_correct(self) -> int:
        return sum(row["correct"] for row in self.rows)

    @property
    def num_wrong(self) -> int:
        return len(self.rows) - self.num_correct

    @property
    def seconds(self) -> float:
        return sum(row.get("seconds", 0) for row in self.rows)

    def difference(self, other: "Trial") -> Estimate:
        """Return this trial's accuracy less that of `other`, which answered the same items."""
        scores = item_scores(self.rows)
        other_scores = item_scores(other.rows)
        return paired_difference([scores[item_id] - other_scores[item_id] for item_id in scores])


class SearchResult(NamedTuple):
    """What the search found. Both trials are on the confirming half."""

    reference: Trial
    best: Trial
    rejected: int  # How many faster candidates were accurate enough on the tuning half only.


@dataclasses.dataclass
class Tuner:
    """The search for one model and one task."""

    lm: LanguageModel
    task: QuestionTask
    chosen: Mapping[str, Any]  # The decoding options that the user set, which are not searched.
    allowed_loss: float  # How far below the reference's accuracy a candidate may be.
    limit: int | None
    batch_size: int
    report: Callable[[str], None] = logger.info  # It is given one line about each trial.

    def __post_init__(self) -> None:
        self.task.check()
        self._items = self.task.items()
        keys = questions.row_keys(self.task, self._items, self.limit)
        model = questions.model_info(self.lm)
        prompts = questions.build_prompts(model, self.task, self._items, keys)
        item_ids = list(dict.fromkeys(key.id for key in keys))
        if len(item_ids) < 2:
            raise MercuryError("tune needs a row to tune on and another to confirm on")
        # The halves take alternate items, since a file may be sorted by difficulty.
        tuning_ids = set(item_ids[::2])
        self._tuning_prompts = [keyed for keyed in prompts if keyed.key.id in tuning_ids]
        self._confirming_prompts = [keyed for keyed in prompts if keyed.key.id not in tuning_ids]
        options = questions.task_options(self.lm, self.task, self.chosen)
        questions.refuse_if_none_fits(self.lm, prompts, options)

        # A plugin's options belong to its sampler. They are saved with it, and the reference,
        # which has another sampler, must not be given them.
        self._sampler_options = {
            name: self.chosen[name] for name in options.sampler_options if name in self.chosen
        }
        saved_names = [*_SPEED_OPTIONS, *self._sampler_options]
        self._fixed = {name: self.chosen[name] for name in saved_names if name in self.chosen}
        self._shared = {name: self.chosen[name] for name in self.chosen if name not in saved_names}
        if self.lm.cache.kv_cache != "full" and "cache" in self.chosen:
            # On a whole-sequence model even the reference needs a cache to quantise.
            self._shared["cache"] = self.chosen["cache"]

    def search(self) -> SearchResult:
        """Run the search that the module's docstring describes."""
        all_series = list(self._candidate_series())
        if not any(all_series):
            raise MercuryError(f"nothing is left to search with {as_arguments(self._fixed)}")
        settings = self._reference_settings()
        tuning_reference = self._run_trial(settings, self._tuning_prompts, "reference")
        if not tuning_reference.num_correct:
            raise MercuryError(
                "the model gets no tuning row right, so there is no accuracy to keep"
            )
        reference = self._run_trial(settings, self._confirming_prompts, "reference, confirming")

        # These are lazy: a candidate is run only when its series is asked for its next trial.
        accurate_trials = [self._accurate_trials(series, tuning_reference) for series in all_series]
        finalists: dict[int, Trial] = {}  # The current candidate of each series, by its index.

        def advance(index: int) -> None:
            trial = next(accurate_trials[index], None)
            if trial is not None:
                finalists[index] = trial

        for index in range(len(all_series)):
            advance(index)
        rejected = 0
        while finalists:
            index = _fastest(finalists)
            finalist = finalists.pop(index)
            if finalist.seconds >= tuning_reference.seconds:
                break
            prompts = self._confirming_prompts
            trial = self._run_trial(finalist.settings, prompts, "confirming", reference)
            if self._is_accurate_enough(trial, reference):
                return SearchResult(reference, trial, rejected)
            rejected += 1
            advance(index)
        return SearchResult(reference, reference, rejected)

    def _reference_settings(self) -> Settings:
        """Return the settings that decode one token in each pass."""
        diffusion = self.lm.config.diffusion
        if diffusion.predicts_next_token:
            return {"sampler": "autoregressive"}
        options = self._resolve({"sampler": self._default_samplers()[0]})
        sampler = "confidence" if diffusion.noise == "absorbing" else "analytic"
        return {"sampler": sampler, "refinement_steps": options.block_size or options.max_tokens}

    def _default_samplers(self) -> list[str]:
        """Return the samplers that are searched if the user names none."""
        diffusion = self.lm.config.diffusion
        if not diffusion.denoises:
            raise MercuryError(
                "this model has no diffusion sampler, so there is nothing to tune; sampler=verified"
                " may speed it up, and tunes itself"
            )
        return ["threshold", "verified"] if diffusion.noise == "absorbing" else ["analytic"]

    def _candidate_series(self) -> Iterator[list[Settings]]:
        """Yield a series for each combination of the searched options other than the steps."""
        diffusion = self.lm.config.diffusion
        whole_sequence = diffusion.objective.whole_sequence
        samplers = self._default_samplers()
        defaults = self._resolve({"sampler": samplers[0]})
        block_size = defaults.block_size if whole_sequence else diffusion.block_size
        if "sampler" in self.chosen:
            samplers = [self.chosen["sampler"]]

        for sampler in samplers:
            ignored = SAMPLERS[sampler].ignored_options()
            grid: dict[str, Sequence[Any]] = {"sampler": [sampler]}
            # A block-causal model reads its prompt in blocks too, so its block size is fixed.
            if block_size and not diffusion.block_causal and "block_size" not in ignored:
                grid["block_size"] = [block_size, 2 * block_size]
            if "threshold" not in ignored:
                grid["threshold"] = _THRESHOLDS
            if "revision" not in ignored:
                grid["revision"] = _REVISIONS
            if whole_sequence:
                grid["cache"] = ["none", "dual"]
            grid |= {name: [value] for name, value in self._fixed.items()}
            for values in itertools.product(*grid.values()):
                candidates = self._with_rising_steps(dict(zip(grid, values, strict=True)))
                yield [settings for settings in candidates if self._is_valid(settings)]

    def _with_rising_steps(self, settings: Settings) -> list[Settings]:
        """Return `settings` with 1, 2, 4, ... refinement steps, up to a step for each position."""
        sampler = settings["sampler"]
        takes_steps = "refinement_steps" not in SAMPLERS[sampler].ignored_options()
        if "refinement_steps" in self.chosen:
            # A decoder that takes no steps cannot honour the user's choice.
            return [settings] if takes_steps else []
        if not takes_steps:
            return [settings]
        options = self._resolve({"sampler": sampler, **self._sampler_options})
        positions = settings.get("block_size") or options.block_size or options.max_tokens
        step_counts = [1]
        while step_counts[-1] < positions:
            step_counts.append(min(2 * step_counts[-1], positions))
        if "threshold" not in self.chosen and settings.get("threshold") in _THRESHOLDS[1:]:
            # A single pass unmasks everything whatever the threshold, so it is tried only once.
            step_counts.remove(1)
        return [settings | {"refinement_steps": steps} for steps in step_counts]

    def _resolve(self, settings: Settings) -> Options:
        return questions.task_options(self.lm, self.task, self._shared | settings)

    def _is_valid(self, settings: Settings) -> bool:
        try:
            self._resolve(settings)
        except MercuryError:
            return False
        return True

    def _accurate_trials(self, series: list[Settings], reference: Trial) -> Iterator[Trial]:
        """Run a series in order on the tuning half, and yield the trials that are good enough."""
        for settings in series:
            trial = self._run_trial(settings, self._tuning_prompts, "tuning", reference)
            if self._is_accurate_enough(trial, reference):
                yield trial

    def _is_accurate_enough(self, trial: Trial, reference: Trial) -> bool:
        """Return whether `trial` is within the allowed loss, or can yet be if it is unfinished."""
        allowed_errors = self.allowed_loss * len(reference.rows) + _ROUNDING_MARGIN
        return trial.num_wrong - reference.num_wrong <= allowed_errors

    def _run_trial(
        self,
        settings: Settings,
        prompts: list[KeyedPrompt],
        stage: str,
        reference: Trial | None = None,
    ) -> Trial:
        """Answer and grade `prompts`. Stop as soon as there are too many errors for `reference`."""
        trial = Trial(settings, [])
        options = self._resolve(settings)
        ungraded = questions.generate_rows_after_warm_up(options, self.batch_size, self.lm, prompts)
        for row in questions.grade_rows(self.task, self._items, ungraded):
            trial.rows.append(row)
            if reference is not None and not self._is_accurate_enough(trial, reference):
                outcome = f"too many wrong in the first {len(trial.rows)}"
                break
        else:
            outcome = f"{trial.num_correct} of {len(prompts)} right in {trial.seconds:.3g} s"
        self.report(f"{stage}: {as_arguments(settings)}: {outcome}")
        return trial


def _fastest(trials: Mapping[int, Trial]) -> int:
    """Return the key of the fastest trial. A tie goes to the most accurate, and then the first."""
    best_time = min(trial.seconds for trial in trials.values())
    tied = [key for key, trial in trials.items() if trial.seconds <= _TIE_RATIO * best_time]
    return max(tied, key=lambda key: trials[key].num_correct)
