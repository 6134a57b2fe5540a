"""Find the fastest decoding that keeps a task's accuracy.

A ladder is one way to decode with more and more passes. Each is climbed to its first rung that is
accurate enough on the tuning rows. The fastest of those must then hold on rows that the search
never saw; if it does not, its ladder is climbed further.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mercury.api import LanguageModel
from mercury.data.rows import Fields
from mercury.engine.decoding import DECODERS
from mercury.engine.options import Options
from mercury.errors import MercuryError
from mercury.evaluation import questions
from mercury.evaluation.scores import item_scores, paired
from mercury.evaluation.tasks.base import QuestionTask
from mercury.schema import as_arguments

Settings = dict[str, Any]

SAVED = "sampler refinement_steps threshold block_size revision cache temperature_schedule".split()
_THRESHOLDS = 0.9, 0.6
_REVISION = 0.3
_TIE = 1.1  # times that are this close are noise


class Trial(NamedTuple):
    settings: Settings
    rows: list[Fields]

    @property
    def right(self) -> int:
        return sum(row["correct"] for row in self.rows)

    @property
    def seconds(self) -> float:
        return sum(row.get("seconds", 0) for row in self.rows)

    def difference(self, other: "Trial") -> tuple[float, float, float]:
        ours, theirs = item_scores(self.rows), item_scores(other.rows)
        return paired([ours[index] - theirs[index] for index in ours])


class Tuned(NamedTuple):
    """Both are trials on the confirming rows."""

    reference: Trial
    best: Trial
    rejected: int  # faster settings that held on the tuning rows alone


@dataclasses.dataclass
class Tuner:
    lm: LanguageModel
    task: QuestionTask
    chosen: Mapping[str, Any]  # decoding options that stay as they are
    allowed_loss: float
    limit: int | None
    batch_size: int
    report: Callable[[str], None]

    def __post_init__(self) -> None:
        self.task.check()
        self._items = self.task.items()
        keys = questions.keys_of(self.task, self._items, self.limit)
        asks = questions.asks_for(questions.reader_of(self.lm), self.task, self._items, keys)
        ids = list(dict.fromkeys(key[0] for key in keys))
        if len(ids) < 2:
            raise MercuryError("tune needs a row to tune on and another to confirm on")
        halves = set(ids[::2]), set(ids[1::2])  # alternate rows, since a file may be sorted
        self._tuning, self._confirming = ([a for a in asks if a.key[0] in h] for h in halves)
        own = questions.task_options(self.lm, self.task, self.chosen)
        questions.refuse_if_none_fits(self.lm, asks, own)

    def search(self) -> Tuned:
        ladders = list(self._ladders())
        reference = self._run(self._reference(), self._tuning, "reference")
        if not reference.right:
            raise MercuryError(
                "the model gets no tuning row right, so there is no accuracy to keep"
            )
        confirmed = self._run(reference.settings, self._confirming, "reference, confirming")
        climbs = [self._climb(ladder, reference) for ladder in ladders]
        leaders = {climb: trial for climb in climbs if (trial := next(climb, None))}
        for rejected in itertools.count():
            fastest = min((trial.seconds for trial in leaders.values()), default=0)
            tied = [one for one, trial in leaders.items() if trial.seconds <= _TIE * fastest]
            climb = max(tied, key=lambda one: leaders[one].right, default=None)  # else the first
            if climb is None or leaders[climb].seconds >= reference.seconds:
                break
            trial = self._run(
                leaders.pop(climb).settings, self._confirming, "confirming", confirmed
            )
            if self._holds(trial, confirmed):
                return Tuned(confirmed, trial, rejected)
            if further := next(climb, None):
                leaders[climb] = further
        return Tuned(confirmed, confirmed, rejected)

    def _reference(self) -> Settings:
        """A token for each pass."""
        if self.lm.config.diffusion.predicts_next_token:
            return {"sampler": "autoregressive"}
        options = self._options({"sampler": self._samplers()[0]})
        steps = options.block_size or options.max_tokens
        sampler = "confidence" if options.sampler == "threshold" else options.sampler
        return {"sampler": sampler, "refinement_steps": steps}

    def _samplers(self) -> list[str]:
        if not self.lm.config.diffusion.denoises:
            raise MercuryError("this model decodes in one way alone, so there is nothing to tune")
        absorbing = self.lm.config.diffusion.noise == "absorbing"
        return ["threshold", "verified"] if absorbing else ["analytic"]

    def _ladders(self) -> Iterator[list[Settings]]:
        """Every combination that the model accepts."""
        diffusion, samplers = self.lm.config.diffusion, self._samplers()
        default, whole = self._options({"sampler": samplers[0]}), diffusion.objective.whole_sequence
        size = default.block_size if whole else diffusion.block_size
        for sampler in [self.chosen["sampler"]] if "sampler" in self.chosen else samplers:
            grid: dict[str, Sequence[Any]] = {"sampler": [sampler]}
            if size and not diffusion.block_causal and sampler != "autoregressive":
                grid["block_size"] = [size, 2 * size]
            if sampler == "threshold":
                grid["threshold"] = _THRESHOLDS
            if not DECODERS[sampler].sequential:
                grid["revision"] = [0.0, _REVISION]
            if whole:
                grid["cache"] = ["none", "dual"]
            grid |= {name: [self.chosen[name]] for name in SAVED if name in self.chosen}
            for values in itertools.product(*grid.values()):
                yield self._ladder(dict(zip(grid, values, strict=True)))

    def _ladder(self, settings: Settings) -> list[Settings]:
        fixed = "refinement_steps" in self.chosen
        if DECODERS[settings["sampler"]].sequential:
            rungs = [] if fixed else [settings]
        else:
            options = self._options({"sampler": settings["sampler"]})
            slots = settings.get("block_size") or options.block_size or options.max_tokens
            counts = [min(2**power, slots) for power in range((slots - 1).bit_length() + 1)]
            rungs = [settings] if fixed else [settings | {"refinement_steps": n} for n in counts]
        if (
            "threshold" not in self.chosen
            and not fixed
            and settings.get("threshold") in _THRESHOLDS[1:]
        ):
            rungs = rungs[1:]  # one pass settles everything, whatever the threshold
        return list(filter(self._accepted, rungs))

    def _accepted(self, settings: Settings) -> bool:
        try:
            self._options(settings)
        except MercuryError:
            return False
        return True

    def _climb(self, ladder: list[Settings], reference: Trial) -> Iterator[Trial]:
        trials = (self._run(settings, self._tuning, "tuning", reference) for settings in ladder)
        return (trial for trial in trials if self._holds(trial, reference))

    def _holds(self, trial: Trial, reference: Trial) -> bool:
        """Whether it is accurate enough, or can yet be if it is unfinished."""
        lost = (len(trial.rows) - trial.right) - (len(reference.rows) - reference.right)
        return lost <= self.allowed_loss * len(reference.rows) + 1e-9

    def _options(self, settings: Settings) -> Options:
        kept = {name: value for name, value in self.chosen.items() if name not in SAVED}
        return questions.task_options(self.lm, self.task, kept | settings)

    def _run(
        self, settings: Settings, asks: list[questions.Ask], role: str, bar: Trial | None = None
    ) -> Trial:
        """It is given up as soon as it cannot reach the `bar`."""
        trial = Trial(settings, [])
        made = questions.warmed_replies(self._options(settings), self.batch_size, self.lm, asks)
        for row in questions.assessed(self.task, self._items, made):
            trial.rows.append(row)
            if bar and not self._holds(trial, bar):
                outcome = f"too many wrong in the first {len(trial.rows)}"
                break
        else:
            outcome = f"{trial.right} of {len(asks)} right in {trial.seconds:.3g} s"
        self.report(f"{role}: {as_arguments(settings)}: {outcome}")
        return trial
