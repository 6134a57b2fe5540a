"""Validation of a block drafter: how much of each held-out reply its likeliest chain gets right."""

import itertools
import logging

import lightning
import torch

from mercury.checkpoint.export import Export
from mercury.data.corpus import Corpus
from mercury.model.block_drafter import BlockDrafter
from mercury.model.transformer import on_meta_device
from mercury.training.block_drafter.batches import (
    NO_ANCHOR,
    DrafterBatch,
    drafter_batch,
    with_computed_states,
)
from mercury.training.block_drafter.objective import draft_all_blocks
from mercury.training.callbacks.loggers import log_metrics
from mercury.training.callbacks.periodic import PeriodicCallback
from mercury.training.config import RunConfig
from mercury.training.ema_model import EmaModel
from mercury.training.module import DiffusionModule

logger = logging.getLogger(__name__)


class DrafterValidation(PeriodicCallback):
    """Logs `val/accepted`, the mean length of a chain's right start, and each token's accuracy."""

    def __init__(self, config: RunConfig, start: Export, held_out: Corpus) -> None:
        super().__init__(config.trainer.val_every_n_steps)
        self._start = start
        rows = range(min(len(held_out), config.trainer.val_rows))
        max_anchors = config.block_drafter.blocks_per_row
        self._batches = [drafter_batch(held_out, [row], max_anchors, []) for row in rows]

    def after_step(self, trainer: lightning.Trainer, module: DiffusionModule) -> None:
        if not self._batches:
            return
        trained = self._start.draft_model
        assert isinstance(trained, BlockDrafter)
        drafter = on_meta_device(lambda: BlockDrafter(trained.config, trained.block), torch.float32)
        ema = EmaModel(module, drafter)
        drafter.train().borrow(self._start.model)
        own = module.strategy.own_share(list(range(len(self._batches))))
        results = ema.results_of_all_ranks([self._right_tokens(drafter, x).cpu() for x in own])
        if not trainer.is_global_zero:
            return
        is_right = torch.cat(list(itertools.chain.from_iterable(results)))
        metrics = {"accepted": is_right.cumprod(1).sum(1).mean().item()}
        for index, accuracy in enumerate(is_right.mean(0).tolist()):
            metrics[f"accuracy_token_{index + 1}"] = accuracy
        log_metrics(trainer, "val", metrics)
        logger.info(
            f"step {trainer.global_step}: on held-out replies, {metrics['accepted']:.2f} of"
            f" {trained.block.depth} drafted tokens are accepted, and the first is right"
            f" {metrics['accuracy_token_1']:.1%} of the time"
        )

    @torch.no_grad()
    def _right_tokens(self, drafter: BlockDrafter, index: int) -> torch.Tensor:
        """Return [blocks, depth] for one reply: 1 where the likeliest token is the reply's."""
        batch: DrafterBatch = self._batches[index]
        if batch.states is None:  # They are computed once, and kept in host memory.
            batch = with_computed_states(batch, self._start).to(torch.device("cpu"))
            self._batches[index] = batch
        batch = batch.to(drafter.device)
        drafts = draft_all_blocks(drafter, batch)
        is_right = drafter.head.logits(drafts.hidden).argmax(-1) == drafts.label
        return (is_right & drafts.exists)[batch.anchors != NO_ANCHOR].float()
