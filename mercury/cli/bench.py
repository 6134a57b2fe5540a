"""`mercury bench`."""

from mercury.cli.info import require_subject, with_subject
from mercury.cli.launch import Job, launch
from mercury.cli.options import with_family_options
from mercury.schema import build, given


def main(arguments: list[str]) -> None:
    launch("bench", with_subject(arguments), _bench, sweeps=False)


def _bench(job: Job) -> None:
    from mercury.evaluation.report import formats
    from mercury.tuning.bench import BenchConfig, speed_table

    config = build(BenchConfig, given(with_family_options(job.values)))
    require_subject(config.checkpoint, config.model)
    print(formats.FORMATS[config.format][0]([speed_table(config)]))
