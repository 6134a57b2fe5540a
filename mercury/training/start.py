"""The model that a new run starts from: random weights, or those of `init_from`.

It stays on the meta device. The strategy asks its `read_weights` for what each device keeps.
"""

import dataclasses
import itertools

import torch
from torch import Tensor

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export
from mercury.checkpoint.loading import LoadOverrides, open_for_training
from mercury.data.examples import reasoning_of, texts_of, tool_texts_of
from mercury.data.source import Source
from mercury.diffusion.config import NO_LOSS, DiffusionConfig, ObjectiveConfig
from mercury.diffusion.losses import DefaultLoss
from mercury.diffusion.schedules import schedule_from_dict
from mercury.engine.resolve import resolve_options
from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.transformer import meta_model
from mercury.model.weights import ALL_ROWS, ReadWeights, deferred, random_weights
from mercury.schema import build, flatten, given
from mercury.text.bpe import train_bpe
from mercury.text.fill_in import MARKERS, FillIn
from mercury.text.tokenizer import Tokenizer
from mercury.training.adapters import add_lora, freeze_clean_stream, with_drafter
from mercury.training.config import RunConfig

_DEFAULT_VOCAB_SIZE = 2048
_TOKENIZER_CHARACTERS = 20_000_000  # A BPE gains little from more text.
# Each weight, and the setting that says outright whether the model has that weight's stream.
_STREAM_SETTINGS = {"score_entropy_weight": "denoises", "next_token_weight": "predicts_next_token"}


def planned_model(config: RunConfig) -> Export:
    """Return a new run's model on the meta device, with any adapters, before any data is read.

    If the run is to train a tokenizer, there is none yet, and the vocabulary is as large as asked.
    """
    if config.init_from:
        planned = _inherited_model(config, config.init_from)
    else:
        named = config.data.tokenizer
        planned = _new_model(config, Tokenizer.load(named) if named else None)
    if config.data.max_length > planned.config.model.context_length and not config.rl.likelihood:
        raise MercuryError(
            f"data.max_length ({config.data.max_length}) exceeds model.context_length"
            f" ({planned.config.model.context_length})"
        )
    return with_adapters(planned, config)


def starting_model(config: RunConfig, data: Source, planned: Export) -> Export:
    """Return `planned` with what depends on the data, such as a new tokenizer."""
    needs_tokenizer = not (config.init_from or config.data.tokenizer)
    start = _new_model(config, _trained_tokenizer(config, data)) if needs_tokenizer else planned
    if config.data.prompt_dropout and start.config.diffusion.mask_token_id is None:
        raise MercuryError("data.prompt_dropout masks prompts, and this model has no mask token")
    completed = dataclasses.replace(
        start.config,
        chat=start.config.chat or data.has_chats,
        fill_in=_fill_in_markers(config, start),
    )
    return dataclasses.replace(start, config=with_decoding_defaults(completed, config))


def with_adapters(start: Export, config: RunConfig) -> Export:
    """Add the run's LoRA adapters to the model of `start`, and freeze what is not to be trained."""
    if config.lora.rank:
        add_lora(start.model, config.lora, config.seed)
    if config.drafter.rank:
        freeze_clean_stream(start.model)
    return dataclasses.replace(start, read_weights=deferred(start.model, start.read_weights))


def with_decoding_defaults(start: CheckpointConfig, config: RunConfig) -> CheckpointConfig:
    """Return `start` with the run's decoding options as its defaults, if they are valid."""
    # A whole-sequence model is not trained on blocks, so for it `block_size` is a decoding option.
    block_size = config.block_size if start.diffusion.objective.whole_sequence else None
    chosen = given({**config.decoding, "block_size": block_size})
    decoding = {**start.decoding, **chosen}
    # `threshold` is a default for that sampler, and is allowed whichever one the run itself uses.
    resolve_options(start.diffusion, decoding, {**chosen, "threshold": None})
    return dataclasses.replace(start, decoding=decoding)


def _fill_in_markers(config: RunConfig, start: Export) -> FillIn | None:
    if start.config.diffusion.objective.whole_sequence:
        if config.data.fim_share:
            raise MercuryError("data.fim_share is not for whole-sequence models: they fill any gap")
        return None
    if not config.data.fim_share or start.config.fill_in:
        return start.config.fill_in
    if start.tokenizer is None:
        raise MercuryError("data.fim_share needs text, and the model has no tokenizer")
    return FillIn.of(start.tokenizer)


def _new_model(config: RunConfig, tokenizer: Tokenizer | None) -> Export:
    num_tokens = _bpe_size(config) if tokenizer is None else len(tokenizer)
    is_uniform = config.noise == "uniform"
    if is_uniform:
        vocab_size = num_tokens
        base = DiffusionConfig("uniform")
    else:
        # The mask's id is outside the tokenizer, so no text can hold it.
        vocab_size = num_tokens + 1
        base = DiffusionConfig("absorbing", mask_token_id=num_tokens)
    diffusion = _diffusion(config, base, _objective(config, base.objective), base.mask_token_id)
    # Masks show how noisy a block is, and normalised scores need to know no more than that.
    needs_time = diffusion.denoises and (is_uniform or diffusion.objective.scores == "free")
    defaults = {"context_length": config.data.max_length, "time_conditioning": needs_time}
    derived = {"vocab_size": vocab_size, "stream_embedding": is_uniform}
    shape = build(ModelConfig, {**defaults, **given(config.model), **derived}, "model.")
    stored = CheckpointConfig(shape, diffusion, tokenizer.end_ids if tokenizer else ())
    weights = random_weights(shape, config.seed)
    return Export(stored, meta_model(shape, torch.float32), tokenizer, read_weights=weights)


def _bpe_size(config: RunConfig) -> int:
    return config.data.vocab_size or _DEFAULT_VOCAB_SIZE


def _trained_tokenizer(config: RunConfig, data: Source) -> Tokenizer:
    """Train a BPE on the start of the run's data."""
    texts = []
    num_characters = 0
    of_examples = (
        (tool_texts_of(example) or texts_of(example)) + reasoning_of(example)
        for example in data.examples("train")
    )
    for text in itertools.chain.from_iterable(of_examples):
        texts.append(text)
        num_characters += len(text)
        if num_characters > _TOKENIZER_CHARACTERS:
            break
    markers = MARKERS if config.data.fim_share else ()
    return train_bpe(texts, _bpe_size(config), markers)


def _inherited_model(config: RunConfig, name: str) -> Export:
    overrides = LoadOverrides(
        mask_token_id=config.mask_token_id,
        attention=config.attention,
        tokenizer=config.data.tokenizer,
        family_options=config.family_options,
    )
    base = open_for_training(name, overrides)
    old = base.config.diffusion
    shape = _inherited_shape(config, base.config)
    read = base.read_weights
    assert read is not None
    objective = _objective(config, old.objective)
    mask = old.mask_token_id
    if mask is None and old.noise == "absorbing" and objective.trains_noisy_stream:
        # The mask takes a row that the tokenizer leaves unused, or else a new one.
        mask = shape.vocab_size if base.tokenizer is None else len(base.tokenizer)
        shape = dataclasses.replace(shape, vocab_size=max(shape.vocab_size, mask + 1))
        read = _with_mask_row(read, mask, shape.vocab_size)
    model = meta_model(shape, torch.float32)
    diffusion = _diffusion(config, old, objective, mask)

    if config.drafter.rank:
        if not (old.predicts_next_token and diffusion.can_verify):
            raise MercuryError(
                "drafter.rank needs an init_from that predicts the next token, and objective=block"
                " with absorbing noise"
            )
        model = with_drafter(model, config.drafter.rank, config.seed)
    decoding = dict(base.config.decoding)
    if objective.whole_sequence != old.objective.whole_sequence:
        decoding.pop("block_size", None)  # It means something else for the other kind of model.
    inherited = dataclasses.replace(
        base.config, model=model.config, diffusion=diffusion, decoding=decoding, tuned={}
    )
    return dataclasses.replace(base, config=inherited, model=model, read_weights=read)


def _inherited_shape(config: RunConfig, base: CheckpointConfig) -> ModelConfig:
    """Return the shape of `base`, of which a run may change only the context length."""
    old = dataclasses.asdict(base.model)
    chosen = flatten(given({"model": config.model, "noise": config.noise}))
    # A rollout ends with the model's context, so RL needs no longer one.
    long_enough = max(
        base.model.context_length, 0 if config.rl.likelihood else config.data.max_length
    )
    context_length = chosen.pop("model.context_length", long_enough)
    shape = build(ModelConfig, {**old, "context_length": context_length}, "model.")
    fixed = flatten({"model": old, "noise": base.diffusion.noise})
    for key, wanted in chosen.items():
        found = fixed.get(key, "no such setting")
        if wanted != found:
            raise MercuryError(
                f"{key}={wanted} contradicts init_from, which has {found};"
                " experiment=finetune takes the model as it is"
            )
    return shape


def _with_mask_row(read: ReadWeights, mask: int, vocab_size: int) -> ReadWeights:
    """Return weights in which the row `mask` of the embedding and the head is the tokens' mean."""

    def read_with_mask(name: str, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(vocab_size)
        if name not in ("embedding", "untied_head") or not start <= mask < stop:
            return read(name, rows)
        table = read(name, ALL_ROWS)
        mean = table[:mask].mean(0, keepdim=True)
        return torch.cat([table[start:mask], mean, table[mask + 1 : stop]])

    return read_with_mask


def _objective(config: RunConfig, base: ObjectiveConfig) -> ObjectiveConfig:
    """Return `base` with the settings that the run gives."""
    chosen = given(config.objective)
    # A new weight overrides what `base` said of its stream, as `objective=autoregressive` must.
    unstated = {setting: None for weight, setting in _STREAM_SETTINGS.items() if weight in chosen}
    values = {**dataclasses.asdict(base), **unstated, **chosen}
    objective = build(ObjectiveConfig, values, "objective.")
    has_weight = objective.score_entropy_weight or objective.next_token_weight
    if not has_weight and isinstance(config.build_loss(), DefaultLoss):
        raise MercuryError(NO_LOSS)
    return objective


def _diffusion(
    config: RunConfig, base: DiffusionConfig, objective: ObjectiveConfig, mask: int | None
) -> DiffusionConfig:
    return dataclasses.replace(
        base,
        mask_token_id=mask,
        schedule=schedule_from_dict(config.schedule) if given(config.schedule) else base.schedule,
        objective=objective,
        block_size=config.block_size or base.block_size,
        temperature_weights=None,  # They were fitted to the weights that training will change.
    )
