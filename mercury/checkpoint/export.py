"""The export: a hub folder with all that sampling needs. `docs/api.md` describes the format."""

import dataclasses
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from mercury.atomic import replacing
from mercury.checkpoint.card import Card
from mercury.checkpoint.readme import readme
from mercury.errors import MercuryError
from mercury.model.transformer import Transformer
from mercury.text.tokenizer import Tokenizer

FORMAT, FORMAT_VERSION = "mercury", 1


@dataclasses.dataclass(frozen=True)
class Export:
    card: Card
    model: Transformer
    tokenizer: Tokenizer | None


def save_export(export: Export, folder: Path) -> None:
    config = {"model_type": FORMAT, "format_version": FORMAT_VERSION, **export.card.to_dict()}
    weights = {name: x.cpu().contiguous() for name, x in export.model.state_dict().items()}
    with replacing(folder) as scratch:
        scratch.mkdir()
        (scratch / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        save_file(weights, scratch / "model.safetensors", {"format": "pt"})
        shutil.copymode(scratch / "config.json", scratch / "model.safetensors")  # else owner only
        if export.tokenizer is not None:
            export.tokenizer.save(scratch)
        if not (folder / "README.md").exists():  # its author may have added to it
            (scratch / "README.md").write_text(readme(export.card, export.tokenizer is not None))


def card_of_export(config: Mapping[str, Any]) -> Card:
    if (version := config.get("format_version")) != FORMAT_VERSION:
        raise MercuryError(f"format version {version} is not {FORMAT_VERSION}; upgrade Mercury")
    return Card.from_dict(
        {k: v for k, v in config.items() if k not in ("model_type", "format_version")}
    )
