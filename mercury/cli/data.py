"""`mercury data`."""

from mercury.cli.launch import Job, launch
from mercury.cli.train import run_config
from mercury.schema import Index, check


def main(arguments: list[str]) -> None:
    launch("data", arguments, _preview)


def _preview(job: Job) -> None:
    rows = check("rows", job.values.pop("rows"), Index)
    config = run_config(job)

    from mercury.training.preview import preview

    print(preview(config, rows))
