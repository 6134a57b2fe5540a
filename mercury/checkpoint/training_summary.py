"""How a model was trained: the settings and the compute that reports compare.

An export keeps this in `training.json`, and a training checkpoint has all that it is made from.
"""

import json
from pathlib import Path
from typing import Any

import torch

from mercury.checkpoint.training_checkpoint import TrainingCheckpoint, is_training_checkpoint
from mercury.errors import MercuryError, first_line
from mercury.model.transformer import meta_model

SUMMARY_FILE = "training.json"
FORMAT_VERSION = 1

TrainingSummary = dict[str, Any]  # `docs/api.md` lists the keys.


def summarise(checkpoint: TrainingCheckpoint) -> TrainingSummary:
    """Return the summary of the run that wrote `checkpoint`, up to its step."""
    command = checkpoint.record.get("command", {})
    settings = command.get("settings", {}) | checkpoint.record["recipe"]
    model = meta_model(checkpoint.config.model, torch.float32)
    return {
        "format_version": FORMAT_VERSION,
        "settings": json.loads(json.dumps(settings)),  # as they would be read from a file
        "typed": command.get("typed", []),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        **checkpoint.totals,
    }


def training_summary(name: str | Path) -> TrainingSummary | None:
    """Return the summary of a local export or checkpoint, or None if it has none."""
    path = Path(name).expanduser()
    if is_training_checkpoint(str(path)):
        return summarise(TrainingCheckpoint(path))
    path /= SUMMARY_FILE
    if not path.is_file():
        return None
    try:
        summary = json.loads(path.read_bytes())
    except ValueError as error:
        raise MercuryError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(summary, dict) or "format_version" not in summary:
        return None  # Another project's model may have a file of this name.
    if summary["format_version"] != FORMAT_VERSION:
        raise MercuryError(
            f"{path} has format version {summary['format_version']}; upgrade Mercury"
        )
    return summary
