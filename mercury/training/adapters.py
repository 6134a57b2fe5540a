"""The two ways to train low-rank changes to a frozen model.

LoRA changes every matrix inside the layers, experts included, and is merged into the export. `peft`
adapts neither our matrices nor a grouped product. A drafter acts on noisy tokens alone, so it stays
apart in the export, and the clean stream remains that of the frozen model.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.projection import LowRank, Projection
from mercury.model.transformer import Transformer, meta_model
from mercury.training.config import LoraConfig


class Adapted(Projection):
    def __init__(self, base: Projection, model: ModelConfig, rank: int, gain: float) -> None:
        nn.Module.__init__(self)
        self.weight, self.scale, self.bias, self.gain = base.weight, base.scale, base.bias, gain
        self.drafter = base.drafter
        *stack, outputs, inputs = base.weight.shape
        self.lora = LowRank(model, inputs, outputs, rank, sum(stack)).start(base.weight.device)

    def forward(
        self, x: Tensor, counts: Tensor | None = None, noisy: Tensor | None = None
    ) -> Tensor:
        return super().forward(x, counts, noisy) + self.lora(x, counts, gain=self.gain)


def adapt(model: Transformer, config: LoraConfig, seed: int) -> None:
    """Freeze `model` and give it LoRA's adapters, which start as no change."""
    assert config.rank is not None
    torch.manual_seed(seed)
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, Projection):
            model.set_submodule(name, Adapted(module, model.config, config.rank, config.scale))


def merged(weights: Mapping[str, Tensor], config: LoraConfig) -> dict[str, Tensor]:
    """The weights of a plain model that computes the same."""
    plain = {name: tensor for name, tensor in weights.items() if ".lora." not in name}
    for name in plain:
        stem = name.removesuffix("weight")
        if f"{stem}lora.a.weight" in weights:
            change = weights[f"{stem}lora.b.weight"] @ weights[f"{stem}lora.a.weight"]
            plain[name] = change.mul_(config.scale).add_(plain[name])
    return plain


def with_drafter(model: Transformer, rank: int, seed: int) -> Transformer:
    """`model`'s own tensors, and a drafter that starts as no change unless it has one."""
    if (present := model.config.drafter_rank) == rank:
        return model
    if present:
        raise MercuryError(
            f"drafter.rank={rank} contradicts init_from, whose drafter has {present}"
        )
    # The offset on noisy tokens stands in for the mask's embedding, which is frozen with the rest.
    shape = dataclasses.replace(model.config, drafter_rank=rank, stream_embedding=True)
    grown, offset = meta_model(shape, torch.float32), torch.zeros_like(model.embedding[0])
    grown.load_state_dict({"noisy_offset": offset, **model.state_dict()}, False, assign=True)
    torch.manual_seed(seed)
    for module in grown.modules():
        if isinstance(module, LowRank):
            module.start(offset.device)
    return grown


def freeze_clean_stream(model: Transformer) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".drafter." in name or name == "noisy_offset")
