"""One evaluation, from its settings to its folder of results."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import torch

from mercury.api import load
from mercury.api.loading import LoadOptions
from mercury.errors import MercuryError
from mercury.evaluation.perplexity import measure_perplexity, with_block_size
from mercury.evaluation.questions import answer_questions, grade_predictions, task_options
from mercury.evaluation.results import SAMPLES, claim_folder, write_results
from mercury.evaluation.tasks import Perplexity, describe_data, task_from_dict
from mercury.schema import Count, Seed, check, given


@dataclasses.dataclass(frozen=True)
class EvaluationConfig(LoadOptions):
    run_dir: str
    task: dict[str, Any]
    checkpoint: str | None = None
    predictions: str | None = None
    limit: Count | None = None
    batch_size: Count = 32
    decoding: dict[str, Any] = dataclasses.field(default_factory=dict)  # only what was chosen

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.checkpoint is None) == (self.predictions is None):
            raise MercuryError("give either checkpoint=FOLDER or predictions=FILE")


def evaluate(config: EvaluationConfig) -> dict[str, Any]:
    task, folder = task_from_dict(config.task), Path(config.run_dir)
    settings: dict[str, Any] = {"task": task.name, "limit": config.limit}
    settings |= {f"task.{name}": value for name, value in config.task.items() if name != "name"}
    model_options = given(config.load_options()).keys() - {"device", "dtype"}
    cache_options = model_options & {"kv_cache", "kv_budget"}
    if isinstance(task, Perplexity) and config.checkpoint:
        _refuse({*config.decoding, *cache_options} - {"seed", "block_size"}, "task=perplexity")
    items: list[Any] = task.items()
    context: dict[str, Any] = {"data": describe_data(items)}

    if config.predictions is not None:
        if isinstance(task, Perplexity):
            raise MercuryError("task=perplexity needs a checkpoint; it has no text to grade")
        _refuse({*config.decoding, *model_options}, "predictions")
        if Path(config.predictions).resolve() == (folder / SAMPLES).resolve():
            raise MercuryError("grading would overwrite the predictions; give another run_dir")
        settings["predictions"] = config.predictions
        outcome = grade_predictions(task, items, Path(config.predictions), config.limit)
        claim_folder(folder, settings, context)
    else:
        assert config.checkpoint is not None
        lm = load(config.checkpoint, **config.load_options())
        settings |= {name: getattr(config, name) for name in ("checkpoint", "dtype", "batch_size")}
        settings |= {"quantize": lm.card.model.quantize or "none", "kv_cache": lm.cache.kv_cache}
        settings |= given({name: getattr(config, name) for name in ("tokenizer", "chat")})
        context["weights"] = _describe_weights(lm.model)
        context["machine"] = _machine(lm.model.head.device)
        if isinstance(task, Perplexity):
            if "block_size" in config.decoding:
                lm = with_block_size(lm, config.decoding["block_size"])
                settings["block_size"] = lm.card.diffusion.block_size
            seed = settings["seed"] = check("seed", config.decoding.get("seed", 0), Seed)
            claim_folder(folder, settings, context)
            outcome = measure_perplexity(
                lm, items[: config.limit], task.window, seed, config.batch_size
            )
        else:
            options = task_options(lm, task, config.decoding)
            settings |= dataclasses.asdict(options)
            claim_folder(folder, settings, context)
            outcome = answer_questions(lm, task, items[: config.limit], options, config.batch_size)
    return write_results(folder, outcome, settings, context)


def _refuse(options: set[str], mode: str) -> None:
    if options:
        raise MercuryError(f"{min(options)} has no effect with {mode}, which generates nothing")


def _describe_weights(model: torch.nn.Module) -> dict[str, str]:
    """A hash of the tensors as they were loaded."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
    return {"sha256": digest.hexdigest()}


def _machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"
