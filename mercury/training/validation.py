"""Validation: the held-out likelihood, and samples drawn with the run's decoding options."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import numpy as np
from lightning.pytorch.loggers import WandbLogger

from mercury.api import LanguageModel
from mercury.data.batches import validation_batches
from mercury.data.corpus import Corpus
from mercury.diffusion.streams import Document
from mercury.evaluation.likelihood import row_losses, summarise
from mercury.training.config import RunConfig
from mercury.training.module import DiffusionModule
from mercury.training.monitor import log_figures
from mercury.training.periodic import Periodic
from mercury.training.routing import LEVELS, Tally


class Validation(Periodic):
    def __init__(
        self, config: RunConfig, lm: LanguageModel, held_out: Corpus, train: Corpus
    ) -> None:
        super().__init__(config.trainer.val_every_n_steps)
        self._lm, self._seed, self._inherits = lm, config.seed, bool(config.init_from)
        self._folder = Path(config.run_dir, "logs")
        self._batches = validation_batches(
            held_out,
            lm.card.diffusion,
            config.data.batch_size // config.parts,
            config.trainer.val_rows,
        )
        corpus = held_out or train
        rows = corpus.take(np.arange(config.trainer.val_samples) % len(corpus))
        self._prompts = [self._prompt(row[0]) for row in rows]

    def _prompt(self, document: Document) -> list[int]:
        """A chat up to its first answer, or the empty text."""
        given = int(document.target.argmax())
        if given > 1 or self._lm.tokenizer is None:
            return document.tokens[:given].tolist()
        return [self._lm.tokenizer.start_id]

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        if self._inherits and self._batches and trainer.is_global_zero and not trainer.global_step:
            self._log_likelihood(trainer)  # what training is to improve on

    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        if not trainer.is_global_zero:
            return
        if self._batches:
            self._log_likelihood(trainer)
        if self._prompts:
            self._log_samples(trainer)

    def _log_likelihood(self, trainer: lightning.Trainer) -> None:
        model, diffusion = self._lm.model, self._lm.card.diffusion
        tally = Tally(model.config, model.head.device) if model.config.moe else None
        losses = row_losses(model, diffusion, self._batches, tally.add if tally else None)
        figures = summarise(losses, diffusion)
        shown = (f"{k} {v:.3f}" for k, v in figures.items() if not k.endswith("stderr"))
        message = f"step {trainer.global_step}: held-out nats per token: {', '.join(shown)}"
        if tally is not None:
            figures |= tally.figures()
            busiest, idle = figures["experts/busiest"], figures["experts/idle"]
            message += f"; the busiest expert has {busiest:.2f}x the mean load, {idle:.0f} are idle"
            loads = dict(zip(LEVELS, tally.load.transpose(0, 1).long().tolist(), strict=True))
            self._append("expert_load.jsonl", [{"step": trainer.global_step, **loads}])
        log_figures(trainer, "val", figures)
        print(message, file=sys.stderr)

    def _append(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)

    def _log_samples(self, trainer: lightning.Trainer) -> None:
        tokenizer = self._lm.tokenizer
        seeds = [self._seed + index for index in range(len(self._prompts))]
        options = self._lm.options()
        rows = [
            {
                "step": trainer.global_step,
                "refinement_steps": options.refinement_steps,
                "temperature": options.temperature,
                "prompt": str(prompt) if tokenizer is None else tokenizer.decode(prompt),
                "text": str(out.token_ids) if tokenizer is None else out.text,
            }
            for prompt, out in zip(
                self._prompts, self._lm.generate(self._prompts, seed=seeds), strict=True
            )
        ]
        self._append("samples.jsonl", rows)
        print(f"  sample: {rows[0]['text']!r:.160}", file=sys.stderr)
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                table: list[list[Any]] = [list(row.values()) for row in rows]
                logger.log_text("val/samples", list(rows[0]), table, step=trainer.global_step)
