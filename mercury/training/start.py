"""The model that a new run starts from: random weights, or those of `init_from`."""

import dataclasses
import itertools

import torch

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.checkpoint.loading import LoadOverrides, load_checkpoint
from mercury.data.examples import texts_of
from mercury.data.source import Source
from mercury.diffusion.config import DiffusionConfig, ObjectiveConfig
from mercury.diffusion.schedules import LogLinear, schedule_from_dict
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.transformer import Transformer
from mercury.schema import build, flatten, given
from mercury.text.bpe import train_bpe
from mercury.text.fill_in import MARKERS, FillIn
from mercury.text.tokenizer import Tokenizer
from mercury.training.adapters import with_drafter
from mercury.training.config import RunConfig

_DEFAULT_VOCAB_SIZE = 2048
_TOKENIZER_CHARACTERS = 20_000_000  # a BPE gains little from more


def starting_model(config: RunConfig, source: Source, weights: bool = True) -> Export:
    device = torch.device("cpu" if weights else "meta")
    with device:
        name = config.init_from
        start = _inherited(config, name, device) if name else _new(config, source)
    if config.data.max_length > start.config.model.context_length:
        raise MercuryError(
            f"data.max_length ({config.data.max_length}) exceeds model.context_length"
            f" ({start.config.model.context_length})"
        )
    chat, fill_in = start.config.chat or source.has_chats, _fill_in(config, start)
    card = dataclasses.replace(start.config, chat=chat, fill_in=fill_in)
    return dataclasses.replace(start, config=card)


def _fill_in(config: RunConfig, start: Export) -> FillIn | None:
    if start.config.diffusion.objective.whole_sequence:
        if config.data.fim_share:
            raise MercuryError("data.fim_share is not for whole-sequence models: they fill any gap")
        return None
    if not config.data.fim_share or start.config.fill_in:
        return start.config.fill_in
    if start.tokenizer is None:
        raise MercuryError("data.fim_share needs text, and the model has no tokenizer")
    return FillIn.of(start.tokenizer)


def _new(config: RunConfig, source: Source) -> Export:
    if config.data.tokenizer:
        tokenizer = Tokenizer.load(config.data.tokenizer)
    else:
        texts, size = [], 0
        for text in itertools.chain.from_iterable(map(texts_of, source.examples("train"))):
            texts.append(text)
            if (size := size + len(text)) > _TOKENIZER_CHARACTERS:
                break
        markers = MARKERS if config.data.fim_share else ()
        tokenizer = train_bpe(texts, config.data.vocab_size or _DEFAULT_VOCAB_SIZE, markers)
    absorbing = config.noise != "uniform"
    base = DiffusionConfig(
        "absorbing" if absorbing else "uniform",
        len(tokenizer) if absorbing else None,  # outside the tokenizer, so no text can hold it
        LogLinear(),
    )
    diffusion = _diffusion(config, base, base.mask_token_id)
    derived = {"vocab_size": len(tokenizer) + absorbing, "stream_embedding": not absorbing}
    # Masks show how noisy a block is, and normalised scores need to know no more.
    needs_time = diffusion.denoises and (not absorbing or diffusion.objective.scores == "free")
    defaults = {"context_length": config.data.max_length, "time_conditioning": needs_time}
    shape = build(ModelConfig, {**defaults, **given(config.model), **derived}, "model.")
    torch.manual_seed(config.seed)
    return Export(
        CheckpointConfig(shape, diffusion, tokenizer.end_ids), Transformer(shape), tokenizer
    )


def _inherited(config: RunConfig, name: str, device: torch.device) -> Export:
    changes = LoadOverrides(
        quantize="none", mask_token_id=config.mask_token_id, tokenizer=config.data.tokenizer
    )
    base = load_checkpoint(name, device, torch.float32, changes)
    old = dataclasses.asdict(base.config.model)
    context = max(old["context_length"], config.data.max_length)
    chosen = flatten(given({"model": config.model, "noise": config.noise}))
    context = chosen.pop("model.context_length", context)
    shape = build(ModelConfig, {**old, "context_length": context}, "model.")
    fixed = flatten({"model": old, "noise": base.config.diffusion.noise})
    for key, wanted in chosen.items():
        if wanted != (found := fixed.get(key, "no such setting")):
            raise MercuryError(
                f"{key}={wanted} contradicts init_from, which has {found};"
                " experiment=finetune takes the model as it is"
            )
    base.model.config, was = shape, base.config.diffusion
    mask = was.mask_token_id
    if mask is None and was.noise == "absorbing" and config.objective.get("score_entropy_weight"):
        mask = _add_mask(base.model, base.tokenizer)
    diffusion = _diffusion(config, was, mask)
    if config.drafter.rank:
        if not (was.predicts_next_token and diffusion.can_verify):
            raise MercuryError(
                "drafter.rank needs an init_from that predicts the next token, and objective=block"
                " with absorbing noise"
            )
        base = dataclasses.replace(
            base, model=with_drafter(base.model, config.drafter.rank, config.seed)
        )
    same_kind = diffusion.objective.whole_sequence == was.objective.whole_sequence
    kept = {k: v for k, v in base.config.decoding.items() if same_kind or k != "block_size"}
    card = dataclasses.replace(
        base.config, model=base.model.config, diffusion=diffusion, decoding=kept, tuned={}
    )
    return dataclasses.replace(base, config=card)


def _add_mask(model: Transformer, tokenizer: Tokenizer | None) -> int:
    """Take a row that the tokenizer leaves unused, or add one. It starts as the mean token."""
    size = model.config.vocab_size
    mask = size if tokenizer is None else len(tokenizer)
    for name in ("embedding", "untied_head"):
        if (table := getattr(model, name)) is not None:
            rows = [table[:mask], table[:mask].mean(0, keepdim=True), table[mask + 1 :]]
            setattr(model, name, torch.nn.Parameter(torch.cat(rows).detach()))
    model.config = dataclasses.replace(model.config, vocab_size=max(size, mask + 1))
    return mask


def _diffusion(config: RunConfig, base: DiffusionConfig, mask: int | None) -> DiffusionConfig:
    objective = {**dataclasses.asdict(base.objective), **given(config.objective)}
    return dataclasses.replace(
        base,
        mask_token_id=mask,
        schedule=schedule_from_dict(config.schedule) if given(config.schedule) else base.schedule,
        objective=build(ObjectiveConfig, objective, "objective."),
        block_size=config.block_size or base.block_size,
        temperature_weights=None,
    )
