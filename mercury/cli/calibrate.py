"""`mercury calibrate`."""

import dataclasses

from mercury.cli.launch import Job, launch
from mercury.cli.options import with_grouped_options
from mercury.errors import MercuryError
from mercury.schema import Count, build, check


def main(arguments: list[str]) -> None:
    launch("calibrate", arguments, _calibrate, sweeps=False)


def _calibrate(job: Job) -> None:
    from mercury.checkpoint.config import CheckpointConfig
    from mercury.cli.adjusting import Adjusting, say
    from mercury.evaluation.questions import asks_for, fitting, reader_of
    from mercury.evaluation.tasks import task_from_dict
    from mercury.evaluation.tasks.base import WritingTask
    from mercury.tuning.calibrate import Calibrator

    rounds, replies = (check(name, job.values.pop(name), Count) for name in ("rounds", "replies"))
    config = build(Adjusting, with_grouped_options(job.values))
    if not isinstance(task := task_from_dict(config.task), WritingTask):
        raise MercuryError(f"task={task.name} has no prompts")
    lm, items = config.load(), task.items()
    asks = asks_for(
        reader_of(lm), task, items, [(index, 0) for index in list(items)[: config.limit]]
    )
    prompts = [ask.prompt for ask in fitting(lm, asks, lm.options(**config.decoding))]
    found = Calibrator(lm, prompts, config.decoding, replies, config.batch_size).fit(rounds, say)

    print("nats per token from the clean stream's distribution, on fresh draws:")
    for schedule, (nats, error) in found.divergence.items():
        print(f"  temperature_schedule={schedule}: {nats:.3f} +/- {error:.3f}")
    default = found.best
    print(f"the default is {default}")

    def change(card: CheckpointConfig) -> CheckpointConfig:
        diffusion = dataclasses.replace(card.diffusion, temperature_weights=found.weights)
        tuned = card.tuned | {"temperature_schedule": default}
        return dataclasses.replace(card, diffusion=diffusion, tuned=tuned)

    config.save(lm, change)
