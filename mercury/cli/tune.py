"""`mercury tune`."""

import dataclasses
from typing import Any

from mercury.cli.launch import Job, launch
from mercury.cli.options import TEXT_OPTIONS, with_grouped_options
from mercury.cli.verbatim import take_verbatim
from mercury.errors import MercuryError
from mercury.schema import Fraction, as_arguments, build, check, given


def main(arguments: list[str]) -> None:
    typed, arguments = take_verbatim(arguments, TEXT_OPTIONS)
    launch("tune", arguments, lambda job: _tune(job, typed), sweeps=False)


def _tune(job: Job, typed: dict[str, Any]) -> None:
    from mercury.checkpoint.config import CheckpointConfig
    from mercury.cli.adjusting import Adjusting, say
    from mercury.evaluation.questions import cost_figures, key_of
    from mercury.evaluation.tasks import task_from_dict
    from mercury.evaluation.tasks.base import QuestionTask
    from mercury.tuning.tune import Tuner

    allowed = check("allowed_loss", job.values.pop("allowed_loss"), Fraction)
    config = build(Adjusting, with_grouped_options(job.values | typed))
    if not isinstance(task := task_from_dict(config.task), QuestionTask):
        raise MercuryError(f"task={task.name} has no accuracy to keep")
    lm = config.load()
    schedule = given({"temperature_schedule": lm.config.tuned.get("temperature_schedule")})
    lm.config = dataclasses.replace(lm.config, tuned=schedule)  # an earlier search has no say
    tuner = Tuner(lm, task, config.decoding, allowed, config.limit, config.batch_size, say)
    reference, best, rejected = tuner.search()

    shown = 0 if task.private else 2  # a score can hide replies that are no text
    for name, trial in {"reference": reference, "chosen": best}.items():
        cost = cost_figures(trial.rows)
        print(
            f"{name}: {as_arguments(trial.settings)}: {trial.right / len(trial.rows):.1%} of"
            f" {len(trial.rows)} confirming rows, {cost['tokens_per_forward']:.2f} tokens per pass,"
            f" {cost['tokens_per_second']:,.0f} tokens/s"
        )
        for row in sorted(trial.rows, key=key_of)[:shown]:
            print(f"  {row['text']!r:.160}")
    difference = "{:+.1%} [{:+.1%}, {:+.1%}]".format(*best.difference(reference))
    print(f"difference: {difference}, in {best.seconds / reference.seconds:.2f}x the time")
    if rejected:
        print(f"{rejected} faster settings held on the tuning rows and failed on these")

    def change(card: CheckpointConfig) -> CheckpointConfig:
        return dataclasses.replace(card, tuned=schedule | best.settings)

    config.save(lm, change)
