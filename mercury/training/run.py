"""One training run, from its settings to its export."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import lightning
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from mercury.api import LanguageModel
from mercury.atomic import replacing
from mercury.checkpoint.card import Card
from mercury.checkpoint.export import Export, save_export
from mercury.data.batches import TrainingParts
from mercury.data.corpus import Corpus
from mercury.data.packing import Packer
from mercury.data.source import Source
from mercury.errors import MercuryError
from mercury.model.placement import choose_device
from mercury.model.transformer import Transformer
from mercury.sampling.options import resolve_options
from mercury.schema import given
from mercury.text.tokenizer import Tokenizer
from mercury.training import monitor, resume
from mercury.training.config import RunConfig, balance_for
from mercury.training.module import DiffusionModule
from mercury.training.start import starting_model
from mercury.training.validation import Validation


def train(config: RunConfig, callbacks: Sequence[lightning.Callback] = ()) -> Path:
    """Train, or go on training, in `config.run_dir`. Returns the folder of the export."""
    run_dir, checkpoint = Path(config.run_dir), resume.checkpoint_path(config)
    trainer = _trainer(config)
    source = Source(config.data)
    recipe = resume.recipe_of(config, source)
    if checkpoint.exists():
        card, step = resume.saved_progress(checkpoint, recipe)
        saved = Tokenizer.load(run_dir / "tokenizer") if (run_dir / "tokenizer").exists() else None
        start = Export(card, Transformer(card.model), saved)
    elif (run_dir / "export").exists():
        raise MercuryError(f"{run_dir} has an export but no checkpoint; give another run_dir")
    else:
        start, step = starting_model(config, source), 0
    card = _with_decoding(start.card, config)
    tokenizer, balance = start.tokenizer, balance_for(card.model.moe, config.balance)

    packer = Packer.of(card, tokenizer, config.data.max_length)
    corpus, held_out = _corpora(source, packer)
    start.model.gradient_checkpointing = config.trainer.gradient_checkpointing
    module = DiffusionModule(start.model, card.diffusion, config.optimizer, balance)
    result = Export(card, module.final_model, tokenizer)
    if trainer.is_global_zero and not step and tokenizer is not None:
        with replacing(run_dir / "tokenizer") as scratch:
            tokenizer.save(scratch)
    size = sum(parameter.numel() for parameter in start.model.parameters())
    _say(f"model: {size / 1e6:.2f}M parameters, {card.model.vocab_size} tokens in the vocabulary")
    if not step:
        _say(f"starting from {config.init_from or 'random weights'}")
    elif step >= config.trainer.max_steps:
        _say(f"{run_dir} has taken {step} steps already; raise trainer.max_steps to go on")
    else:
        _say(f"resuming {run_dir} at step {step} of {config.trainer.max_steps}")

    trainer.callbacks += [  # type: ignore[attr-defined]
        monitor.StepLog(config.trainer.log_every_n_steps),
        *([monitor.Progress()] if config.trainer.enable_progress_bar else []),
        resume.Checkpointing(config, recipe, card),
        Validation(config, LanguageModel(result), held_out, corpus),
        *callbacks,
    ]
    for logger in trainer.loggers:
        logger.log_hyperparams(dataclasses.asdict(config))
    parts = TrainingParts(corpus, card.diffusion, config.data.batch_size, config.parts, config.seed)
    trainer.fit(
        module,
        datamodule=_Feed(parts, config.data.workers),
        ckpt_path=checkpoint if step else None,
        weights_only=True,
    )
    if trainer.is_global_zero:
        save_export(result, run_dir / "export")
        monitor.close_loggers(trainer)
    _say(f"exported {run_dir / 'export'}")
    return run_dir / "export"


def _with_decoding(card: Card, config: RunConfig) -> Card:
    """A whole-sequence model is trained on no blocks, so there `block_size` is for decoding."""
    size = config.block_size if card.diffusion.objective.whole_sequence else None
    chosen = given({**config.decoding, "block_size": size})
    decoding = {**card.decoding, **chosen}
    # `threshold` is a default for that sampler, whichever one the run itself uses.
    resolve_options(card.diffusion, decoding, {**chosen, "threshold": None})
    return dataclasses.replace(card, decoding=decoding)


def _trainer(config: RunConfig) -> lightning.Trainer:
    device, count = choose_device(config.device), config.trainer.devices
    first = device.index or 0
    if device.type == "cuda":
        choose_device(f"cuda:{first + count - 1}")
    return lightning.Trainer(
        accelerator=device.type,
        devices=list(range(first, first + count)) if device.type == "cuda" else count,
        strategy="ddp" if count > 1 else "auto",
        precision=config.trainer.precision,
        max_steps=config.trainer.max_steps,
        max_epochs=-1,
        accumulate_grad_batches=config.trainer.accumulate_grad_batches,
        logger=monitor.make_loggers(config.logger, Path(config.run_dir)),
        plugins=resume.AtomicCheckpointIO(),
        default_root_dir=config.run_dir,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        use_distributed_sampler=False,
    )


def _corpora(source: Source, packer: Packer) -> tuple[Corpus, Corpus]:
    corpus, held_out = Corpus(source, "train", packer), Corpus(source, "validation", packer)
    too_long = f"longer than data.max_length={packer.max_length}"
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


class _Feed(lightning.LightningDataModule):
    """This rank's parts, from the step that the trainer has reached. There are no epochs."""

    def __init__(self, parts: TrainingParts, workers: int) -> None:
        super().__init__()
        self._parts, self._workers = parts, workers

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        first = self.trainer.global_step * self._parts.parts + self.trainer.global_rank
        return DataLoader(
            self._parts,  # type: ignore[arg-type]
            batch_size=None,
            sampler=itertools.count(first, self.trainer.world_size),
            num_workers=self._workers,
        )


@rank_zero_only
def _say(message: str) -> None:
    print(message, file=sys.stderr)
