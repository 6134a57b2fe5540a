"""`mercury sample`."""

from typing import Any

from mercury.cli.launch import Job, launch
from mercury.cli.verbatim import take_verbatim
from mercury.schema import build, given


def main(arguments: list[str]) -> None:
    typed, arguments = take_verbatim(arguments, ["prompt", "suffix", "stop"])
    launch("sample", arguments, lambda job: _sample(job, typed), sweeps=False)


def _sample(job: Job, typed: dict[str, Any]) -> None:
    from mercury.cli.replies import SampleConfig, write_replies
    from mercury.sampling.options import OPTION_NAMES

    values = {**job.values, **typed}
    decoding = given({name: values.pop(name) for name in OPTION_NAMES})
    write_replies(build(SampleConfig, {**values, "decoding": decoding}))
