"""The export: a hub folder with all that sampling needs. `docs/api.md` describes the format."""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mercury.atomic import replacing
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.location import Location
from mercury.checkpoint.model_card import readme
from mercury.checkpoint.stored_config import config_from_dict, config_to_dict
from mercury.errors import MercuryError
from mercury.kernels.native import unpacked
from mercury.model.transformer import Transformer
from mercury.text.tokenizer import Tokenizer

FORMAT = "mercury"
# Version 2 adds the int8 embedding and head. An export that has neither is still version 1.
FORMAT_VERSIONS = (1, 2)


@dataclasses.dataclass(frozen=True)
class Export:
    config: CheckpointConfig
    model: Transformer
    tokenizer: Tokenizer | None


def save_export(export: Export, folder: Path) -> None:
    weights = {
        name: unpacked(x).cpu().contiguous() for name, x in export.model.state_dict().items()
    }
    with replacing(folder) as scratch:
        scratch.mkdir()
        _write_card(export.config, scratch / "config.json")
        save_file(weights, scratch / "model.safetensors", {"format": "pt"})
        shutil.copymode(scratch / "config.json", scratch / "model.safetensors")  # else owner only
        if export.tokenizer is not None:
            export.tokenizer.save(scratch)
        if not (folder / "README.md").exists():  # its author may have added to it
            (scratch / "README.md").write_text(readme(export.config, export.tokenizer is not None))


def new_folder(folder: str | os.PathLike[str]) -> Path:
    target = Path(folder).expanduser()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise MercuryError(f"{target} exists already; give a new folder")
    return target


def stored_card(folder: Path) -> CheckpointConfig | None:
    """None unless `folder` is an export."""
    config = Location(str(folder.absolute())).read_json("config.json") if folder.is_dir() else {}
    return card_of_export(config) if config.get("model_type") == FORMAT else None


def revise_card(folder: Path, change: Callable[[CheckpointConfig], CheckpointConfig]) -> None:
    card = stored_card(folder)
    assert card is not None
    # A link is replaced and not followed: in the hub's cache, other revisions share its target.
    with replacing(folder / ".config.json") as scratch:
        _write_card(change(card), scratch)
    (folder / ".config.json").replace(folder / "config.json")


def holds_weights(folder: Path, model: Transformer) -> bool:
    try:
        with safe_open(folder / "model.safetensors", "pt") as file:
            return all(file.get_tensor(name).equal(x) for name, x in model.state_dict().items())
    except (OSError, SafetensorError):
        return False


def _write_card(card: CheckpointConfig, path: Path) -> None:
    version = 2 if card.model.quantize_head else 1
    config = {"model_type": FORMAT, "format_version": version, **config_to_dict(card)}
    path.write_text(json.dumps(config, indent=2) + "\n")


def card_of_export(config: Mapping[str, Any]) -> CheckpointConfig:
    if (version := config.get("format_version")) not in FORMAT_VERSIONS:
        raise MercuryError(f"format version {version} is not 1 or 2; upgrade Mercury")
    return config_from_dict(
        {k: v for k, v in config.items() if k not in ("model_type", "format_version")}
    )
