"""The training checkpoint: when it is written, and whether a command may continue from it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from mercury.atomic import replacing
from mercury.checkpoint.card import Card
from mercury.data.source import Source
from mercury.errors import MercuryError, first_line
from mercury.schema import flatten
from mercury.training.config import RunConfig
from mercury.training.module import DiffusionModule
from mercury.training.periodic import Periodic

FORMAT_VERSION = 1

# What may change between the commands of one run. For files, their contents are compared instead.
_FREE = ("run_dir", "device", "trainer.", "logger.", "decoding.")
_FREE_DATA = ("data.path", "data.validation_path", "data.workers", "data.cache_dir")


def checkpoint_path(config: RunConfig) -> Path:
    return Path(config.run_dir, "checkpoints", "last.ckpt")


def recipe_of(config: RunConfig, source: Source) -> dict[str, Any]:
    """The settings that decide what is learnt, by their dotted names."""
    flat = flatten(dataclasses.asdict(config))
    fixed = {name: value for name, value in flat.items() if not name.startswith(_FREE + _FREE_DATA)}
    return {**fixed, "the data's hash": source.hash[:16]}


def saved_progress(path: Path, recipe: Mapping[str, Any]) -> tuple[Card, int]:
    """The model that the checkpoint holds and its step, if it was trained to the same `recipe`."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
        saved = checkpoint["mercury"]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise MercuryError(f"cannot resume from {path}: {first_line(error):.120}") from error
    if saved["format_version"] != FORMAT_VERSION:
        raise MercuryError(f"{path} has format version {saved['format_version']}; upgrade Mercury")
    for name, value in saved["recipe"].items():
        if recipe.get(name) != value:
            raise MercuryError(
                f"{path.parent.parent} holds a run in which {name} is {value}, not"
                f" {recipe.get(name)}; repeat its settings to resume it, or give another run_dir"
            )
    return Card.from_dict(saved["card"]), checkpoint["global_step"]


class Checkpointing(Periodic):
    def __init__(self, config: RunConfig, recipe: Mapping[str, Any], card: Card) -> None:
        super().__init__(config.trainer.checkpoint_every_n_steps)
        self._path = checkpoint_path(config)
        self._record = {"format_version": FORMAT_VERSION, "recipe": recipe, "card": card.to_dict()}

    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        trainer.save_checkpoint(self._path, weights_only=False)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["mercury"] = self._record


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as scratch:
            torch.save(checkpoint, scratch)
