"""`mercury sample`."""

from typing import Any

from mercury.cli.launch import Job, launch
from mercury.cli.options import TEXT_OPTIONS, with_grouped_options
from mercury.cli.verbatim import take_verbatim
from mercury.schema import build


def main(arguments: list[str]) -> None:
    typed, arguments = take_verbatim(arguments, ["prompt", *TEXT_OPTIONS])
    launch("sample", arguments, lambda job: _sample(job, typed), sweeps=False)


def _sample(job: Job, typed: dict[str, Any]) -> None:
    from mercury.cli.replies import SampleConfig, write_replies

    write_replies(build(SampleConfig, with_grouped_options(job.values | typed)))
