"""The export: a folder with all that sampling needs. `docs/api.md` describes the format."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mercury.atomic import replacing
from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.schedules import schedule_from_dict, schedule_to_dict
from mercury.errors import MercuryError, first_line
from mercury.model.config import ModelConfig
from mercury.model.precision import Storage, assemble, skeleton, stored_as
from mercury.model.transformer import Transformer
from mercury.schema import Checked, Index, build
from mercury.text.tokenizer import Tokenizer

FORMAT, FORMAT_VERSION = "mercury", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


@dataclasses.dataclass(frozen=True)
class Card(Checked):
    """All that `config.json` says about a model."""

    model: ModelConfig
    diffusion: DiffusionConfig
    end_token_ids: tuple[Index, ...] = ()
    chat: bool = False  # trained to answer, so a text prompt is a user's turn
    decoding: dict[str, Any] = dataclasses.field(default_factory=dict)  # default options

    def __post_init__(self) -> None:
        super().__post_init__()
        if max((self.diffusion.mask_token_id or 0, *self.end_token_ids)) >= self.model.vocab_size:
            raise MercuryError("the mask and end token ids must be below model.vocab_size")

    def to_dict(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        values["diffusion"]["schedule"] = schedule_to_dict(self.diffusion.schedule)
        return values

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Card":
        diffusion = values.get("diffusion")
        if isinstance(diffusion, dict) and isinstance(diffusion.get("schedule"), dict):
            diffusion = {**diffusion, "schedule": schedule_from_dict(diffusion["schedule"])}
        return build(cls, {**values, "diffusion": diffusion})


@dataclasses.dataclass(frozen=True)
class Export:
    card: Card
    model: Transformer
    tokenizer: Tokenizer | None


def save_export(export: Export, folder: Path) -> None:
    config = {"format": FORMAT, "format_version": FORMAT_VERSION, **export.card.to_dict()}
    weights = {
        name: tensor.cpu().contiguous() for name, tensor in export.model.state_dict().items()
    }
    with replacing(folder) as scratch:
        scratch.mkdir()
        (scratch / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        save_file(weights, scratch / WEIGHTS, {"format": "pt"})
        if export.tokenizer is not None:
            export.tokenizer.save(scratch)


def load_export(
    folder: Path, device: torch.device, dtype: torch.dtype, storage: Storage | None = None
) -> Export:
    card = read_card(folder)
    try:
        weights = load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise MercuryError(f"cannot read {folder / WEIGHTS}: {first_line(error)}") from error
    _check_tensors(weights, skeleton(card.model, dtype).state_dict(), folder / WEIGHTS)
    has_tokenizer = any(folder.glob("tokenizer*.json"))
    tokenizer = Tokenizer.load(folder) if has_tokenizer else None
    if tokenizer is not None and len(tokenizer) > card.model.vocab_size:
        raise MercuryError(
            f"{folder}: its tokenizer has {len(tokenizer)} ids, its model {card.model.vocab_size}"
        )
    card = dataclasses.replace(card, model=stored_as(card.model, storage))
    return Export(card, assemble(card.model, weights, device, dtype), tokenizer)


def read_card(folder: Path) -> Card:
    path = folder / CONFIG
    if not path.is_file():
        if (folder / "export" / CONFIG).is_file():
            raise MercuryError(f"{folder} is a run; its model is {folder / 'export'}")
        cause = f"it has no {CONFIG}" if folder.exists() else "no such folder"
        raise MercuryError(f"cannot load a model from {folder}: {cause}")
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict) or config.pop("format", None) != FORMAT:
            raise MercuryError("not a Mercury export")
        version = config.pop("format_version", None)
        if version != FORMAT_VERSION:
            raise MercuryError(f"format version {version} is not {FORMAT_VERSION}; upgrade Mercury")
        return Card.from_dict(config)
    except (OSError, ValueError) as error:
        raise MercuryError(f"{path}: {first_line(error)}") from error


def _check_tensors(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], path: Path) -> None:
    faults = [f"{name} is missing" for name in wanted if name not in found]
    faults = faults[:3] + [f"{name} is unexpected" for name in found if name not in wanted][:3]
    faults += [
        f"{name} has shape {list(found[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ][:3]
    faults += [
        f"{name} is {found[name].dtype}"
        for name, tensor in wanted.items()
        if name in found and (found[name].element_size() == 1) != (tensor.element_size() == 1)
    ][:3]
    if faults:
        raise MercuryError(f"{path} does not match its config: {'; '.join(faults)}")
