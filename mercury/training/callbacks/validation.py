"""Validation: the held-out likelihood, samples, and a task's accuracy.

The ranks share out the rows and the prompts, and rank 0 logs the results. They use a plain model
with the EMA of the weights, as a user of the export would.
"""

import itertools
import json
import logging
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
import numpy as np

from mercury.api import LanguageModel
from mercury.checkpoint.export import Export
from mercury.data.batches import validation_rows
from mercury.data.corpus import Corpus
from mercury.diffusion.layout import Document, Row
from mercury.diffusion.likelihood import Likelihoods, draws_for_error, likelihoods, summarise
from mercury.errors import MercuryError
from mercury.evaluation import questions
from mercury.evaluation.costs import cost_metrics
from mercury.evaluation.tasks import task_from_dict
from mercury.evaluation.tasks.base import QuestionTask
from mercury.model.transformer import Transformer
from mercury.schema import given
from mercury.training.callbacks.loggers import log_metrics, log_table
from mercury.training.callbacks.periodic import PeriodicCallback
from mercury.training.config import RunConfig
from mercury.training.ema_model import EmaModel
from mercury.training.module import DiffusionModule
from mercury.training.rl.rollouts import rollout_sampler
from mercury.training.routing import LEVELS, RoutingStats

logger = logging.getLogger(__name__)

_TASK_BATCH_SIZE = 32
_CHEAP_FLOPS = 4e11  # These take a laptop some seconds.
_LIKELIHOOD_BATCH_SIZE = 256  # A pass is also limited in tokens.
_TASK_METRICS = ("accuracy", "cell_accuracy", "unparsed_rate", "tokens_per_forward")


class Validation(PeriodicCallback):
    """Validates every `trainer.val_every_n_steps` steps, on the same rows, noise and seeds."""

    def __init__(
        self, config: RunConfig, start: Export, held_out: Corpus, train: Corpus | None
    ) -> None:
        super().__init__(config.trainer.val_every_n_steps)
        self._config = config
        self._start = start
        self._rows = validation_rows(held_out, config.trainer.val_rows)
        # A validation reads no more tokens than training does between two, unless they are cheap.
        steps = min(config.trainer.val_every_n_steps, config.trainer.max_steps or math.inf)
        trained_tokens = steps * config.data.batch_size * config.data.max_length
        num_parameters = sum(parameter.numel() for parameter in start.model.parameters())
        self._max_tokens = max(trained_tokens, _CHEAP_FLOPS / (2 * num_parameters))
        self._prompts = []
        if corpus := held_out or train:
            rows = corpus.take(np.arange(config.trainer.val_samples) % len(corpus))
            self._prompts = [self._prompt_of(documents[0]) for documents in rows]
        self._task: QuestionTask | None = None
        if config.task is not None:
            self._prepare_task(config.task)

    def _prompt_of(self, document: Document) -> list[int]:
        """Return a chat up to its first reply. A plain text is sampled from the empty prompt."""
        first_target = int(document.target.argmax())
        if first_target > 1 or self._start.tokenizer is None:
            return document.tokens[:first_target].tolist()
        return [self._start.tokenizer.start_id]

    def _prepare_task(self, settings: Mapping[str, Any]) -> None:
        """Read and encode the questions now, so that a bad task is refused before any step."""
        task = task_from_dict(settings)
        if not isinstance(task, QuestionTask):
            raise MercuryError(f"task={task.name} asks no questions; see data.validation_path")
        self._task = task
        self._items = task.items()
        task.check()
        lm = LanguageModel(self._start)
        chosen = given({"max_tokens": self._start.config.decoding.get("max_tokens")})
        if self._config.rl.likelihood:  # The sampler of the rollouts is the one that RL improves.
            chosen["sampler"] = rollout_sampler(lm, self._config.rl)
        if task.samples > 1:
            chosen["temperature"] = lm.options().temperature
        self._options = questions.task_options(lm, task, chosen)
        keys = questions.row_keys(task, self._items, self._config.trainer.val_questions)
        self._task_prompts = questions.build_prompts(
            questions.model_info(lm), task, self._items, keys
        )
        questions.refuse_if_none_fits(lm, self._task_prompts, self._options)

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        """Log what training is to improve on: the likelihood of `init_from`, or its accuracy."""
        if not self._config.init_from or trainer.global_step:
            return
        if self._rows:
            self._log_likelihood(module, EmaModel.of_backbone(module))
        elif self._config.rl.likelihood:
            self.after_step(trainer, module)

    def after_step(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        if not (self._rows or self._prompts or self._task):
            return
        ema = EmaModel.of_backbone(module)
        lm = LanguageModel(Export(self._start.config, ema.model, self._start.tokenizer))
        if self._rows:
            self._log_likelihood(module, ema)
        if self._prompts:
            self._log_samples(module, ema, lm)
        if self._task:
            self._log_accuracy(module, ema, lm, self._task)

    def _log_likelihood(self, module: DiffusionModule, ema: EmaModel) -> None:
        trainer, strategy = module.trainer, module.strategy
        model, diffusion = ema.model, self._start.config.diffusion

        def measure(model: Transformer, diffusion: Any, rows: list[Row], *rest: Any) -> Likelihoods:
            own = likelihoods(model, diffusion, strategy.own_share(rows), *rest)
            return Likelihoods.join(ema.results_of_all_ranks(own))

        error = self._config.trainer.val_monte_carlo_error
        draws = draws_for_error(
            model, diffusion, self._rows, error, _LIKELIHOOD_BATCH_SIZE, self._max_tokens, measure
        )
        stats = RoutingStats(model.config, model.device) if model.config.moe else None
        observer = stats.add if stats else None
        measured = measure(model, diffusion, self._rows, draws, _LIKELIHOOD_BATCH_SIZE, observer)
        if stats is not None:
            stats.all_reduce(strategy.all_reduce)
        if not trainer.is_global_zero:
            return
        metrics = summarise(measured, diffusion)
        message = f"step {trainer.global_step}: held-out nats per token: {_describe(metrics)}"
        if stats is not None:
            metrics |= stats.metrics()
            message += f"; the busiest expert has {metrics['experts/busiest']:.2f}x the mean load"
            message += f", {metrics['experts/idle']:.0f} are idle"
            loads = dict(zip(LEVELS, stats.load.transpose(0, 1).long().tolist(), strict=True))
            self._append_rows(trainer, "expert_load", [loads])
        log_metrics(trainer, "val", metrics | measured.by_level)
        logger.info(message)
        if trainer.should_stop:
            self._warn_if_worse_than_guessing(metrics)

    def _warn_if_worse_than_guessing(self, metrics: Mapping[str, float]) -> None:
        guessing = math.log(self._start.config.model.vocab_size)
        for name in ("bound", "causal"):
            if not metrics.get(name, 0) <= guessing:  # NaN is worse too.
                logger.warning(
                    f"warning: at {metrics[name]:,.2f} nats per held-out token, the model is worse"
                    f" than guessing ({guessing:.2f}); lower optimizer.lr, or train for longer"
                )
                return

    def _log_samples(self, module: DiffusionModule, ema: EmaModel, lm: LanguageModel) -> None:
        own = module.strategy.own_share(list(range(len(self._prompts))))
        samples = dict(zip(own, self._samples(lm, own), strict=True)) if own else {}
        by_index = ChainMap(*ema.results_of_all_ranks(samples))
        trainer = module.trainer
        if not trainer.is_global_zero:
            return
        rows = [by_index[index] for index in sorted(by_index)]
        log_table(trainer, "val/samples", self._append_rows(trainer, "samples", rows))
        logger.info(f"  sample: {rows[0]['text']!r:.160}")

    def _samples(self, lm: LanguageModel, indices: list[int]) -> list[dict[str, Any]]:
        prompts = [self._prompts[index] for index in indices]
        generations = lm.generate(prompts, seed=[self._config.seed + index for index in indices])
        tokenizer, options = lm.tokenizer, lm.options()
        return [
            {
                "refinement_steps": options.refinement_steps,
                "temperature": options.temperature,
                "prompt": str(prompt) if tokenizer is None else tokenizer.decode(prompt),
                "text": str(generation.token_ids) if tokenizer is None else generation.text,
            }
            for prompt, generation in zip(prompts, generations, strict=True)
        ]

    def _log_accuracy(
        self, module: DiffusionModule, ema: EmaModel, lm: LanguageModel, task: QuestionTask
    ) -> None:
        prompts = module.strategy.own_share(self._task_prompts)
        finished = questions.generate_rows(self._options, _TASK_BATCH_SIZE, lm, prompts)
        graded = ema.results_of_all_ranks(list(questions.grade_rows(task, self._items, finished)))
        trainer = module.trainer
        if not trainer.is_global_zero:
            return
        samples = sorted(itertools.chain.from_iterable(graded), key=questions.row_key)
        metrics = task.metrics(samples) | cost_metrics(samples)
        logged = {name: metrics[name] for name in _TASK_METRICS if name in metrics}
        log_metrics(trainer, f"val/{task.name}", logged)
        answers = self._append_rows(trainer, "answers", samples)
        if not task.private:
            log_table(trainer, "val/answers", answers)
        logger.info(f"  {task.name}: {metrics['accuracy']:.1%} of {metrics['n']}")

    def _append_rows(
        self, trainer: lightning.Trainer, name: str, rows: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Add the step to each of `rows`, append them to `logs/NAME.jsonl`, and return them."""
        with_step = [{"step": trainer.global_step, **row} for row in rows]
        path = Path(self._config.run_dir, "logs", f"{name}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in with_step)
        return with_step


def _describe(likelihoods: Mapping[str, float]) -> str:
    """Return text such as "bound 2.104 +/- 0.031". A single row has no standard error."""
    parts = []
    for name in ("bound", "causal"):
        if name in likelihoods:
            error = likelihoods[f"{name}_stderr"]
            text = f"{name} {likelihoods[name]:.3f}"
            text += "" if math.isnan(error) else f" +/- {error:.3f}"
            if name == "bound":
                text += f" (Monte Carlo error {likelihoods['bound_monte_carlo_stderr']:.3f})"
            parts.append(text)
    return ", ".join(parts)
