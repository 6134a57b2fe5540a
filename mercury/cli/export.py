"""`mercury export`."""

from pathlib import Path

from mercury.cli.launch import Job, launch
from mercury.cli.options import with_family_options
from mercury.cli.verbatim import as_options
from mercury.errors import MercuryError
from mercury.schema import given


def main(arguments: list[str]) -> None:
    launch("export", as_options(arguments, ["checkpoint", "output"]), _export)


def _export(job: Job) -> None:
    from mercury.api.loading import open_checkpoint
    from mercury.checkpoint.export import new_folder, save_export

    values = given(with_family_options(job.values))
    for name in ("checkpoint", "output"):
        if name not in values:
            raise MercuryError(f"{name} is required")
    output = Path(values.pop("output"), job.swept)
    save_export(open_checkpoint(values.pop("checkpoint"), **values), new_folder(output))
    print(f"exported {output}")
