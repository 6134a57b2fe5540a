"""The mixture of experts, which takes the place of a layer's dense MLP.

    output(x) = shared(x) + sum over the chosen experts e of  weight_e(x) * expert_e(x)

An expert has no capacity limit, so no token is dropped, and a token's output does not depend on the
other tokens of its batch. `mercury.training.routing` keeps the experts evenly loaded.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from mercury.kernels.matmul import linear
from mercury.model.config import ModelConfig, MoEConfig
from mercury.model.mlp import MLP, activate, up_width
from mercury.model.norm import Norm
from mercury.model.projection import Projection

_EPSILON = 1e-20  # Sigmoid scores can all underflow to zero, and their sum is a divisor.


class Route(NamedTuple):
    """What one layer's router decided for N tokens."""

    logits: Tensor  # [N, experts], in float32
    scores: Tensor  # [N, experts], the softmax or the sigmoid of the logits
    chosen: Tensor  # [N, active], the indices of each token's experts
    rows: Tensor | None = None  # [N], the tokens' indices in the flattened batch; None is all

    def probabilities(self) -> Tensor:
        """Return the scores [N, experts], normalised to sum to one for each token."""
        return _normalised(self.scores)


class Router(nn.Module):
    """Chooses the `active` experts of each token, and their weights in its output."""

    bias: Tensor | None

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.experts, width))
        # The bias of a sigmoid router affects which experts are chosen, but not their weights. It
        # has no gradient: training lowers it for busy experts and raises it for idle ones.
        self.bias = nn.Buffer(torch.zeros(config.experts)) if config.router == "sigmoid" else None

    def forward(self, x: Tensor) -> tuple[Route, Tensor]:
        """Return the route of `x` [N, width], and the weights [N, active] of the chosen experts."""
        # In bfloat16, many experts would have equal logits.
        with torch.autocast(x.device.type, enabled=False):
            logits = linear(x.float(), self.weight.float())
        if self.bias is None:
            scores = logits.softmax(1)
            selection_scores = scores.detach()
        else:
            scores = logits.sigmoid()
            selection_scores = scores.detach() + self.bias
        chosen = self._within_best_groups(selection_scores).topk(self.config.active).indices
        weights = scores.gather(1, chosen)
        if self.config.normalises:
            weights = _normalised(weights)
        return Route(logits, scores, chosen), weights * self.config.routed_scale

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Return `scores` [N, experts] with -inf outside each token's `active_groups` best groups.

        The score of a group is the sum of its two highest scores.
        """
        if self.config.active_groups == self.config.groups:
            return scores
        by_group = scores.unflatten(1, (self.config.groups, -1))
        group_scores = by_group.topk(min(2, by_group.shape[2])).values.sum(2)
        best_groups = group_scores.topk(self.config.active_groups).indices
        is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter(1, best_groups, False)
        return by_group.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)


class Experts(nn.Module):
    """The routed experts of a layer: MLPs with no bias, whose matrices are stacked."""

    def __init__(self, config: ModelConfig, moe: MoEConfig) -> None:
        super().__init__()
        self.activation = config.mlp
        up_outputs = up_width(self.activation, moe.expert_width)
        self.up = Projection(config, config.width, up_outputs, moe.experts)
        self.out = Projection(config, moe.expert_width, config.width, moe.experts)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """Return [rows, width] for the rows of `x`, sorted by expert, with `counts` for each."""
        return self.out(activate(self.activation, self.up(x, counts)), counts)


class MixtureOfExperts(nn.Module):
    """A router, its experts, and any shared experts, which are fused into one dense MLP."""

    def __init__(self, config: ModelConfig, moe: MoEConfig) -> None:
        super().__init__()
        self.router = Router(config.width, moe)
        self.experts = Experts(config, moe)
        self.shared = MLP(config, moe.fused_shared_width) if moe.shared else None

    def forward(self, x: Tensor, noisy: Tensor | None = None) -> tuple[Tensor, Route]:
        """Return the output for `x` [..., width], and the route that its tokens took.

        `noisy` [..., 1] marks the tokens for a drafter adapter, which only shared experts have.
        """
        tokens = x.flatten(0, -2)
        route, weights = self.router(tokens)
        out = self._routed(tokens, route, weights).view_as(x)
        if self.shared is not None:
            shared_out, _ = self.shared(x, noisy)
            out = out + shared_out
        return out, route

    def _routed(self, tokens: Tensor, route: Route, weights: Tensor) -> Tensor:
        """Return [N, width]: the sum of each token's experts, under its `weights` [N, active]."""
        # Each pair of a token and one of its experts becomes a row, and rows are sorted by expert.
        expert_of_row, order = route.chosen.flatten().sort(stable=True)
        counts = expert_of_row.new_zeros(self.router.config.experts)
        # `bincount` would make the host wait for the device.
        counts.index_add_(0, expert_of_row, torch.ones_like(expert_of_row))
        out = self.experts(tokens.index_select(0, order // self.router.config.active), counts)

        # Rows are gathered and then summed. A scatter would add them in no fixed order on a GPU.
        out = out.index_select(0, order.argsort()).unflatten(0, weights.shape)
        return (out * weights[..., None]).sum(1).to(tokens.dtype)


class NormedMixture(MixtureOfExperts):
    """The mixture of `MoEConfig.own_norms`. Its input is the residual stream, with no norm."""

    def __init__(self, config: ModelConfig, moe: MoEConfig) -> None:
        super().__init__(config, moe)
        self.router_norm = Norm(config, config.width)
        self.experts_norm = Norm(config, config.width)
        self.experts_post_norm = Norm(config, config.width)
        self.shared_norm = Norm(config, config.width)
        self.shared_post_norm = Norm(config, config.width)
        self.expert_gains = nn.Parameter(torch.ones(moe.experts))

    def forward(self, x: Tensor, noisy: Tensor | None = None) -> tuple[Tensor, Route]:
        assert self.shared is not None
        tokens = x.flatten(0, -2)
        route, weights = self.router(self.router_norm(tokens) * x.shape[-1] ** -0.5)
        weights = weights * self.expert_gains[route.chosen]
        routed = self._routed(self.experts_norm(tokens), route, weights).view_as(x)
        shared, _ = self.shared(self.shared_norm(x), noisy)
        return self.experts_post_norm(routed) + self.shared_post_norm(shared), route


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + _EPSILON)
