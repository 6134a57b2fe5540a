"""`mercury tune` finds the fastest decoding that keeps a task's accuracy, and saves it."""

import dataclasses

from mercury.api import LanguageModel
from mercury.cli.launch import Job
from mercury.cli.options import with_grouped_options
from mercury.cli.tuning_config import TuningConfig
from mercury.errors import MercuryError
from mercury.evaluation.costs import cost_metrics
from mercury.evaluation.questions import row_key
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import QuestionTask
from mercury.schema import Fraction, as_arguments, build, without_none
from mercury.tuning.tune import SearchResult, Trial, Tuner

_NUM_REPLIES_SHOWN = 2  # A good score can hide replies that are not readable text.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneConfig(TuningConfig):
    """How `mercury tune` searches for the fastest decoding that keeps the accuracy."""

    allowed_loss: Fraction


def run_job(job: Job) -> None:
    config = build(TuneConfig, with_grouped_options(job.values))
    task = task_from_dict(config.task)
    if not isinstance(task, QuestionTask):
        raise MercuryError(f"task={task.name} has no accuracy to keep")
    lm = _without_earlier_search(config.load_for_search())
    tuner = Tuner(lm, task, config.decoding, config.allowed_loss, config.limit, config.batch_size)
    result = tuner.search()
    _print_result(result, show_replies=not task.private)
    tuned = lm.config.tuned | result.best.settings
    config.save(lm, lambda stored: dataclasses.replace(stored, tuned=tuned))


def _without_earlier_search(lm: LanguageModel) -> LanguageModel:
    """Return the same weights with no tuned default but the one that `calibrate` saves."""
    kept = without_none({"temperature_schedule": lm.config.tuned.get("temperature_schedule")})
    return LanguageModel(lm.export(tuned=kept), lm.cache)


def _print_result(result: SearchResult, show_replies: bool) -> None:
    _print_trial("reference", result.reference, show_replies)
    _print_trial("chosen", result.best, show_replies)
    difference = result.best.difference(result.reference)
    time_ratio = result.best.seconds / result.reference.seconds
    print(
        f"difference: {difference.value:+.1%} [{difference.low:+.1%}, {difference.high:+.1%}],"
        f" in {time_ratio:.2f}x the time"
    )
    if result.rejected:
        print(f"{result.rejected} faster settings held on the tuning rows and failed on these")


def _print_trial(label: str, trial: Trial, show_replies: bool) -> None:
    costs = cost_metrics(trial.rows)
    accuracy = trial.num_correct / len(trial.rows)
    print(
        f"{label}: {as_arguments(trial.settings)}: {accuracy:.1%} of {len(trial.rows)} confirming"
        f" rows, {costs['tokens_per_forward']:.2f} tokens per pass,"
        f" {costs['tokens_per_second']:,.0f} tokens/s"
    )
    if show_replies:
        for row in sorted(trial.rows, key=row_key)[:_NUM_REPLIES_SHOWN]:
            print(f"  {row['text']!r:.160}")
