"""The policy gradient, under either of two likelihoods.

GRPO (Shao et al., 2024) takes each token as an action, with the clean stream's exact
log-probability. ESPO (Ou et al., 2025) takes the whole reply as one action, and puts the diffusion
bound in place of its log-probability. With an action's n tokens, its advantage A, and its
log-likelihoods per token under the new, the old and the reference model, both minimise the sum of

    n * (-min(r A, clip(r) A) + kl_weight * KL),     r = exp(new - old).

For d = reference - new, KL is e^d - d - 1 under GRPO and d^2 / 2 under ESPO.

The head must know each token's weight before it computes a gradient. So a first pass finds the new
log-likelihoods, the loss is differentiated with respect to those, and a second pass takes the
derivatives as weights. Where r is 1 and there is no KL, the weights are known without that pass.
Shapes: N rollouts have D draws of noise each, so a batch has N * D rows of length T.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mercury.diffusion.config import DiffusionConfig
from mercury.diffusion.layout import NO_TARGET, Batch, Document, Row, make_batch
from mercury.diffusion.loss_output import LossOutput
from mercury.diffusion.losses.base import NEXT_TOKEN, SCORE_ENTROPY, Loss, Term
from mercury.diffusion.losses.functions import CrossEntropy
from mercury.diffusion.objective import Objective, RouteObserver
from mercury.model.transformer import Transformer
from mercury.training.config import RLConfig
from mercury.training.rl.rollouts import Rollout

# Every device must take each pass, so one that has no rollouts takes this row, with no weight.
_PLACEHOLDER = Document(np.zeros(2, int), np.array([False, True]), ends=False, canvas=2)


class RolloutBatch(NamedTuple):
    """Rollouts, and their rows. The draws of one rollout are neighbours."""

    rollouts: Sequence[Rollout]
    rows: Batch
    is_on_policy: bool  # whether the weights are still those that wrote the rollouts

    def to(self, device: torch.device) -> "RolloutBatch":
        return self._replace(rows=self.rows.to(device))


class _Weighted(Loss):
    """The two streams' likelihoods, with a further weight [N * D, T] at each position."""

    def __init__(self, noisy: Tensor, clean: Tensor, temperature: float) -> None:
        self._noisy = noisy
        self._clean = clean
        self._temperature = temperature

    def terms(self, noisy: Term, clean: Term) -> dict[str, Term]:
        assert isinstance(clean.function, CrossEntropy)
        tempered = dataclasses.replace(clean.function, temperature=self._temperature)
        noisy_weight = noisy.weight * self._noisy.take(noisy.targets._index)
        return {
            SCORE_ENTROPY: Term(noisy.targets, noisy.function, noisy_weight),
            NEXT_TOKEN: Term(clean.targets, tempered, self._clean.take(clean.targets._index)),
        }


class PolicyObjective:
    """Computes the loss of a `RolloutBatch`, in which both of a model's streams learn.

    The stream that is not the policy imitates the rollouts that have a positive advantage.
    """

    def __init__(self, config: RLConfig, diffusion: DiffusionConfig, vocab_size: int) -> None:
        self._config = config
        self._diffusion = diffusion
        self._objective = Objective(diffusion, vocab_size)
        self._is_exact = config.likelihood == "grpo"
        self._draws = config.rows_per_rollout
        # The bound is that of the untempered model, whichever way its replies are drawn.
        self._temperature = config.temperature if self._is_exact else 1.0

    def batch(self, rollouts: Sequence[Rollout], is_on_policy: bool = True) -> RolloutBatch:
        rows = [
            Row([rollout.document], rollout.seed, draw, self._draws)
            for rollout in rollouts
            for draw in range(self._draws)
        ]
        rows = rows or [Row([_PLACEHOLDER], [0])]
        return RolloutBatch(rollouts, make_batch(rows, self._diffusion), is_on_policy)

    def needs_first_pass(self, batch: RolloutBatch) -> bool:
        return not batch.is_on_policy or self._config.kl_weight > 0

    @torch.no_grad()
    def log_likelihoods(
        self, model: Transformer, batch: RolloutBatch
    ) -> tuple[list[Tensor], LossOutput]:
        """Return each rollout's log-likelihoods per token, one for each action, and their pass."""
        ones = torch.ones_like(batch.rows.uniforms.time)
        output = self._run(model, batch, ones, ones, None)
        torch.clear_autocast_cache()  # It holds casts of the weights that have no gradient.
        if self._is_exact:
            nats = output.by_position[0][NEXT_TOKEN][batch.rows.next_token != NO_TARGET]
            return list((-nats).split(batch.rows.num_targets.tolist())), output
        per_token = output.score_entropy / batch.rows.num_targets
        return list(-per_token.view(-1, self._draws).mean(1, keepdim=True)), output

    def loss(
        self, model: Transformer, batch: RolloutBatch, observer: RouteObserver | None = None
    ) -> LossOutput:
        """Return an output whose `total` has the gradient of the loss above."""
        if not batch.rollouts:
            return self._no_loss(model, batch)
        rows = batch.rows
        advantage = rows.uniforms.time.new_tensor([x.advantage for x in batch.rollouts])
        lengths = rows.num_targets[:: self._draws]
        num_actions = lengths if self._is_exact else torch.ones_like(lengths)
        weight, per_action = self._action_weights(
            model, batch, advantage.repeat_interleave(num_actions)
        )

        policy = torch.zeros_like(rows.uniforms.time)
        if self._is_exact:
            policy[rows.next_token != NO_TARGET] = weight
        else:
            policy += weight.repeat_interleave(self._draws)[:, None]
        imitated = self._config.other_stream_weight * (advantage > 0)
        other = imitated.repeat_interleave(self._draws)[:, None].to(policy).expand_as(policy)
        output = self._run(model, batch, policy / self._draws, other / self._draws, observer)

        tokens = (lengths / num_actions).repeat_interleave(num_actions).double()
        metrics = {
            name: torch.stack([(tokens * values).sum(), tokens.sum()])
            for name, values in per_action.items()
        }
        return dataclasses.replace(output, metrics=metrics)

    def _no_loss(self, model: Transformer, batch: RolloutBatch) -> LossOutput:
        """Take the other devices' passes, for a gradient of zero and no load on any expert."""
        zeros = torch.zeros_like(batch.rows.uniforms.time)
        if self.needs_first_pass(batch):
            with torch.no_grad():
                self._run(model, batch, zeros, zeros, None)
            torch.clear_autocast_cache()
        output = self._run(model, batch, zeros, zeros, None)
        names = ["loss", "clipped", "kl"] if self._config.kl_weight else ["loss", "clipped"]
        metrics = {name: zeros.new_zeros(2) for name in names}
        return dataclasses.replace(output, total=0 * output.total, metrics=metrics)

    def _action_weights(
        self, model: Transformer, batch: RolloutBatch, advantage: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the weight on each action's negative log-likelihood, and what the logs show."""
        config = self._config
        if not self.needs_first_pass(batch):
            return advantage, {"loss": -advantage, "clipped": torch.zeros_like(advantage)}
        new = torch.cat(self.log_likelihoods(model, batch)[0]).requires_grad_()
        old = new.detach()
        if not batch.is_on_policy:
            old = new.new_tensor([value for x in batch.rollouts for value in x.old])
        ratio = (new - old).exp()
        plain, clipped = (
            x * advantage for x in (ratio, ratio.clamp(1 - config.clip, 1 + config.clip))
        )
        loss = -torch.minimum(plain, clipped)
        logged = {"clipped": (clipped < plain).double()}
        if config.kl_weight:
            gap = new.new_tensor([value for x in batch.rollouts for value in x.reference]) - new
            divergence = gap.expm1() - gap if self._is_exact else gap.square() / 2
            loss = loss + config.kl_weight * divergence
            logged["kl"] = divergence.detach()
        # The factor n on an action's loss cancels the 1 / n in its log-likelihood per token.
        (gradient,) = torch.autograd.grad(loss.sum(), new)
        return -gradient, logged | {"loss": loss.detach()}

    def _run(
        self,
        model: Transformer,
        batch: RolloutBatch,
        policy: Tensor,
        other: Tensor,
        observer: RouteObserver | None,
    ) -> LossOutput:
        noisy, clean = (other, policy) if self._is_exact else (policy, other)
        loss = _Weighted(noisy, clean, self._temperature)
        return self._objective.bound(model, batch.rows, observer, loss)
