"""A run's folder: what it holds, and whether a command may continue from it."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mercury.atomic import discard_partial, locked, replacing
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.checkpoint.stored_config import config_from_dict
from mercury.data.source import Source
from mercury.errors import MercuryError, first_line
from mercury.schema import flatten
from mercury.text.tokenizer import Tokenizer
from mercury.training.config import RunConfig

FORMAT_VERSION = 1

# What may change between the commands of one run. For files, their contents are compared instead.
_FREE = ("run_dir", "device", "trainer.", "logger.", "decoding.", "task")
_FREE_DATA = ("data.path", "data.validation_path", "data.workers", "data.cache_dir")


def recipe_of(config: RunConfig, source: Source) -> dict[str, Any]:
    """The settings that decide what is learnt, by their dotted names."""
    flat = flatten(dataclasses.asdict(config))
    fixed = {name: value for name, value in flat.items() if not name.startswith(_FREE + _FREE_DATA)}
    return {**fixed, "the data's hash": source.hash[:16]}


@dataclasses.dataclass(frozen=True)
class Saved:
    card: CheckpointConfig
    step: int
    run_id: str | None


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.export = self.path / "export"
        self._frozen = self.checkpoint.with_name("frozen.pt")
        self._tokenizer = self.path / "tokenizer"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.path, "training"):
            for target in (self.checkpoint, self._frozen, self._tokenizer, self.export):
                discard_partial(target)
            yield

    def saved(self, recipe: Mapping[str, Any]) -> Saved | None:
        """How far the run has got, if it was trained to the same `recipe`."""
        if not self.checkpoint.exists():
            if self.export.exists():
                raise MercuryError(
                    f"{self.path} has an export but no checkpoint; give another run_dir"
                )
            return None
        checkpoint = _read(self.checkpoint)
        if not isinstance(checkpoint, dict) or not (record := checkpoint.get("mercury")):
            raise MercuryError(f"cannot resume from {self.checkpoint}: it is not Mercury's")
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise MercuryError(f"{self.checkpoint} has format version {version}; upgrade Mercury")
        for name, value in record["recipe"].items():
            if recipe.get(name) != value:
                raise MercuryError(
                    f"{self.path} holds a run in which {name} is {value}, not {recipe.get(name)};"
                    " repeat its settings to resume it, or give another run_dir"
                )
        return Saved(
            config_from_dict(record["card"]), checkpoint["global_step"], record.get("run_id")
        )

    def begin(self, start: Export) -> None:
        """Store what training never changes."""
        if start.tokenizer is not None:
            with replacing(self._tokenizer) as scratch:
                start.tokenizer.save(scratch)
        frozen = {name: x.data for name, x in start.model.named_parameters() if not x.requires_grad}
        if frozen:
            write_tensors(frozen, self._frozen)
        else:
            self._frozen.unlink(missing_ok=True)

    def refuse_own_logs(self, source: Source) -> None:
        """Data that includes them would change as the run goes, and so it could not resume."""
        for name in filter(None, (source.config.path, source.config.validation_path)):
            data, own = Path(name).resolve(), self.path.resolve()
            below = "**" in data.parts and own.is_relative_to(
                Path(*data.parts[: data.parts.index("**")])
            )
            if below or own.is_relative_to(data):
                raise MercuryError(f"run_dir={self.path} is inside the data, {name}; give another")

    def keep_held_out(self, source: Source) -> None:
        """So that a model can be scored on them."""
        target = self.path / "logs" / "held_out.jsonl"
        if not source.config.validation_path and target.resolve() not in map(
            Path.resolve, source.files
        ):
            with replacing(target) as scratch:
                shutil.copyfile(source.held_out(), scratch)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self._tokenizer) if self._tokenizer.exists() else None

    def weights(self, averaged: bool, frozen: bool) -> dict[str, Tensor]:
        found, state = _read(self._frozen) if frozen else {}, _read(self.checkpoint)["state_dict"]
        for prefix in ("model.", "ema.")[: 1 + averaged]:
            found |= {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        return found


def write_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # from closing the archive, which hides the cause
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _read(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise MercuryError(f"cannot resume from {path}: {first_line(error):.120}") from error
