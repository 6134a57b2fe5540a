"""`mercury export` writes a copy of any checkpoint, for Mercury, for transformers or for PEFT."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import torch

from mercury.api.loading import open_checkpoint
from mercury.checkpoint.export import is_export, new_folder, save_export
from mercury.checkpoint.location import Location
from mercury.checkpoint.other_layouts import other_layout
from mercury.checkpoint.training_checkpoint import TrainingCheckpoint, is_training_checkpoint
from mercury.checkpoint.training_summary import training_summary
from mercury.checkpoint.transformers_export import save_for_transformers, save_peft_adapter
from mercury.cli.launch import Job
from mercury.cli.options import with_family_options
from mercury.errors import MercuryError
from mercury.model.devices import choose_dtype
from mercury.schema import check, without_none

Format = Literal["mercury", "transformers", "peft"]


def run_job(job: Job) -> None:
    options = with_family_options(without_none(job.values))
    for name in ("checkpoint", "output"):
        if name not in options:
            raise MercuryError(f"{name} is required")
    checkpoint = options.pop("checkpoint")
    output = Path(options.pop("output"), job.swept)
    chosen_format = check("format", options.pop("format", "mercury"), Format)
    if chosen_format == "mercury":
        export = open_checkpoint(checkpoint, **options)
        training = training_summary(checkpoint)
        save_export(dataclasses.replace(export, training=training), new_folder(output))
    elif chosen_format == "transformers":
        _export_for_transformers(checkpoint, options, new_folder(output))
    else:
        _export_adapter(checkpoint, options, new_folder(output))
    print(f"exported {output}")


def _export_for_transformers(checkpoint: str, options: dict[str, Any], folder: Path) -> None:
    if options.setdefault("quantize", "none") != "none":
        raise MercuryError("format=transformers has no form for quantize; it writes plain weights")
    if "draft_model" in options:
        raise MercuryError("format=transformers has no form for draft_model")
    # A model that has no layout is refused before its weights are read.
    other_layout(open_checkpoint(checkpoint, torch.device("meta"), **options).config)
    options.setdefault("dtype", _own_dtype(checkpoint))
    save_for_transformers(open_checkpoint(checkpoint, **options), folder)


def _own_dtype(checkpoint: str) -> str:
    """Return the precision of another project's checkpoint, and float32 for one of Mercury's."""
    if is_training_checkpoint(checkpoint):
        return "float32"
    source = Location(checkpoint).read_json("config.json")
    stated = None if is_export(source) else source.get("dtype") or source.get("torch_dtype")
    return stated if stated in ("bfloat16", "float16") else "float32"


def _export_adapter(checkpoint: str, options: dict[str, Any], folder: Path) -> None:
    dtype = choose_dtype(options.pop("dtype", "float32"), torch.device("cpu"))
    if others := [name for name, value in options.items() if value != {}]:
        raise MercuryError(f"{others[0]} has no effect with format=peft")
    # An export's adapters are merged, so it stands for its run's last checkpoint, as the run does.
    path = Path(checkpoint).expanduser()
    run = path.parent if path.name == "export" else path
    file = path if is_training_checkpoint(checkpoint) else run / "checkpoints/last.ckpt"
    if not file.is_file():
        raise MercuryError(
            f"format=peft needs a LoRA run or one of its checkpoints; {file} is none"
        )
    save_peft_adapter(TrainingCheckpoint(file), dtype, folder)
