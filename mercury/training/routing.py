"""Keep the experts evenly loaded, and report how they are used.

The balance loss weighs each expert by its share of the **previous** step's tokens. That share is
of a whole step, yet a row's loss needs no other row: so it is the same however a step is split.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mercury.diffusion.layout import Batch
from mercury.diffusion.objective import NOISE_LEVELS, noise_level
from mercury.model.attention import PADDING
from mercury.model.config import ModelConfig
from mercury.model.moe import Route, Router
from mercury.model.transformer import Transformer
from mercury.training.config import BalanceConfig

LEVELS = ("clean", *NOISE_LEVELS)


class Tally:
    """Routes added up by layer and noise level. Padding is not counted."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        assert config.moe is not None
        shape = config.layers - config.moe.dense_layers, len(LEVELS)
        self.load = torch.zeros(*shape, config.moe.experts, dtype=torch.float64, device=device)
        self._entropy = self.load.new_zeros(shape)
        self._active = config.moe.active

    @torch.no_grad()
    def add(self, routes: list[Route], batch: Batch, sigma: Tensor) -> None:
        levels = torch.where(batch.layout.is_clean, 0, 1 + noise_level(sigma)).flatten()
        for load, entropy, route in zip(self.load, self._entropy, routes, strict=True):
            slots, real = _slots(route, batch)
            level, real = levels[slots], real.double()
            cell = level[:, None] * load.shape[1] + route.chosen
            load.view(-1).index_add_(0, cell.flatten(), real.repeat_interleave(self._active))
            entropy.index_add_(0, level, torch.special.entr(route.chances()).sum(1) * real)

    def gather(self, add_up: Callable[[Tensor], Tensor]) -> None:
        """Add in the other devices' tallies."""
        self.load, self._entropy = add_up(self.load), add_up(self._entropy)

    def figures(self) -> dict[str, float]:
        figures = {"experts/idle": float((self.load.sum(1) == 0).sum())}
        parts = {"experts": (self.load.sum(1), self._entropy.sum())}
        for index, level in enumerate(LEVELS):
            parts[f"experts/{level}"] = self.load[:, index], self._entropy[:, index].sum()
        for name, (load, entropy) in parts.items():
            if load.any():
                figures[f"{name}/busiest"] = (load.amax(1) / load.mean(1)).nan_to_num().max().item()
                figures[f"{name}/entropy"] = (entropy * self._active / load.sum()).item()
        return figures


class Balancer(nn.Module):
    load: Tensor

    def __init__(self, model: ModelConfig, config: BalanceConfig) -> None:
        super().__init__()
        self._model, self._config = model, config
        self._tally: Tally | None = None
        # Each expert's load in the last step, over the mean.
        self.load = nn.Buffer(torch.ones_like(Tally(model, torch.device("cpu")).load[:, 0]).float())

    def forward(self, routes: list[Route], batch: Batch, sigma: Tensor) -> Tensor:
        """The routers' loss for each row: its mean over the row, once for each target."""
        self._tally = self._tally or Tally(self._model, sigma.device)
        self._tally.add(routes, batch, sigma)
        total = sigma.new_zeros(len(sigma))
        for route, load in zip(routes, self.load, strict=True):
            # Less 1, which is its value for any router under an even load.
            loss = self._config.loss_weight * (route.chances() * (load - 1)).sum(1)
            if self._config.z_weight:
                loss = loss + self._config.z_weight * route.logits.logsumexp(1).square()
            slots, real = _slots(route, batch)
            count = batch.row_sums(slots, real.long()).clamp(min=1)
            total = total + batch.row_sums(slots, loss * real) / count
        return total * batch.targets / len(routes)

    def finish_step(
        self, model: Transformer, add_up: Callable[[Tensor], Tensor], rate: float | None
    ) -> dict[str, float]:
        """`rate` is the learning rate over its peak, or None if the step must change nothing."""
        assert self._tally is not None
        tally, self._tally = self._tally, None
        tally.gather(add_up)
        if rate is not None:
            load = tally.load.sum(1)
            self.load.copy_((load / load.mean(1, keepdim=True)).nan_to_num(1))
            routers = (module for module in model.modules() if isinstance(module, Router))
            for router, own in zip(routers, self.load, strict=True):
                if router.bias is not None:
                    router.bias += self._config.bias_rate * rate * (1 - own).sign()
        return tally.figures()


def _slots(route: Route, batch: Batch) -> tuple[Tensor, Tensor]:
    """Where the route's tokens are in the flattened batch, and which are not padding."""
    real = batch.layout.document.flatten() != PADDING
    slots = torch.arange(len(real), device=real.device) if route.slots is None else route.slots
    return slots, real[slots]
