"""One training run, from its settings to its export."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch

from mercury.checkpoint.config import CheckpointConfig
from mercury.checkpoint.export import Export, holds_weights, read_export_config, save_export
from mercury.checkpoint.training_checkpoint import TrainingCheckpoint
from mercury.checkpoint.training_summary import summarise
from mercury.data.source import Source
from mercury.errors import MercuryError
from mercury.model.block_drafter import BlockDrafter
from mercury.model.devices import choose_device
from mercury.model.transformer import Transformer, meta_model
from mercury.model.weights import ALL_ROWS, deferred
from mercury.training import cluster
from mercury.training.block_drafter.start import export_with_drafter, target_with_new_drafter
from mercury.training.callbacks import MetricsLogger, ProgressBar
from mercury.training.callbacks.loggers import check_logger
from mercury.training.checkpointing import Checkpointer, RunFolder, RunRecord, SavedRun, recipe_of
from mercury.training.checkpointing.recipe import command_of, without_later_settings
from mercury.training.config import RunConfig, balance_for
from mercury.training.module import DiffusionModule
from mercury.training.parts import parts_of
from mercury.training.rl.questions import Questions
from mercury.training.sizing import Sizing, accumulations
from mercury.training.start import (
    planned_model,
    starting_model,
    with_adapters,
    with_decoding_defaults,
)
from mercury.training.strategies import make_strategy
from mercury.training.teacher import remove_parts

logger = logging.getLogger(__name__)

_FIRST_RELEASE_WARNING = (
    "warning: this run goes on as the first release trained it, which shows the model each text's"
    " length; its val/bound on texts is therefore too low, and a new run has no such fault"
)


def train(config: RunConfig, callbacks: Sequence[lightning.Callback] = ()) -> Path:
    """Train, or go on training, in `config.run_dir`. Return the folder of the export."""
    config = cluster.resolve_devices(config)
    trainer = make_trainer(config)
    is_rank_zero = trainer.is_global_zero
    if is_rank_zero:
        check_logger(config.logger)
    folder = RunFolder(config.run_dir)
    saved = folder.saved_run()
    if saved is not None:
        if saved.record.packing_version == 1:
            config = without_later_settings(config)
        folder.check_recipe(saved, recipe_of(config, None))
    planned = _planned(config, folder, saved)
    config, data = _sized_run_and_data(config, planned, saved, trainer)
    trainer.accumulate_grad_batches = config.trainer.accumulate_grad_batches or 1
    folder.check_outside_data(data)
    with folder.locked() if is_rank_zero else contextlib.nullcontext():
        if saved := folder.saved_run():  # Another command may have saved in the meantime.
            planned = _planned(config, folder, saved)
            if saved.record.packing_version == 1:
                data = data.as_first_release()
        recipe = recipe_of(config, data)
        if saved is not None:
            folder.check_recipe(saved, recipe)
        has_steps_left = not _reached_limit(config, saved)
        if config.teacher.sampler and has_steps_left and trainer.strategy.launcher is not None:
            # The other ranks would start only with the fit, after the teacher has written.
            trainer.strategy.launcher.launch(lambda: None)
        start = _start(config, data, planned, saved)
        if has_steps_left:
            record = _record(config, start, recipe, saved)
            with cluster.lost_peer_explained():
                _fit(trainer, config, data, folder, start, saved, record, callbacks)
        elif is_rank_zero and saved is not None:
            limit = _reached_limit(config, saved)
            logger.info(
                f"{folder.path} has taken {saved.step} steps; raise trainer.{limit} to go on"
            )
        if is_rank_zero:
            remove_parts(config)
            _export(config, folder, start, saved)
            logger.info("exported %s", folder.export)
    return folder.export


def make_trainer(config: RunConfig) -> lightning.Trainer:
    """Return a trainer for the run's devices and strategy, which has no callback of ours yet."""
    device = choose_device(config.device)
    num_devices = config.trainer.devices or 1
    devices: list[int] | int = num_devices
    if device.type == "cuda":
        first = device.index or 0
        device = torch.device("cuda", first)
        devices = list(range(first, first + num_devices))
    return lightning.Trainer(
        accelerator=device.type,
        devices=devices,
        num_nodes=config.trainer.num_nodes,
        strategy=make_strategy(config.trainer, device),
        plugins=cluster.environment(),
        max_steps=-1,  # The module stops the run, at whichever limit it reaches first.
        max_epochs=-1,
        default_root_dir=config.run_dir,
        # Our callbacks and the batch source do these jobs, in steps and not in epochs.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        use_distributed_sampler=False,
    )


def _reached_limit(config: RunConfig, saved: SavedRun | None) -> str | None:
    return None if saved is None else saved.totals.reached_limit(config.trainer)


def _record(
    config: RunConfig, start: Export, recipe: dict[str, Any], saved: SavedRun | None
) -> RunRecord:
    """Return what the checkpoints will say of the run. A resumed one keeps its id and packing."""
    record = RunRecord(start.config, recipe, secrets.token_hex(6), command=command_of(config))
    if saved is None:
        return record
    run_id = saved.record.run_id or record.run_id
    return dataclasses.replace(record, run_id=run_id, packing_version=saved.record.packing_version)


def _planned(config: RunConfig, folder: RunFolder, saved: SavedRun | None) -> Export | None:
    """Return the meta model of a new run or of a resumed one, or None for a block drafter's run."""
    if config.block_drafter.layers:
        return None
    if saved is None:
        return planned_model(config)
    stored = saved.record.config
    resumed = Export(stored, meta_model(stored.model, torch.float32), folder.tokenizer())
    return with_adapters(resumed, config)


def _sized_run_and_data(
    config: RunConfig, planned: Export | None, saved: SavedRun | None, trainer: lightning.Trainer
) -> tuple[RunConfig, Source]:
    """Choose the accumulation and find the data. A run that cannot fit is refused first."""
    sizing = None
    if planned is None:
        config = config.with_trainer(accumulate_grad_batches=accumulations(config)[0])
    else:
        _check_experts(config, planned.config)
        sizing = Sizing(config, planned, trainer.strategy.root_device)
        accumulation = sizing.config.trainer.accumulate_grad_batches
        config = config.with_trainer(accumulate_grad_batches=accumulation)
    if not trainer.is_global_zero or _reached_limit(config, saved):
        sizing = None
    if sizing is not None:
        sizing.check_weights()
    is_rl = bool(config.rl.likelihood)
    data = Questions(config) if is_rl else Source(config.data, prompts_only=planned is None)
    if trainer.is_global_zero:
        logger.info(cluster.describe_devices(config))
    if sizing is not None:
        # Texts are packed into full rows.
        sizing.check_rows(lambda: not (is_rl or config.teacher.sampler or data.has_chats))
    return config, data


def _start(
    config: RunConfig, data: Source, planned: Export | None, saved: SavedRun | None
) -> Export:
    """Return what the run starts from. Its `read_weights` are those of the model to train."""
    if planned is None:
        start = target_with_new_drafter(config, data)
        assert isinstance(start.draft_model, BlockDrafter)
        start.draft_model.borrow(start.model)
        start = dataclasses.replace(start, read_weights=deferred(start.draft_model, None))
    elif saved is None:
        start = starting_model(config, data, planned)
    else:
        start = dataclasses.replace(planned, config=with_decoding_defaults(planned.config, config))
    if saved is not None:
        return dataclasses.replace(start, read_weights=saved.checkpoint.trained_weights())
    if config.init_from and start.read_weights is not None:
        # This fetches and checks the weights before the data is tokenised.
        start.read_weights("norm.weight", ALL_ROWS)
    return start


def _trained_model(start: Export) -> Transformer:
    return start.draft_model or start.model


def _check_experts(config: RunConfig, start: CheckpointConfig) -> None:
    """Refuse settings that do not suit the model's experts, before the data is tokenised."""
    moe = start.model.moe
    balance_for(moe, config.balance)
    group_size = config.trainer.expert_parallel
    if group_size > 1 and (moe is None or moe.experts % group_size):
        raise MercuryError(
            f"trainer.expert_parallel ({group_size}) must divide the model's experts"
            f" ({moe.experts if moe else 'none'})"
        )


def _fit(
    trainer: lightning.Trainer,
    config: RunConfig,
    data: Source,
    folder: RunFolder,
    start: Export,
    saved: SavedRun | None,
    record: RunRecord,
    extra_callbacks: Sequence[lightning.Callback],
) -> None:
    """Take the steps that remain. The last one ends in a checkpoint."""
    if trainer.is_global_zero:
        data.omissions.warn(start.tokenizer.template if start.tokenizer else None)
    batch_source, objective, validation = parts_of(config, data, start, trainer.is_global_zero)
    checkpointer = Checkpointer(folder, config.trainer.checkpoint_every_n_steps, record, saved)
    callbacks: list[lightning.Callback] = [MetricsLogger(config, record.run_id)]
    if config.trainer.enable_progress_bar:
        callbacks.append(ProgressBar())
    # Saving comes before validating, so that a validation that fails loses no steps.
    callbacks += [checkpointer, validation, *extra_callbacks]
    trainer.callbacks += callbacks  # type: ignore[attr-defined]

    if trainer.is_global_zero:
        if saved is None:
            folder.begin_run(start.tokenizer)
            folder.save_held_out(data)
        _log_start(config, start, saved)
        if data.first_release and start.config.diffusion.objective.whole_sequence:
            logger.warning(_FIRST_RELEASE_WARNING)
    module = DiffusionModule(_trained_model(start), objective, config, batch_source)
    assert start.read_weights is not None
    module.trainer = trainer
    module.strategy.read_weights = start.read_weights
    trainer.fit(module, ckpt_path=folder.checkpoint if saved else None, weights_only=True)


def _export(config: RunConfig, folder: RunFolder, start: Export, saved: SavedRun | None) -> None:
    """Export the last checkpoint's EMA, with any LoRA adapters merged in."""
    checkpoint = TrainingCheckpoint(folder.checkpoint)
    _, read = checkpoint.exported_weights()
    if config.block_drafter.layers:
        export = export_with_drafter(config, start, read)
    else:
        model = meta_model(start.config.model, torch.float32)
        export = Export(start.config, model, start.tokenizer, read_weights=read)
    if saved is not None and holds_weights(folder.export, export):
        tuned = _keep_tuning(export.config, saved.record.config, folder.export)
        export = dataclasses.replace(export, config=tuned)
    save_export(dataclasses.replace(export, training=summarise(checkpoint)), folder.export)


def _keep_tuning(
    new: CheckpointConfig, trained: CheckpointConfig, export: Path
) -> CheckpointConfig:
    """Return the config for weights exported again, with what `tune` and `calibrate` found.

    A decoding option that this command has changed from `trained` wins over a tuned one.
    """
    try:
        stored = read_export_config(export)
    except MercuryError:  # A damaged export is simply replaced.
        return new
    if stored is None:
        return new
    changed = {name for name, value in new.decoding.items() if trained.decoding.get(name) != value}
    tuned = {name: value for name, value in stored.tuned.items() if name not in changed}
    return dataclasses.replace(stored, decoding=new.decoding, tuned=tuned, origin=new.origin)


def _log_start(config: RunConfig, start: Export, saved: SavedRun | None) -> None:
    parameters = list(_trained_model(start).parameters())
    total = sum(parameter.numel() for parameter in parameters)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    size = f"{total / 1e6:.2f}M parameters"
    if trained < total:
        size += f", {trained:,} of them trained"
    logger.info(f"model: {size}, {start.config.model.vocab_size} tokens in the vocabulary")
    if config.trainer.world_size > 1:
        logger.info(f"devices: {config.trainer.world_size}, under {config.trainer.strategy}")
    if (accumulation := config.trainer.accumulate_grad_batches or 1) > 1:
        rows = config.data.batch_size // config.micro_batches_per_step
        logger.info(f"a device takes a step's rows in {accumulation} micro-batches of {rows}")
    if saved is None:
        logger.info(f"starting from {config.init_from or 'random weights'}")
    else:
        of_all = f" of {config.trainer.max_steps}" if config.trainer.max_steps else ""
        logger.info(f"resuming {config.run_dir} at step {saved.step}{of_all}")
