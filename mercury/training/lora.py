"""Low-rank adaptation (Hu et al., 2021) of every matrix inside the layers, experts included.

An adapter's halves are `Projection`s, so whatever optimises, shards or routes a matrix does the
same for them. `peft` adapts neither this class nor a grouped product.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mercury.model.config import ModelConfig
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer
from mercury.training.config import LoraConfig


class Adapted(Projection):
    def __init__(self, base: Projection, model: ModelConfig, rank: int, gain: float) -> None:
        nn.Module.__init__(self)
        self.weight, self.scale, self.bias, self.gain = base.weight, base.scale, base.bias, gain
        *stack, outputs, inputs = base.weight.shape
        with base.weight.device:
            self.lora_a = Projection(model, inputs, rank, sum(stack))
            self.lora_b = Projection(model, rank, outputs, sum(stack))
        nn.init.uniform_(self.lora_a.weight, -(inputs**-0.5), inputs**-0.5)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        change = self.lora_b(self.lora_a(x, counts), counts)
        return super().forward(x, counts).add(change, alpha=self.gain)


def adapt(model: Transformer, config: LoraConfig, seed: int) -> None:
    """Freeze `model` and give it adapters, which start as no change."""
    assert config.rank is not None
    torch.manual_seed(seed)
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, Projection):
            model.set_submodule(name, Adapted(module, model.config, config.rank, config.scale))


def merged(weights: Mapping[str, Tensor], config: LoraConfig) -> dict[str, Tensor]:
    """The weights of a plain model that computes the same."""
    plain = {name: tensor for name, tensor in weights.items() if ".lora_" not in name}
    for name in plain:
        stem = name.removesuffix("weight")
        if f"{stem}lora_a.weight" in weights:
            change = weights[f"{stem}lora_b.weight"] @ weights[f"{stem}lora_a.weight"]
            plain[name] = change.mul_(config.scale).add_(plain[name])
    return plain
