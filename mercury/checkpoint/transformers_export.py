"""Write a model, or a LoRA run's adapter, for transformers, vLLM, PEFT or a family's own code."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mercury.atomic import replacing, write_errors_explained
from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export, is_export, write_weights
from mercury.checkpoint.location import ADAPTER_CONFIG, Location
from mercury.checkpoint.other_layouts import OtherLayout, other_layout
from mercury.checkpoint.peft_adapters import A_SUFFIX, ADAPTER_WEIGHTS, B_SUFFIX, PREFIX
from mercury.checkpoint.tensors import StoredTensors
from mercury.checkpoint.training_checkpoint import TrainingCheckpoint, is_training_checkpoint
from mercury.errors import MercuryError
from mercury.model.devices import dtype_name
from mercury.model.transformer import meta_model
from mercury.model.weights import ALL_ROWS

logger = logging.getLogger(__name__)


def save_for_transformers(export: Export, folder: Path) -> None:
    """Write `export`, which is not quantised, in the layout that `other_layout` chooses."""
    layout, model = other_layout(export.config), export.model
    views = layout.family.views(model.config, model.state_dict())
    code_files, unused = _rest_of_origin(layout)
    sizes = {name: sum(part.nbytes for part in parts) for name, parts in views.items()}
    sizes |= {name: tensor.nbytes for name, tensor in unused.items()}

    def tensors_of(names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:  # Each is a copy, since safetensors refuses views of one storage.
            yield name, unused[name].clone() if name in unused else torch.cat(list(views[name]))

    with replacing(folder) as scratch, write_errors_explained(folder):
        scratch.mkdir()
        _write_json(_model_json(export, layout), scratch / "config.json")
        if generation := _generation_json(export.config, layout):
            _write_json(generation, scratch / "generation_config.json")
        write_weights(sizes, tensors_of, scratch)
        if export.tokenizer is not None:
            export.tokenizer.save_for_transformers(
                scratch, export.config.start_token, export.config.chat
            )
        for path in code_files:
            shutil.copyfile(path, scratch / path.name)


def save_peft_adapter(checkpoint: TrainingCheckpoint, dtype: torch.dtype, folder: Path) -> None:
    """Write the LoRA adapters of a run, under the names of the model that it started from.

    One adapter of a fused matrix becomes several, which have the same A and a part of B each.
    """
    config, recipe = checkpoint.config, checkpoint.record["recipe"]
    layout = _layout_for_adapter(checkpoint)
    shapes, read = checkpoint.averaged_weights()
    ours = meta_model(config.model, dtype).state_dict()
    a_by_storage = {}
    for name in ours:
        stem = name.removesuffix("weight")
        if f"{stem}lora.a.weight" in shapes:
            ours[name] = read(f"{stem}lora.b.weight", ALL_ROWS)
            a_by_storage[ours[name].untyped_storage()] = read(f"{stem}lora.a.weight", ALL_ROWS)
    tensors, modules = {}, set()
    for name, parts in layout.family.views(config.model, ours).items():
        if (a := a_by_storage.get(parts[0].untyped_storage())) is not None:
            module = name.removesuffix(".weight")
            modules.add(module)
            tensors[PREFIX + module + A_SUFFIX] = a.to(dtype, copy=True)
            tensors[PREFIX + module + B_SUFFIX] = torch.cat(list(parts)).to(dtype)

    assert layout.origin is not None
    base, revision = layout.origin.location, None
    if not Path(base).is_absolute():
        base, _, revision = base.partition("@")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if layout.family.attention == "causal" else None,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": recipe["lora.rank"],
        "lora_alpha": recipe.get("lora.alpha") or recipe["lora.rank"],
        "target_modules": sorted(modules),
    }
    with replacing(folder) as scratch, write_errors_explained(folder):
        scratch.mkdir()
        _write_json(settings, scratch / ADAPTER_CONFIG)
        save_file(tensors, scratch / ADAPTER_WEIGHTS, {"format": "pt"})
        shutil.copymode(scratch / ADAPTER_CONFIG, scratch / ADAPTER_WEIGHTS)


def _layout_for_adapter(checkpoint: TrainingCheckpoint) -> OtherLayout:
    config, recipe = checkpoint.config, checkpoint.record["recipe"]
    if not recipe.get("lora.rank"):
        raise MercuryError(
            f"format=peft needs a run with lora.rank, and {checkpoint.path} had none"
        )
    other_way = "format=transformers writes the merged model"
    if config.model.moe is not None:
        raise MercuryError(f"format=peft cannot hold adapters of experts; {other_way}")
    if config.origin is None or not _is_unchanged_origin(recipe["init_from"]):
        raise MercuryError(
            f"format=peft needs a run whose init_from was another project's model; {other_way}"
        )
    layout = other_layout(config)
    if layout.origin is None:
        raise MercuryError(
            f"this run changed the kind of its model, which PEFT cannot; {other_way}"
        )
    return layout


def _is_unchanged_origin(init_from: str) -> bool:
    """Return whether a run started from its origin itself, and not from a descendant of it."""
    if is_training_checkpoint(init_from):
        return False
    location = Location(init_from)
    return not (location.is_adapter or is_export(location.read_json("config.json")))


def _rest_of_origin(layout: OtherLayout) -> tuple[list[Path], dict[str, Tensor]]:
    """Return what only the original has: the authors' code, and the unused tensors."""
    prefixes, has_code = layout.family.unused_tensors, "auto_map" in layout.source
    if layout.origin is None or not (prefixes or has_code):
        return [], {}
    try:
        location = Location(layout.origin.location)
        unused = StoredTensors(location.weight_files()).beginning_with(prefixes) if prefixes else {}
        return location.code_files() if has_code else [], unused
    except MercuryError as error:
        lacking = ["Python files"] if has_code else []
        lacking += [f"{prefix}*" for prefix in prefixes]
        logger.warning(f"warning: the export lacks the original's {', '.join(lacking)}: {error}")
        return [], {}


def _model_json(export: Export, layout: OtherLayout) -> dict[str, Any]:
    stored, tokenizer = dict(layout.source), export.tokenizer
    # The key is `dtype` in transformers 5, and was `torch_dtype` in 4.
    for key in stored.keys() & {"dtype", "torch_dtype"} or ["torch_dtype"]:
        stored[key] = dtype_name(export.model.dtype)
    if layout.origin is None:
        stored["bos_token_id"] = None if tokenizer is None else tokenizer.start_id
        stored["eos_token_id"] = list(export.config.end_token_ids) or None
    return stored


def _generation_json(config: CheckpointConfig, layout: OtherLayout) -> dict[str, Any]:
    stored = dict(layout.origin.generation_config) if layout.origin else {}
    if layout.family.attention != "causal":
        return stored
    if config.end_token_ids:
        stored["eos_token_id"] = list(config.end_token_ids)
    if config.diffusion.mask_token_id is not None:  # Training never touched the mask's logit.
        stored["suppress_tokens"] = [config.diffusion.mask_token_id]
    stored.pop("_from_model_config", None)  # With it, transformers may ignore this file.
    return stored


def _write_json(values: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
