"""`mercury data` shows, token by token, what a training run would learn from."""

from mercury.cli.launch import Job
from mercury.cli.train import run_config
from mercury.schema import Index, check
from mercury.training.preview import preview


def run_job(job: Job) -> None:
    num_rows = check("rows", job.values.pop("rows"), Index)
    print(preview(run_config(job), num_rows))
