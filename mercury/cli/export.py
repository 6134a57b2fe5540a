"""`mercury export`."""

from pathlib import Path

from mercury.cli.launch import Job, launch
from mercury.cli.verbatim import as_options
from mercury.errors import MercuryError
from mercury.schema import given


def main(arguments: list[str]) -> None:
    launch("export", as_options(arguments, ["checkpoint", "output"]), _export)


def _export(job: Job) -> None:
    from mercury.api import load

    values = given(job.values)
    for name in ("checkpoint", "output"):
        if name not in values:
            raise MercuryError(f"{name} is required")
    output = Path(values.pop("output"), job.swept)
    load(values.pop("checkpoint"), **values).save(output)
    print(f"exported {output}")
