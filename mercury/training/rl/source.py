"""The batches of an RL run. A round of rollouts serves `rl.steps_per_round` steps.

The ranks share out a round's questions, and then each gets all the rollouts. Every random number
comes from the seed, the round and the question's place in it. So a step is the same on any number
of devices, and a checkpoint in the middle of a round needs to hold nothing but its rollouts.
"""

import dataclasses
import functools
import itertools
import logging
import statistics
import sys
from collections.abc import Iterable
from typing import Any

from mercury.api import LanguageModel
from mercury.checkpoint.export import Export
from mercury.data.batches import MicroBatch
from mercury.diffusion.layout import of_similar_length
from mercury.errors import MercuryError
from mercury.model.flops import flop_costs
from mercury.model.transformer import Transformer
from mercury.training.batch_sources import BatchSource
from mercury.training.config import RunConfig
from mercury.training.ema_model import EmaModel
from mercury.training.meter import flops_of
from mercury.training.module import DiffusionModule
from mercury.training.rl.objective import PolicyObjective
from mercury.training.rl.questions import Questions
from mercury.training.rl.rollouts import Group, Rollout, RolloutMaker
from mercury.training.teacher import load_initial

logger = logging.getLogger(__name__)

_ROUNDS_BEFORE_WARNING = 20  # So many rounds in a row with no signal suggest a task that is unfit.


class RolloutSource(BatchSource):
    """Generates each round's rollouts with the weights as they then are."""

    def __init__(
        self, config: RunConfig, data: Questions, start: Export, objective: PolicyObjective
    ) -> None:
        super().__init__(config)
        self._data = data
        self._start = start
        self._objective = objective
        self._maker = RolloutMaker(config, data, LanguageModel(start))
        self._costs = flop_costs(start.config.model)
        self._round_number = -1
        self._rollouts: list[Rollout] = []
        self._rounds_without_signal = 0

    def micro_batches(self) -> range:
        return range(sys.maxsize)  # There is nothing to read ahead, so an item is its own index.

    def prepare(self, loaded: int, module: DiffusionModule) -> MicroBatch:
        per_step = self.config.micro_batches_per_step
        step, offset = divmod(loaded, per_step)
        round_number, step_in_round = divmod(step, self.config.rl.steps_per_round)
        flops, unused_tokens = 0.0, 0
        if round_number != self._round_number:
            flops, unused_tokens = self._begin_round(module, round_number)
        # The rollouts' own lengths would bias the gradient (Liu et al., 2025).
        divisor = self.config.data.batch_size * self._maker.options.max_tokens
        rollouts = self._rollouts[offset::per_step]
        # Devices that shard weights must make the same number of passes.
        groups = [rollouts]
        if rollouts and self.config.trainer.strategy == "ddp":
            groups = of_similar_length(rollouts, lambda rollout: len(rollout.document.tokens))
        batches = [self._objective.batch(group, step_in_round == 0) for group in groups]
        return MicroBatch(
            batches,
            num_tokens=_num_tokens(rollouts) + unused_tokens,
            num_step_targets=divisor if self._rollouts else 0,
            passes_without_gradient=int(self._objective.needs_first_pass(batches[0])),
            other_flops=flops,
        ).to(module.strategy.root_device)

    def state(self, steps_taken: int) -> dict[str, Any] | None:
        if steps_taken % self.config.rl.steps_per_round == 0:
            return None
        return {
            "round": self._round_number,
            "rollouts": [rollout.to_plain() for rollout in self._rollouts],
            "metrics": self.metrics,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._round_number = state["round"]
        self._rollouts = [Rollout.from_plain(values) for values in state["rollouts"]]
        self.metrics = state["metrics"]

    @functools.cached_property
    def _reference(self) -> Transformer:
        return load_initial(self.config).model

    def _begin_round(self, module: DiffusionModule, number: int) -> tuple[float, int]:
        """Make a round's rollouts. Return this rank's FLOPs, and its tokens that no step takes."""
        config = self.config
        policy = EmaModel.of_backbone(module, averaged=False)
        lm = LanguageModel(dataclasses.replace(self._start, model=policy.model, draft_model=None))
        item_ids = self._data.of_round(number, config.data.batch_size // config.rl.group_size)
        own = self._maker.groups(
            lm, number, dict(module.strategy.own_share([*enumerate(item_ids)]))
        )
        flops = float(sum(row["flops"] for group in own for row in group.rows))
        written = (rollout for group in own for rollout in group.rollouts)
        unused_tokens = _num_tokens(itertools.filterfalse(self._is_trained_on, written))
        own = [x._replace(rollouts=list(filter(self._is_trained_on, x.rollouts))) for x in own]
        for group in own:
            if config.rl.steps_per_round > 1:
                flops += self._add_likelihoods(group, "old", policy.model)
            if config.rl.kl_weight:
                flops += self._add_likelihoods(group, "reference", self._reference)

        of_all_ranks = itertools.chain.from_iterable(policy.results_of_all_ranks(own))
        groups = sorted(of_all_ranks, key=lambda group: group.number)
        if not groups:
            raise MercuryError(
                f"no prompt of this round leaves room for a reply in data.max_length="
                f"{config.data.max_length}"
            )
        self._round_number = number
        self._rollouts = [rollout for group in groups for rollout in group.rollouts]
        self.metrics = _metrics(groups, len(item_ids))
        self._note_signal(module.trainer.is_global_zero)
        return flops, unused_tokens

    def _is_trained_on(self, rollout: Rollout) -> bool:
        """With no advantage only the KL has a gradient, and a stop string may leave no reply."""
        has_gradient = rollout.advantage != 0 or self.config.rl.kl_weight > 0
        return has_gradient and rollout.document.num_targets > 0

    def _add_likelihoods(self, group: Group, field: str, model: Transformer) -> float:
        """Fill in one field of the group's rollouts, and return the FLOPs that this took."""
        flops = 0.0
        size = self.config.data.batch_size // self.config.micro_batches_per_step
        for first in range(0, len(group.rollouts), size):
            batch = self._objective.batch(group.rollouts[first : first + size])
            likelihoods, output = self._objective.log_likelihoods(model, batch.to(model.device))
            flops += flops_of(output, self._costs).item()
            for index, values in enumerate(likelihoods, first):
                change: Any = {field: values.tolist()}
                group.rollouts[index] = group.rollouts[index]._replace(**change)
        return flops

    def _note_signal(self, is_rank_zero: bool) -> None:
        has_none = self.metrics["no_signal"] == 1
        self._rounds_without_signal = self._rounds_without_signal + 1 if has_none else 0
        if self._rounds_without_signal == _ROUNDS_BEFORE_WARNING and is_rank_zero:
            logger.warning(
                f"warning: in {_ROUNDS_BEFORE_WARNING} rounds no reply was better than another, at"
                f" an accuracy of {self.metrics['accuracy']:.0%}; RL needs a model that is"
                " sometimes right and sometimes wrong"
            )


def _num_tokens(rollouts: Iterable[Rollout]) -> int:
    return sum(len(rollout.document.tokens) for rollout in rollouts)


def _metrics(groups: list[Group], num_asked: int) -> dict[str, float]:
    rows = [row for group in groups for row in group.rows]
    tokens, passes = (sum(row[name] for row in rows) for name in ("tokens", "forward_passes"))
    has_signal = [any(rollout.advantage for rollout in group.rollouts) for group in groups]
    return {
        "reward": statistics.fmean(row["reward"] for row in rows),
        "accuracy": statistics.fmean(row["correct"] for row in rows),
        "reply_tokens": tokens / len(rows),
        "tokens_per_forward": tokens / passes,
        "truncated": statistics.fmean(row["finish_reason"] == "length" for row in rows),
        "no_signal": 1 - statistics.fmean(has_signal),
        "prompts_too_long": 1 - len(groups) / num_asked,
    }
