"""A run's folder: the files that it holds, and whether a command may continue from them."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mercury.atomic import discard_partial, locked, replacing, write_errors_explained
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.stored_config import config_from_dict, config_to_dict
from mercury.checkpoint.training_checkpoint import (
    FROZEN_FILE,
    FROZEN_FOLDER,
    SHARDS_KEY,
    SUFFIX,
    TrainingCheckpoint,
)
from mercury.data.source import Source
from mercury.errors import MercuryError
from mercury.text.tokenizer import Tokenizer
from mercury.training.checkpointing.recipe import first_difference
from mercury.training.length import Totals

PACKING_VERSION = 2
_KEPT_CHECKPOINT = re.compile(rf"step_(\d+)\{SUFFIX}")
_SHARDS_FOLDER = re.compile(r"step_\d+-[0-9a-f]{8}")


@dataclass(frozen=True)
class RunRecord:
    """What a checkpoint says of its run, besides the tensors and Lightning's counters."""

    config: CheckpointConfig
    recipe: Mapping[str, Any]
    run_id: str | None  # With this, a resumed run continues its wandb run.
    # A run of the first release has no `packing_version`, and keeps that release's examples.
    packing_version: int = PACKING_VERSION
    command: Mapping[str, Any] = field(default_factory=dict)  # See `recipe.command_of`.

    def to_dict(self) -> dict[str, Any]:
        return {
            "recipe": self.recipe,
            "card": config_to_dict(self.config),
            "run_id": self.run_id,
            "packing_version": self.packing_version,
            "command": self.command,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RunRecord":
        config, packing_version = config_from_dict(stored["card"]), stored.get("packing_version", 1)
        return cls(config, stored["recipe"], stored.get("run_id"), packing_version)


@dataclass(frozen=True)
class SavedRun:
    """A run that has a checkpoint."""

    record: RunRecord
    checkpoint: TrainingCheckpoint

    @property
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def totals(self) -> Totals:
        return Totals(**self.checkpoint.totals)


class RunFolder:
    """Knows where each file of a run lies. Every write replaces its file atomically."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.export = self.path / "export"
        self.frozen_file = self.checkpoint.with_name(FROZEN_FILE)
        self.frozen_folder = self.checkpoint.with_name(FROZEN_FOLDER)
        self._tokenizer = self.path / "tokenizer"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out, and remove what a killed one left half written."""
        with locked(self.path, "training"):
            for target in (self.checkpoint, self.frozen_file, self._tokenizer, self.export):
                discard_partial(target)
            self._remove_unused_shards()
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
        checkpoint = TrainingCheckpoint(self.checkpoint, "resume from")
        return SavedRun(RunRecord.from_dict(checkpoint.record), checkpoint)

    def check_recipe(self, saved: SavedRun, recipe: Mapping[str, Any]) -> None:
        """Refuse to resume `saved` under another `recipe`."""
        if difference := first_difference(saved.record.recipe, recipe):
            raise MercuryError(
                f"{self.path} holds a run in which {difference};"
                " repeat its settings to resume it, or give another run_dir"
            )

    def begin_run(self, tokenizer: Tokenizer | None) -> None:
        """Store the tokenizer, and remove the frozen weights of a run that never saved a step."""
        if tokenizer is not None:
            with replacing(self._tokenizer) as scratch, write_errors_explained(self._tokenizer):
                tokenizer.save(scratch)
        self.frozen_file.unlink(missing_ok=True)
        shutil.rmtree(self.frozen_folder, ignore_errors=True)

    def save_held_out(self, data: Source) -> None:
        """Copy out the rows that were kept from training, so that a model can be scored on them."""
        target = self.path / "logs" / "held_out.jsonl"
        is_part_of_data = target.resolve() in (path.resolve() for path in data.files)
        if not data.config.validation_path and not is_part_of_data:
            with replacing(target) as scratch:
                shutil.copyfile(data.held_out(), scratch)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self._tokenizer) if self._tokenizer.exists() else None

    def shards_folder(self, step: int, token: str) -> Path:
        """Return the folder for a step's shards. `token` is 8 hexadecimal digits for a command."""
        return self.checkpoint.with_name(f"step_{step}-{token}")

    def commit(self, contents: Mapping[str, Any], num_kept: int | None) -> None:
        """Make `contents` the last checkpoint, and only then remove what is no longer wanted."""
        write_tensors(contents, self.checkpoint)
        if num_kept is not None:
            copy = self.checkpoint.with_name(f"step_{contents['global_step']}{SUFFIX}")
            with replacing(copy) as scratch:
                shutil.copyfile(self.checkpoint, scratch)
            names = (_KEPT_CHECKPOINT.fullmatch(path.name) for path in copy.parent.iterdir())
            kept = sorted((int(name[1]), name[0]) for name in names if name)
            earlier = [name for step, name in kept if step <= contents["global_step"]]
            for name in earlier[:-num_kept]:
                copy.with_name(name).unlink()
        self._remove_unused_shards()

    def _remove_unused_shards(self) -> None:
        """Remove each folder of shards that no checkpoint names, a user's copies included."""
        parent = self.checkpoint.parent
        folders = [path for path in parent.glob("step_*") if _SHARDS_FOLDER.fullmatch(path.name)]
        files = parent.glob(f"*{SUFFIX}") if folders else ()
        try:
            used = {TrainingCheckpoint(path).record.get(SHARDS_KEY) for path in files}
        except MercuryError:  # A file that cannot be read may name any of them.
            return
        for folder in folders:
            if folder.name not in used:
                shutil.rmtree(folder, ignore_errors=True)


def write_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    """Save `tensors` atomically. A full disk raises `OSError`."""
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # PyTorch raises this on closing, which hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
