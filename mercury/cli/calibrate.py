"""`mercury calibrate` fits `temperature_schedule=learned` on a task's prompts, and saves it."""

import dataclasses
import logging
from typing import Any

from mercury.api import LanguageModel
from mercury.checkpoint.config import CheckpointConfig
from mercury.cli.launch import Job
from mercury.cli.options import with_grouped_options
from mercury.cli.tuning_config import TuningConfig
from mercury.errors import MercuryError
from mercury.evaluation.questions import RowKey, build_prompts, model_info, prompts_that_fit
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import GenerativeTask
from mercury.schema import Count, build
from mercury.tuning.calibrate import Calibrator

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrateConfig(TuningConfig):
    """How `mercury calibrate` fits the learned temperature schedule."""

    rounds: Count
    replies: Count


def run_job(job: Job) -> None:
    config = build(CalibrateConfig, with_grouped_options(job.values))
    task = task_from_dict(config.task)
    if not isinstance(task, GenerativeTask):
        raise MercuryError(f"task={task.name} has no prompts")
    lm = config.load_for_search()
    prompts = _prompts(lm, task, config)
    calibrator = Calibrator(lm, prompts, config.decoding, config.replies, config.batch_size)
    calibration = calibrator.fit(config.rounds, logger.info)

    print("nats per token from the clean stream's distribution, on fresh draws:")
    for schedule, (nats, standard_error) in calibration.divergence.items():
        print(f"  temperature_schedule={schedule}: {nats:.3f} +/- {standard_error:.3f}")
    print(f"the default is {calibration.best}")

    def with_calibration(stored: CheckpointConfig) -> CheckpointConfig:
        diffusion = dataclasses.replace(stored.diffusion, temperature_weights=calibration.weights)
        tuned = stored.tuned | {"temperature_schedule": calibration.best}
        return dataclasses.replace(stored, diffusion=diffusion, tuned=tuned)

    config.save(lm, with_calibration)


def _prompts(lm: LanguageModel, task: GenerativeTask, config: CalibrateConfig) -> list[Any]:
    """Return the task's first `limit` prompts, without those that exceed the model's context."""
    items = task.items()
    keys = [RowKey(item_id, sample=0) for item_id in list(items)[: config.limit]]
    prompts = build_prompts(model_info(lm), task, items, keys)
    return [keyed.prompt for keyed in prompts_that_fit(lm, prompts, lm.options(**config.decoding))]
