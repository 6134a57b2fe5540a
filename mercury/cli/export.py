"""`mercury export` writes a copy of any checkpoint as an export."""

from pathlib import Path

from mercury.api.loading import open_checkpoint
from mercury.checkpoint.export import new_folder, save_export
from mercury.cli.launch import Job
from mercury.cli.options import with_family_options
from mercury.errors import MercuryError
from mercury.schema import without_none


def run_job(job: Job) -> None:
    options = with_family_options(without_none(job.values))
    for name in ("checkpoint", "output"):
        if name not in options:
            raise MercuryError(f"{name} is required")
    checkpoint = options.pop("checkpoint")
    output = Path(options.pop("output"), job.swept)
    save_export(open_checkpoint(checkpoint, **options), new_folder(output))
    print(f"exported {output}")
