"""`mercury export-triton`."""

from typing import Any

from mercury.cli.launch import Job, launch
from mercury.cli.options import TEXT_OPTIONS, with_grouped_options
from mercury.cli.verbatim import as_options, take_verbatim
from mercury.schema import build


def main(arguments: list[str]) -> None:
    typed, arguments = take_verbatim(arguments, [*TEXT_OPTIONS, "name"])
    arguments = as_options(arguments, ["checkpoint", "output"])
    launch("export_triton", arguments, lambda job: _export(job, typed), sweeps=False)


def _export(job: Job, typed: dict[str, Any]) -> None:
    from mercury.serving.triton_repository import RepositoryConfig, write_repository

    config = build(RepositoryConfig, with_grouped_options(job.values | typed))
    write_repository(config)
    print(f"wrote {config.output}; serve it with tritonserver --model-repository={config.output}")
