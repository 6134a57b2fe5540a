"""Validation: the held-out likelihood, samples, and a task's accuracy.

Rank 0 does it alone, on a plain model with the averaged weights, as a user of the export would.
"""

import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

from mercury.api import LanguageModel
from mercury.checkpoint.export import Export
from mercury.data.batches import validation_batches
from mercury.data.corpus import Corpus
from mercury.diffusion.layout import Document
from mercury.errors import MercuryError
from mercury.evaluation import questions
from mercury.evaluation.likelihood import row_losses, summarise
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import QuestionTask
from mercury.model.transformer import from_state_dict
from mercury.schema import given
from mercury.training.adapters import merged
from mercury.training.config import RunConfig
from mercury.training.module import DiffusionModule
from mercury.training.monitor import log_figures, log_table
from mercury.training.periodic import Periodic
from mercury.training.routing import LEVELS, Tally
from mercury.training.snapshot import final_weights

_BATCH_SIZE = 32


class Validation(Periodic):
    def __init__(self, config: RunConfig, start: Export, held_out: Corpus, train: Corpus) -> None:
        super().__init__(config.trainer.val_every_n_steps)
        self._config, self._start = config, start
        self._batches = validation_batches(
            held_out,
            start.config.diffusion,
            config.data.batch_size // config.parts,
            config.trainer.val_rows,
        )
        corpus = held_out or train
        rows = corpus.take(np.arange(config.trainer.val_samples) % len(corpus))
        self._prompts = [self._prompt(row[0]) for row in rows]
        self._task = None
        if config.task is not None:
            if not isinstance(task := task_from_dict(config.task), QuestionTask):
                raise MercuryError(f"task={task.name} asks no questions; see data.validation_path")
            self._task, self._items = task, task.items()
            task.check()
            lm, decoding = LanguageModel(start), start.config.decoding
            chosen = given({"max_tokens": decoding.get("max_tokens")})
            chosen |= {"temperature": lm.options().temperature} if task.samples > 1 else {}
            self._options = questions.task_options(lm, task, chosen)
            keys = questions.keys_of(task, self._items, config.trainer.val_questions)
            self._asks = questions.asks_for(questions.reader_of(lm), task, self._items, keys)
            questions.refuse_if_none_fits(lm, self._asks, self._options)

    def _prompt(self, document: Document) -> list[int]:
        """A chat up to its first answer, or the empty text."""
        first = int(document.target.argmax())
        if first > 1 or self._start.tokenizer is None:
            return document.tokens[:first].tolist()
        return [self._start.tokenizer.start_id]

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        inherited = self._config.init_from and not trainer.global_step
        if inherited and self._batches and (lm := self._gathered(module)):
            self._log_likelihood(trainer, lm)  # what training is to improve on

    def act(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        if not (self._batches or self._prompts or self._task) or not (lm := self._gathered(module)):
            return
        if self._batches:
            self._log_likelihood(trainer, lm)
        if self._prompts:
            self._log_samples(trainer, lm)
        if self._task:
            self._log_accuracy(trainer, lm, self._task)

    def _gathered(self, module: DiffusionModule) -> LanguageModel | None:
        weights, device = final_weights(module), module.holding.root_device
        if not module.trainer.is_global_zero:
            return None
        model = from_state_dict(self._start.config.model, merged(weights, self._config.lora))
        dtype = module.compute_dtype if device.type == "cuda" else torch.float32
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device, dtype)
        return LanguageModel(dataclasses.replace(self._start, model=model.to(device)))

    def _log_likelihood(self, trainer: lightning.Trainer, lm: LanguageModel) -> None:
        model, diffusion = lm.model, lm.config.diffusion
        tally = Tally(model.config, model.device) if model.config.moe else None
        losses = row_losses(model, diffusion, self._batches, tally.add if tally else None)
        figures = summarise(losses, diffusion)
        shown = (
            f"{name} {value:.3f} +/- {figures[f'{name}_stderr']:.3f}".removesuffix(" +/- nan")
            for name, value in figures.items()
            if not name.endswith("stderr")
        )
        message = f"step {trainer.global_step}: held-out nats per token: {', '.join(shown)}"
        if tally is not None:
            figures |= tally.figures()
            busiest, idle = figures["experts/busiest"], figures["experts/idle"]
            message += f"; the busiest expert has {busiest:.2f}x the mean load, {idle:.0f} are idle"
            loads = dict(zip(LEVELS, tally.load.transpose(0, 1).long().tolist(), strict=True))
            self._append(trainer, "expert_load", [loads])
        log_figures(trainer, "val", figures | losses.by_level())
        print(message, file=sys.stderr)

    def _log_samples(self, trainer: lightning.Trainer, lm: LanguageModel) -> None:
        seeds = [self._config.seed + index for index in range(len(self._prompts))]
        tokenizer, options = lm.tokenizer, lm.options()
        replies = lm.generate(self._prompts, seed=seeds)
        rows = [
            {
                "refinement_steps": options.refinement_steps,
                "temperature": options.temperature,
                "prompt": str(prompt) if tokenizer is None else tokenizer.decode(prompt),
                "text": str(out.token_ids) if tokenizer is None else out.text,
            }
            for prompt, out in zip(self._prompts, replies, strict=True)
        ]
        log_table(trainer, "val/samples", self._append(trainer, "samples", rows))
        print(f"  sample: {rows[0]['text']!r:.160}", file=sys.stderr)

    def _log_accuracy(
        self, trainer: lightning.Trainer, lm: LanguageModel, task: QuestionTask
    ) -> None:
        finished = questions.replies(self._options, _BATCH_SIZE, lm, self._asks)
        samples = sorted(questions.assessed(task, self._items, finished), key=questions.key_of)
        figures = task.figures(samples) | questions.cost_figures(samples)
        kept = ("accuracy", "unparsed_rate", "tokens_per_forward")
        log_figures(trainer, f"val/{task.name}", {name: figures[name] for name in kept})
        answers = self._append(trainer, "answers", samples)
        if not task.private:
            log_table(trainer, "val/answers", answers)
        print(f"  {task.name}: {figures['accuracy']:.1%} of {figures['n']}", file=sys.stderr)

    def _append(
        self, trainer: lightning.Trainer, name: str, rows: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        stepped = [{"step": trainer.global_step, **row} for row in rows]
        path = Path(self._config.run_dir, "logs", f"{name}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in stepped)
        return stepped
