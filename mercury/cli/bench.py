"""`mercury bench` times the engine on a checkpoint, or on a preset with random weights."""

from mercury.cli.configs import require_checkpoint_or_preset
from mercury.cli.launch import Job
from mercury.cli.options import with_family_options
from mercury.evaluation.report.formats import FORMATS
from mercury.schema import build, given
from mercury.tuning.bench import BenchConfig, speed_table


def run_job(job: Job) -> None:
    config = build(BenchConfig, with_family_options(given(job.values)))
    require_checkpoint_or_preset(config.checkpoint, config.model)
    print(FORMATS[config.format].render([speed_table(config)]))
