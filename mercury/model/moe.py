"""Mixture of experts. A token is routed on its own and never dropped, whatever its batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mercury.kernels.matmul import linear
from mercury.model.config import ModelConfig, MoEConfig
from mercury.model.projection import MLP


class Route(NamedTuple):
    """What one layer's router did with N tokens."""

    logits: Tensor  # [N, experts], float32
    scores: Tensor  # their softmax or sigmoid
    chosen: Tensor  # [N, active]
    slots: Tensor | None = None  # [N] indices into the flattened batch; None is all of it

    def chances(self) -> Tensor:
        return self.scores / (self.scores.sum(1, keepdim=True) + 1e-20)


class Router(nn.Module):
    bias: Tensor | None

    def __init__(self, width: int, config: MoEConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.experts, width))
        # It steers the choice and not the mix. Training moves it against the load.
        self.bias = nn.Buffer(torch.zeros(config.experts)) if config.router == "sigmoid" else None

    def forward(self, x: Tensor) -> tuple[Route, Tensor]:
        """The route, and each chosen expert's share of the mix."""
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 would tie many experts
            logits = linear(x.float(), self.weight.float())
        scores = logits.softmax(1) if self.bias is None else logits.sigmoid()
        merit = scores.detach() if self.bias is None else scores.detach() + self.bias
        chosen = self._within_best_groups(merit).topk(self.config.active).indices
        share = scores.gather(1, chosen)
        if self.config.active > 1:  # a lone share of 1 would leave the router no gradient
            share = share / (share.sum(1, keepdim=True) + 1e-20)
        return Route(logits, scores, chosen), share * self.config.routed_scale

    def _within_best_groups(self, merit: Tensor) -> Tensor:
        """A group ranks by the sum of its two best experts."""
        if self.config.active_groups == self.config.groups:
            return merit
        groups = merit.unflatten(1, (self.config.groups, -1))
        rank = groups.topk(min(2, groups.shape[2])).values.sum(2)
        kept = rank.topk(self.config.active_groups).indices
        barred = torch.ones_like(rank, dtype=torch.bool).scatter(1, kept, False)
        return groups.masked_fill(barred[..., None], -torch.inf).flatten(1)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, moe: MoEConfig) -> None:
        super().__init__()
        self.router = Router(config.width, moe)
        self.experts = MLP(config, moe.expert_width, moe.experts)
        self.shared = MLP(config, moe.shared * moe.expert_width) if moe.shared else None

    def forward(
        self, x: Tensor, report: Callable[[Route], None], noisy: Tensor | None = None
    ) -> Tensor:
        tokens = x.flatten(0, -2)
        route, share = self.router(tokens)
        report(route)
        expert, order = route.chosen.flatten().sort(stable=True)
        counts = expert.new_zeros(self.router.config.experts)
        counts.index_add_(0, expert, torch.ones_like(expert))  # `bincount` waits for the device
        out = self.experts(tokens.index_select(0, order // share.shape[1]), counts)
        # Gathered and summed rather than scattered, since atomic adds have no fixed order.
        out = out.index_select(0, order.argsort()).unflatten(0, share.shape)
        out = (out * share[..., None]).sum(1).to(x.dtype).view_as(x)
        return out if self.shared is None else out + self.shared(x, None, noisy)
