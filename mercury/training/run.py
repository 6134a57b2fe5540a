"""One training run, from its settings to its export."""

import contextlib
import dataclasses
import itertools
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

import lightning
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export, holds_weights, save_export, stored_card
from mercury.checkpoint.stored_config import config_to_dict
from mercury.data.batches import TrainingParts
from mercury.data.corpus import Corpus
from mercury.data.source import Source
from mercury.engine.resolve import resolve_options
from mercury.errors import MercuryError
from mercury.model.devices import choose_device
from mercury.model.transformer import from_state_dict, meta_model
from mercury.schema import given
from mercury.training import adapters, cluster, monitor
from mercury.training.batch_sources import corpus_of
from mercury.training.config import RunConfig, balance_for
from mercury.training.folder import RunFolder, Saved, recipe_of
from mercury.training.module import DiffusionModule
from mercury.training.saving import Saving, ignore_signals
from mercury.training.start import starting_model
from mercury.training.strategies import make_strategy
from mercury.training.teacher import trajectories
from mercury.training.validation import Validation


def train(config: RunConfig, callbacks: Sequence[lightning.Callback] = ()) -> Path:
    """Train, or go on training, in `config.run_dir`. Returns the folder of the export."""
    config, folder = cluster.placed(config), RunFolder(config.run_dir)
    trainer = _trainer(config)
    source = Source(config.data)
    folder.refuse_own_logs(source)
    with folder.claimed() if trainer.is_global_zero else contextlib.nullcontext():
        recipe = recipe_of(config, source)
        saved = folder.saved(recipe)
        start = _start(config, source, folder, saved, trainer.is_global_zero)
        if saved is not None and saved.step >= config.trainer.max_steps:
            _say(f"{folder.path} has taken {saved.step} steps; raise trainer.max_steps to go on")
        else:
            run_id = (saved and saved.run_id) or secrets.token_hex(6)
            record = {"recipe": recipe, "card": config_to_dict(start.config), "run_id": run_id}
            saving = Saving(folder, config.trainer.checkpoint_every_n_steps, record)
            trainer.strategy.checkpoint_io = saving.writer
            corpus, held_out = _corpora(config, source, start)
            trainer.callbacks += [  # type: ignore[attr-defined]
                monitor.StepLog(config, run_id),
                *([monitor.Progress()] if config.trainer.enable_progress_bar else []),
                saving,
                Validation(config, start, held_out, corpus),
                *callbacks,
            ]
            if saved is None and trainer.is_global_zero:
                folder.begin(start)
                folder.keep_held_out(source)
            _announce(config, start, saved)
            trainer.fit(
                DiffusionModule(start.model, start.config.diffusion, config),
                datamodule=_Feed(config, corpus, start.config),
                ckpt_path=folder.checkpoint if saved else None,
                weights_only=True,
            )
        if trainer.is_global_zero:
            weights = folder.weights(averaged=True, frozen=config.freezes)
            model = from_state_dict(start.config.model, adapters.merged(weights, config.lora))
            card = start.config
            if saved is not None and holds_weights(folder.export, model):
                card = _as_adjusted(card, saved.card, folder.export)
            save_export(Export(card, model, start.tokenizer), folder.export)
    _say(f"exported {folder.export}")
    return folder.export


def _start(
    config: RunConfig, source: Source, folder: RunFolder, saved: Saved | None, first: bool
) -> Export:
    """Only the first rank has weights. The others get theirs from it."""
    if saved is None:
        start = starting_model(config, source, weights=first)
    else:
        start = Export(saved.card, meta_model(saved.card.model, torch.float32), folder.tokenizer())
    model, moe, devices = start.model, start.config.model.moe, config.trainer.expert_parallel
    balance_for(moe, config.balance)  # refused now, before the data is tokenised
    if devices > 1 and (moe is None or moe.experts % devices):
        raise MercuryError(
            f"trainer.expert_parallel ({devices}) must divide the model's experts"
            f" ({moe.experts if moe else 'none'})"
        )
    if config.lora.rank:
        adapters.adapt(model, config.lora, config.seed)
    if config.drafter.rank:
        adapters.freeze_clean_stream(model)
    if model.embedding.is_meta:
        model.to_empty(device="cpu")
    if saved is not None and first:
        model.load_state_dict(folder.weights(averaged=False, frozen=config.freezes))
    return dataclasses.replace(start, config=_with_decoding(start.config, config))


def _with_decoding(card: CheckpointConfig, config: RunConfig) -> CheckpointConfig:
    """A whole-sequence model is trained on no blocks, so there `block_size` is for decoding."""
    size = config.block_size if card.diffusion.objective.whole_sequence else None
    chosen = given({**config.decoding, "block_size": size})
    decoding = {**card.decoding, **chosen}
    # `threshold` is a default for that sampler, whichever one the run itself uses.
    resolve_options(card.diffusion, decoding, {**chosen, "threshold": None})
    return dataclasses.replace(card, decoding=decoding)


def _as_adjusted(
    card: CheckpointConfig, trained: CheckpointConfig, export: Path
) -> CheckpointConfig:
    """Exporting the same weights again keeps what `tune` and `calibrate` saved with them."""
    with contextlib.suppress(MercuryError):  # a damaged export is simply replaced
        if (stored := stored_card(export)) is not None:
            new = {k for k, v in card.decoding.items() if trained.decoding.get(k) != v}
            tuned = {name: value for name, value in stored.tuned.items() if name not in new}
            return dataclasses.replace(stored, decoding=card.decoding, tuned=tuned)
    return card


def _trainer(config: RunConfig) -> lightning.Trainer:
    device, count = choose_device(config.device), config.trainer.devices or 1
    first = device.index or 0
    if device.type == "cuda":
        device = torch.device("cuda", first)
    return lightning.Trainer(
        accelerator=device.type,
        devices=list(range(first, first + count)) if device.type == "cuda" else count,
        num_nodes=config.trainer.num_nodes,
        strategy=make_strategy(config.trainer, device),
        plugins=cluster.environment(),
        max_steps=config.trainer.max_steps,
        max_epochs=-1,
        accumulate_grad_batches=config.trainer.accumulate_grad_batches,
        logger=False,  # `monitor.StepLog` opens them
        default_root_dir=config.run_dir,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        use_distributed_sampler=False,
    )


def _corpora(config: RunConfig, source: Source, start: Export) -> tuple[Corpus, Corpus]:
    if config.teacher.sampler:
        corpus = trajectories(config, source)
    else:
        corpus = corpus_of(source, "train", start.config, start.tokenizer)
    held_out = corpus_of(source, "validation", start.config, start.tokenizer)
    too_long = f"longer than data.max_length={source.config.max_length}"
    if not corpus:
        cause = f"every row is {too_long}" if corpus.too_long else "it has no text"
        raise MercuryError(f"nothing to train on in {source.config.path or 'the data'}: {cause}")
    targets = corpus.targets.sum()
    _say(f"data: {len(corpus):,} rows with {targets:,} targets, {len(held_out):,} held out")
    if dropped := corpus.too_long + held_out.too_long:
        _say(f"warning: left out {dropped} rows {too_long}")
    if not held_out:
        _say("warning: nothing is held out, so no likelihood is logged; see data.validation_path")
    return corpus, held_out


def _announce(config: RunConfig, start: Export, saved: Saved | None) -> None:
    parameters = list(start.model.parameters())
    size, trained = (sum(x.numel() for x in parameters if x.requires_grad >= t) for t in (0, 1))
    adapters = f", {trained:,} of them trained" * (trained < size)
    vocabulary = f"{start.config.model.vocab_size} tokens in the vocabulary"
    _say(f"model: {size / 1e6:.2f}M parameters{adapters}, {vocabulary}")
    if (devices := config.trainer.world_size) > 1:
        _say(f"devices: {devices}, under {config.trainer.strategy}")
    if saved is None:
        _say(f"starting from {config.init_from or 'random weights'}")
    else:
        _say(f"resuming {config.run_dir} at step {saved.step} of {config.trainer.max_steps}")


class _Feed(lightning.LightningDataModule):
    """This rank's parts, from the step that the trainer has reached. There are no epochs."""

    def __init__(self, config: RunConfig, corpus: Corpus, card: CheckpointConfig) -> None:
        super().__init__()
        steps = config.data.batch_size, config.parts, config.seed
        self._parts = TrainingParts(
            corpus, card.diffusion, *steps, config.trainer.strategy != "ddp"
        )
        self._workers = config.data.workers

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        first = self.trainer.global_step * self._parts.parts + self.trainer.global_rank
        return DataLoader(
            self._parts,  # type: ignore[arg-type]
            batch_size=None,
            sampler=itertools.count(first, self.trainer.world_size),
            num_workers=self._workers,
            worker_init_fn=ignore_signals,
        )


@rank_zero_only
def _say(message: str) -> None:
    print(message, file=sys.stderr)
