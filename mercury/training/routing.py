"""Keep the experts evenly loaded, and report how they are used.

The load-balancing loss weighs each expert by its share of the **previous** step's tokens. That
share covers a whole step, and yet a row's loss needs no other row. So the loss is the same however
a step is split among devices and micro-batches.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mercury.diffusion.layout import Batch
from mercury.diffusion.loss_output import NOISE_BINS, noise_bin
from mercury.model.attention import PADDING
from mercury.model.config import ModelConfig
from mercury.model.moe import Route, Router
from mercury.model.transformer import Transformer
from mercury.training.config import BalanceConfig

LEVELS = ("clean", *NOISE_BINS)


class RoutingStats:
    """Counts the tokens that each expert gets, by layer and by noise level, without padding."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        assert config.moe is not None
        shape = config.num_expert_layers, len(LEVELS)
        # [layers of experts, levels, experts]
        self.load = torch.zeros(*shape, config.moe.experts, dtype=torch.float64, device=device)
        self._entropy = self.load.new_zeros(shape)  # of the routing, summed over the tokens
        self._experts_per_token = config.moe.active

    @torch.no_grad()
    def add(self, routes: list[Route], batch: Batch, sigma: Tensor) -> None:
        """Count one forward pass, which has a route for each layer of experts."""
        levels = torch.where(batch.layout.is_clean, 0, 1 + noise_bin(sigma)).flatten()
        for load, entropy, route in zip(self.load, self._entropy, routes, strict=True):
            indices, is_real = _routed_tokens(route, batch)
            level = levels[indices]
            counts = is_real.double()
            cells = (level[:, None] * load.shape[1] + route.chosen).flatten()
            load.view(-1).index_add_(0, cells, counts.repeat_interleave(self._experts_per_token))
            entropy.index_add_(0, level, torch.special.entr(route.probabilities()).sum(1) * counts)

    def all_reduce(self, reduce: Callable[[Tensor], Tensor]) -> None:
        """Add in the other ranks' counts, given a function that sums a tensor over the ranks."""
        self.load = reduce(self.load)
        self._entropy = reduce(self._entropy)

    def metrics(self) -> dict[str, float]:
        """Return the metrics that `docs/experts.md` lists, overall and for each level."""
        metrics = {"experts/idle": float((self.load.sum(1) == 0).sum())}
        groups = {"experts": (self.load.sum(1), self._entropy.sum())}
        for index, level in enumerate(LEVELS):
            groups[f"experts/{level}"] = self.load[:, index], self._entropy[:, index].sum()
        for name, (load, entropy) in groups.items():
            if load.any():
                metrics[f"{name}/busiest"] = (load.amax(1) / load.mean(1)).nan_to_num().max().item()
                metrics[f"{name}/entropy"] = (entropy * self._experts_per_token / load.sum()).item()
        return metrics


class Balancer(nn.Module):
    """Computes the routers' auxiliary losses, and moves a sigmoid router's bias after each step."""

    load: Tensor  # [layers of experts, experts]: each expert's load in the last step, over the mean

    def __init__(self, model: ModelConfig, config: BalanceConfig) -> None:
        super().__init__()
        assert model.moe is not None
        self._model = model
        self._config = config
        self._stats: RoutingStats | None = None  # of the step so far
        self.load = nn.Buffer(torch.ones(model.num_expert_layers, model.moe.experts))

    def forward(self, routes: list[Route], batch: Batch, sigma: Tensor) -> Tensor:
        """Return the routers' loss for each row, [B].

        A token's loss, with routing probabilities p and router logits z, is

            loss_weight * sum over experts e of p_e (load_e - 1)  +  z_weight * logsumexp(z)^2,

        of which the first part is zero for any router under an even load. It is averaged over the
        layers and the row's tokens, and counted once for each target, as the other losses are.
        """
        if self._stats is None:
            self._stats = RoutingStats(self._model, sigma.device)
        self._stats.add(routes, batch, sigma)
        total = sigma.new_zeros(len(sigma))
        for route, load in zip(routes, self.load, strict=True):
            loss = self._config.loss_weight * (route.probabilities() * (load - 1)).sum(1)
            if self._config.z_weight:
                loss = loss + self._config.z_weight * route.logits.logsumexp(1).square()
            indices, is_real = _routed_tokens(route, batch)
            num_tokens = batch.row_sums(indices, is_real.long()).clamp(min=1)
            total = total + batch.row_sums(indices, loss * is_real) / num_tokens
        return total * batch.num_targets / len(routes)

    def finish_step(
        self, model: Transformer, all_reduce: Callable[[Tensor], Tensor], lr_factor: float | None
    ) -> dict[str, float]:
        """Take the step's load as the new one, move the routers' biases, and return the metrics.

        `lr_factor` is the learning rate over its peak. None means that the step was skipped, and
        must change nothing. Nor does a step that had no rows, as in RL without any advantage.
        """
        stats = self._stats or RoutingStats(self._model, self.load.device)
        self._stats = None
        stats.all_reduce(all_reduce)
        if lr_factor is not None and stats.load.any():
            load = stats.load.sum(1)
            self.load.copy_((load / load.mean(1, keepdim=True)).nan_to_num(1))
            routers = (module for module in model.modules() if isinstance(module, Router))
            for router, relative_load in zip(routers, self.load, strict=True):
                if router.bias is not None:
                    router.bias += self._config.bias_rate * lr_factor * (1 - relative_load).sign()
        return stats.metrics()


def _routed_tokens(route: Route, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the routed tokens' indices in the flattened batch, and which are not padding."""
    is_real = batch.layout.document.flatten() != PADDING
    if route.rows is None:
        return torch.arange(len(is_real), device=is_real.device), is_real
    return route.rows, is_real[route.rows]
