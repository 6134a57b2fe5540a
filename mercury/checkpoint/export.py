"""The export: a folder in the Hugging Face hub's layout, with all that decoding needs.

`docs/api.md` describes the format.
"""

import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from mercury.atomic import replacing, write_errors_explained
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.location import Location
from mercury.checkpoint.model_card import model_card
from mercury.checkpoint.stored_config import config_from_dict, config_to_dict, draft_config_to_dict
from mercury.checkpoint.tensors import StoredTensors
from mercury.checkpoint.training_summary import SUMMARY_FILE, TrainingSummary
from mercury.errors import MercuryError
from mercury.kernels.native import unpacked
from mercury.model.transformer import Transformer
from mercury.model.weights import ALL_ROWS, ReadWeights
from mercury.text.tokenizer import Tokenizer

MODEL_TYPE = "mercury"
# Version 2 adds the int8 embedding and head. An export without them is still written as version 1.
FORMAT_VERSIONS = (1, 2)
# An export's draft model has files of its own, which a release that knows none ignores.
DRAFTER_CONFIG = "drafter.json"
DRAFTER_WEIGHTS = "drafter.safetensors"
DRAFTER_FORMAT_VERSION = 1
ORIGIN_FILE = "origin.json"  # Likewise, and only `format=transformers` needs it.

_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
# Larger weights are cut into files of this size, of which one at a time is in memory.
MAX_FILE_BYTES = 5 * 10**9


@dataclasses.dataclass(frozen=True)
class Export:
    """The contents of an export, in memory. A checkpoint of any family is loaded as one."""

    config: CheckpointConfig
    model: Transformer
    tokenizer: Tokenizer | None
    draft_model: Transformer | None = None  # `draft_models.py` loads it.
    # If `model` is on the meta device, this may supply its values.
    read_weights: ReadWeights | None = None
    training: TrainingSummary | None = None  # It is written, and not loaded.


def save_export(export: Export, folder: Path) -> None:
    """Write `export` to `folder`. Files that a user has added there are kept."""
    with replacing(folder) as scratch, write_errors_explained(folder):
        scratch.mkdir()
        _write_config(export.config, scratch / "config.json")
        sizes = {name: tensor.nbytes for name, tensor in export.model.state_dict().items()}
        written = write_weights(sizes, functools.partial(_tensors_of, export), scratch)
        if origin := config_to_dict(export.config).get("origin"):
            (scratch / ORIGIN_FILE).write_text(json.dumps(origin, indent=2) + "\n")
            written.append(ORIGIN_FILE)
        if export.training is not None:
            (scratch / SUMMARY_FILE).write_text(json.dumps(export.training, indent=2) + "\n")
            written.append(SUMMARY_FILE)
        if export.draft_model is not None:
            stored = draft_config_to_dict(export.draft_model)
            text = json.dumps({"format_version": DRAFTER_FORMAT_VERSION, **stored})
            (scratch / DRAFTER_CONFIG).write_text(text + "\n")
            _write_file(export.draft_model.state_dict(), scratch / DRAFTER_WEIGHTS)
            written += DRAFTER_CONFIG, DRAFTER_WEIGHTS
        if export.tokenizer is not None:
            export.tokenizer.save(scratch)
        # An existing model card is left alone, since its author may have added to it.
        if not (folder / "README.md").exists():
            text = model_card(export.config, has_tokenizer=export.tokenizer is not None)
            (scratch / "README.md").write_text(text, encoding="utf-8")
    # An earlier model's files were kept as if they were the user's.
    shards = [path.name for path in folder.glob("model-*-of-*.safetensors")]
    own_files = {_WEIGHTS, _INDEX, DRAFTER_CONFIG, DRAFTER_WEIGHTS, ORIGIN_FILE, SUMMARY_FILE}
    for name in own_files.union(shards).difference(written):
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
    try:
        stored = StoredTensors(Location(str(folder.absolute())).weight_files())
        if not _holds(stored, _tensors_of(export, export.model.state_dict())):
            return False
        if export.draft_model is None:
            return True
        stored = StoredTensors([folder / DRAFTER_WEIGHTS])
        return _holds(stored, export.draft_model.state_dict().items())
    except MercuryError:
        return False


def _holds(stored: StoredTensors, tensors: Iterable[tuple[str, Tensor]]) -> bool:
    return all(
        name in stored.shapes and stored.read(name, ALL_ROWS).equal(tensor)
        for name, tensor in tensors
    )


def _tensors_of(export: Export, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    own, read = export.model.state_dict(), export.read_weights
    for name in names:
        yield name, own[name] if read is None else read(name, ALL_ROWS)


def write_weights(
    sizes: Mapping[str, int],
    tensors_of: Callable[[Iterable[str]], Iterable[tuple[str, Tensor]]],
    folder: Path,
) -> list[str]:
    """Write tensors of these `sizes` as one file, or as several with an index. Return their names.

    The folder must hold its `config.json` already.
    """
    groups: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = MAX_FILE_BYTES
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        _write_file(dict(tensors_of(sizes)), folder / _WEIGHTS)
        return [_WEIGHTS]
    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file_name = f"model-{number:05}-of-{len(groups):05}.safetensors"
        _write_file(dict(tensors_of(names)), folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return [_INDEX, *weight_map.values()]


def _write_file(tensors: Mapping[str, Tensor], path: Path) -> None:
    weights = {name: unpacked(tensor).cpu().contiguous() for name, tensor in tensors.items()}
    save_file(weights, path, {"format": "pt"})
    # safetensors makes a file that only its owner can read.
    shutil.copymode(path.with_name("config.json"), path)


def _write_config(config: CheckpointConfig, path: Path) -> None:
    version = 2 if config.model.quantize_head else 1
    stored = {"model_type": MODEL_TYPE, "format_version": version, **config_to_dict(config)}
    stored.pop("origin", None)
    path.write_text(json.dumps(stored, indent=2) + "\n")
