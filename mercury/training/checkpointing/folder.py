"""A run's folder: the files that it holds, and whether a command may continue from them."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mercury.atomic import discard_partial, locked, replacing, write_errors_explained
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.checkpoint.stored_config import config_from_dict, config_to_dict
from mercury.data.source import Source
from mercury.errors import MercuryError, first_line
from mercury.text.tokenizer import Tokenizer
from mercury.training.checkpointing.recipe import first_difference

FORMAT_VERSION = 1
PACKING_VERSION = 2
RECORD_KEY = "mercury"  # This is the checkpoint's entry that holds the `RunRecord`.
# These begin the names in a checkpoint's `state_dict`.
MODEL_PREFIX = "model."
EMA_PREFIX = "ema."


@dataclass(frozen=True)
class RunRecord:
    """What a checkpoint says of its run, besides the tensors and Lightning's counters."""

    config: CheckpointConfig
    recipe: Mapping[str, Any]
    run_id: str | None  # With this, a resumed run continues its wandb run.
    # A run of the first release has no `packing_version`, and keeps that release's examples.
    packing_version: int = PACKING_VERSION

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe,
            "card": config_to_dict(self.config),
            "run_id": self.run_id,
            "packing_version": self.packing_version,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RunRecord":
        config, packing_version = config_from_dict(stored["card"]), stored.get("packing_version", 1)
        return cls(config, stored["recipe"], stored.get("run_id"), packing_version)


@dataclass(frozen=True)
class SavedRun:
    """A run that has a checkpoint after `step` steps."""

    record: RunRecord
    step: int


class RunFolder:
    """Knows where each file of a run lies. Every write replaces its file atomically."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.export = self.path / "export"
        self._frozen = self.checkpoint.with_name("frozen.pt")
        self._tokenizer = self.path / "tokenizer"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out, and remove what a killed one left half written."""
        with locked(self.path, "training"):
            for target in (self.checkpoint, self._frozen, self._tokenizer, self.export):
                discard_partial(target)
            yield

    def check_outside_data(self, data: Source) -> None:
        """Refuse data that takes in the run's logs, since data that changes bars a resume."""
        for name in (data.config.path, data.config.validation_path):
            if not name:
                continue
            root = Path(name).resolve()
            if "**" in root.parts:  # Such a pattern matches at any depth below this point.
                root = Path(*root.parts[: root.parts.index("**")])
            if self.path.resolve().is_relative_to(root):
                raise MercuryError(f"run_dir={self.path} is inside the data, {name}; give another")

    def saved_run(self) -> SavedRun | None:
        """Return the run to resume, or None for a new one."""
        if not self.checkpoint.exists():
            if self.export.exists():
                raise MercuryError(
                    f"{self.path} has an export but no checkpoint; give another run_dir"
                )
            return None
        checkpoint = _read_tensors(self.checkpoint)
        if not isinstance(checkpoint, dict) or not checkpoint.get(RECORD_KEY):
            raise MercuryError(f"cannot resume from {self.checkpoint}: it is not Mercury's")
        stored = checkpoint[RECORD_KEY]
        if (version := stored["format_version"]) != FORMAT_VERSION:
            raise MercuryError(f"{self.checkpoint} has format version {version}; upgrade Mercury")
        return SavedRun(RunRecord.from_dict(stored), checkpoint["global_step"])

    def check_recipe(self, saved: SavedRun, recipe: Mapping[str, Any]) -> None:
        """Refuse to resume `saved` under another `recipe`."""
        if difference := first_difference(saved.record.recipe, recipe):
            raise MercuryError(
                f"{self.path} holds a run in which {difference};"
                " repeat its settings to resume it, or give another run_dir"
            )

    def save_constants(self, start: Export) -> None:
        """Store what training never changes: the tokenizer, and any frozen weights."""
        if start.tokenizer is not None:
            with replacing(self._tokenizer) as scratch, write_errors_explained(self._tokenizer):
                start.tokenizer.save(scratch)
        frozen = {name: x.data for name, x in start.model.named_parameters() if not x.requires_grad}
        if frozen:
            write_tensors(frozen, self._frozen)
        else:
            self._frozen.unlink(missing_ok=True)

    def save_held_out(self, data: Source) -> None:
        """Copy out the rows that were kept from training, so that a model can be scored on them."""
        target = self.path / "logs" / "held_out.jsonl"
        is_part_of_data = target.resolve() in (path.resolve() for path in data.files)
        if not data.config.validation_path and not is_part_of_data:
            with replacing(target) as scratch:
                shutil.copyfile(data.held_out(), scratch)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self._tokenizer) if self._tokenizer.exists() else None

    def weights(self, use_ema: bool, with_frozen: bool) -> dict[str, Tensor]:
        """Return the model's state dict. With `use_ema`, an EMA stands in wherever there is one."""
        weights = _read_tensors(self._frozen) if with_frozen else {}
        state = _read_tensors(self.checkpoint)["state_dict"]
        for prefix in [MODEL_PREFIX, EMA_PREFIX] if use_ema else [MODEL_PREFIX]:
            for name, tensor in state.items():
                if name.startswith(prefix):
                    weights[name.removeprefix(prefix)] = tensor
        return weights


def write_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    """Save `tensors` atomically. A full disk raises `OSError`."""
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # PyTorch raises this on closing, which hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _read_tensors(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise MercuryError(f"cannot resume from {path}: {first_line(error):.120}") from error
