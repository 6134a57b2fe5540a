"""The export: a folder in the Hugging Face hub's layout, with all that decoding needs.

`docs/api.md` describes the format.
"""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mercury.atomic import replacing, write_errors_explained
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.location import Location
from mercury.checkpoint.model_card import model_card
from mercury.checkpoint.stored_config import config_from_dict, config_to_dict, draft_config_to_dict
from mercury.errors import MercuryError
from mercury.kernels.native import unpacked
from mercury.model.transformer import Transformer
from mercury.text.tokenizer import Tokenizer

MODEL_TYPE = "mercury"
# Version 2 adds the int8 embedding and head. An export without them is still written as version 1.
FORMAT_VERSIONS = (1, 2)
# An export's draft model has files of its own, which a release that knows none ignores.
DRAFTER_CONFIG = "drafter.json"
DRAFTER_WEIGHTS = "drafter.safetensors"
DRAFTER_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Export:
    """The contents of an export, in memory. A checkpoint of any family is loaded as one."""

    config: CheckpointConfig
    model: Transformer
    tokenizer: Tokenizer | None
    draft_model: Transformer | None = None  # `draft_models.py` loads it.


def save_export(export: Export, folder: Path) -> None:
    """Write `export` to `folder`. Files that a user has added there are kept."""
    with replacing(folder) as scratch, write_errors_explained(folder):
        scratch.mkdir()
        _write_config(export.config, scratch / "config.json")
        _write_weights(export.model, scratch / "model.safetensors")
        if export.draft_model is not None:
            stored = draft_config_to_dict(export.draft_model)
            text = json.dumps({"format_version": DRAFTER_FORMAT_VERSION, **stored})
            (scratch / DRAFTER_CONFIG).write_text(text + "\n")
            _write_weights(export.draft_model, scratch / DRAFTER_WEIGHTS)
        if export.tokenizer is not None:
            export.tokenizer.save(scratch)
        # An existing model card is left alone, since its author may have added to it.
        if not (folder / "README.md").exists():
            text = model_card(export.config, has_tokenizer=export.tokenizer is not None)
            (scratch / "README.md").write_text(text, encoding="utf-8")
    if export.draft_model is None:  # An earlier model's drafter was kept as if it were the user's.
        for name in DRAFTER_CONFIG, DRAFTER_WEIGHTS:
            (folder / name).unlink(missing_ok=True)


def new_folder(folder: str | os.PathLike[str]) -> Path:
    """Return `folder` as a path to write to. It must be absent or empty."""
    path = Path(folder).expanduser()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise MercuryError(f"{path} exists already; give a new folder")
    return path


def is_export(stored: Mapping[str, Any]) -> bool:
    """Return whether `stored`, the contents of a `config.json`, is that of an export."""
    return stored.get("model_type") == MODEL_TYPE


def parse_export_config(stored: Mapping[str, Any]) -> CheckpointConfig:
    """Return the config that the contents of an export's `config.json` describe."""
    values = dict(stored)
    del values["model_type"]
    version = values.pop("format_version", None)
    if version not in FORMAT_VERSIONS:
        raise MercuryError(f"format version {version} is not 1 or 2; upgrade Mercury")
    return config_from_dict(values)


def read_export_config(folder: Path) -> CheckpointConfig | None:
    """Return the config of the export in `folder`, or None if it is not an export."""
    if not folder.is_dir():
        return None
    stored = Location(str(folder.absolute())).read_json("config.json")
    return parse_export_config(stored) if is_export(stored) else None


def update_export_config(
    folder: Path, update: Callable[[CheckpointConfig], CheckpointConfig]
) -> None:
    """Replace the config of the export in `folder` by `update(config)`, atomically."""
    config = read_export_config(folder)
    assert config is not None
    # The new file is renamed over the old one, which replaces a link and does not follow it. In the
    # hub's cache, other revisions share the link's target.
    with replacing(folder / ".config.json") as scratch:
        _write_config(update(config), scratch)
    (folder / ".config.json").replace(folder / "config.json")


def holds_weights(folder: Path, export: Export) -> bool:
    """Return whether the export in `folder` holds exactly the values of `export`'s tensors."""
    models = {"model.safetensors": export.model, DRAFTER_WEIGHTS: export.draft_model}
    return all(model is None or _holds(folder / name, model) for name, model in models.items())


def _holds(path: Path, model: Transformer) -> bool:
    try:
        with safe_open(path, "pt") as file:
            tensors = model.state_dict().items()
            return all(file.get_tensor(name).equal(tensor) for name, tensor in tensors)
    except (OSError, SafetensorError):
        return False


def _write_weights(model: Transformer, path: Path) -> None:
    weights = {name: unpacked(x).cpu().contiguous() for name, x in model.state_dict().items()}
    save_file(weights, path, {"format": "pt"})
    # safetensors makes a file that only its owner can read.
    shutil.copymode(path.with_name("config.json"), path)


def _write_config(config: CheckpointConfig, path: Path) -> None:
    version = 2 if config.model.quantize_head else 1
    stored = {"model_type": MODEL_TYPE, "format_version": version, **config_to_dict(config)}
    path.write_text(json.dumps(stored, indent=2) + "\n")
