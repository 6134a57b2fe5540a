"""The model that a new run starts from: random weights, or those of `init_from`."""

import dataclasses
import itertools
from pathlib import Path

import torch

from mercury.checkpoint.export import Card, Export, load_export
from mercury.data.examples import texts_of
from mercury.data.source import Source
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.schedules import LogLinear, schedule_from_dict
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.transformer import Transformer
from mercury.schema import build, flatten, given
from mercury.text.bpe import train_bpe
from mercury.text.tokenizer import Tokenizer
from mercury.training.config import RunConfig

_DEFAULT_VOCAB_SIZE = 2048
_TOKENIZER_EXAMPLES = 200_000  # a BPE gains little from more


def starting_model(config: RunConfig, source: Source) -> Export:
    start = _inherited(config, Path(config.init_from)) if config.init_from else _new(config, source)
    if config.data.max_length > start.card.model.context_length:
        raise MercuryError(
            f"data.max_length ({config.data.max_length}) exceeds model.context_length"
            f" ({start.card.model.context_length})"
        )
    chat = any(not isinstance(example, str) for example in source.examples("train"))
    return dataclasses.replace(start, card=dataclasses.replace(start.card, chat=chat))


def _new(config: RunConfig, source: Source) -> Export:
    if config.data.tokenizer:
        tokenizer = Tokenizer.load(config.data.tokenizer)
    else:
        examples = itertools.islice(source.examples("train"), _TOKENIZER_EXAMPLES)
        texts = [text for example in examples for text in texts_of(example)]
        tokenizer = train_bpe(texts, config.data.vocab_size or _DEFAULT_VOCAB_SIZE)
    absorbing = config.noise != "uniform"
    base = DiffusionConfig(
        "absorbing" if absorbing else "uniform",
        len(tokenizer) if absorbing else None,  # outside the tokenizer, so no text can hold it
        LogLinear(),
    )
    diffusion = _diffusion(config, base)
    derived = {"vocab_size": len(tokenizer) + absorbing, "stream_embedding": not absorbing}
    # Masks show how noisy a block is, and normalised scores need to know no more.
    needs_time = diffusion.denoises and (not absorbing or diffusion.objective.scores == "free")
    defaults = {"context_length": config.data.max_length, "time_conditioning": needs_time}
    shape = build(ModelConfig, {**defaults, **given(config.model), **derived}, "model.")
    torch.manual_seed(config.seed)
    return Export(Card(shape, diffusion, (tokenizer.end_id,)), Transformer(shape), tokenizer)


def _inherited(config: RunConfig, folder: Path) -> Export:
    base = load_export(folder, torch.device("cpu"), torch.float32, "none")
    if base.tokenizer is None:
        raise MercuryError(f"{folder} has no tokenizer, so it cannot be trained on text")
    old = dataclasses.asdict(base.card.model)
    context = max(old["context_length"], config.data.max_length)
    chosen = flatten(given({"model": config.model, "noise": config.noise}))
    context = chosen.pop("model.context_length", context)
    shape = build(ModelConfig, {**old, "context_length": context}, "model.")
    fixed = flatten({"model": old, "noise": base.card.diffusion.noise})
    for name, wanted in chosen.items():
        if wanted != (found := fixed.get(name, "no such setting")):
            raise MercuryError(
                f"{name}={wanted} contradicts init_from, which has {found};"
                " experiment=finetune takes the model as it is"
            )
    base.model.config = shape
    card = Card(shape, _diffusion(config, base.card.diffusion), base.card.end_token_ids)
    return dataclasses.replace(base, card=card)


def _diffusion(config: RunConfig, base: DiffusionConfig) -> DiffusionConfig:
    objective = {**dataclasses.asdict(base.objective), **given(config.objective)}
    return dataclasses.replace(
        base,
        schedule=schedule_from_dict(config.schedule) if given(config.schedule) else base.schedule,
        objective=build(ObjectiveConfig, objective, "objective."),
        block_size=config.block_size or base.block_size,
    )
