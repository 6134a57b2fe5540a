"""The two ways to train low-rank adapters on a frozen model.

LoRA adapts every matrix inside the layers, experts included, and is merged into the export. (`peft`
adapts neither our matrices nor a stack of experts.) A drafter's adapters act on noisy tokens alone,
so they stay apart in the export, and the clean stream remains that of the frozen model.
"""

import dataclasses

import torch
from torch import Tensor, nn

from mercury.errors import MercuryError
from mercury.model.config import ModelConfig
from mercury.model.lora import LowRank
from mercury.model.projection import Projection
from mercury.model.transformer import Transformer, meta_model
from mercury.training.config import LoraConfig


class LoraProjection(Projection):
    """Computes `base(x) + lora_scale * B A x`. It keeps `base`'s tensors under their own names."""

    def __init__(self, base: Projection, model: ModelConfig, rank: int, lora_scale: float) -> None:
        nn.Module.__init__(self)  # `Projection.__init__` would allocate a second matrix.
        self.weight = base.weight
        self.scale = base.scale
        self.bias = base.bias
        self.drafter = base.drafter
        self.lora_scale = lora_scale
        outputs, inputs = base.weight.shape[-2:]
        num_experts = len(base.weight) if base.weight.ndim == 3 else 0
        self.lora = LowRank(model, inputs, outputs, rank, num_experts)
        self.lora.initialise(_with_values(base.weight.device))

    def forward(
        self, x: Tensor, counts: Tensor | None = None, noisy: Tensor | None = None
    ) -> Tensor:
        return super().forward(x, counts, noisy) + self.lora(x, counts, gain=self.lora_scale)


def add_lora(model: Transformer, config: LoraConfig, seed: int) -> None:
    """Freeze `model` and give it LoRA adapters. B starts at zero, so the output is unchanged."""
    assert config.rank is not None
    torch.manual_seed(seed)
    model.requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, Projection):
            adapted = LoraProjection(module, model.config, config.rank, config.scale)
            model.set_submodule(name, adapted)


def with_drafter(model: Transformer, rank: int, seed: int) -> Transformer:
    """Return a model that shares `model`'s tensors and has a drafter. A new one changes nothing."""
    present_rank = model.config.drafter_rank
    if present_rank == rank:
        return model
    if present_rank:
        raise MercuryError(
            f"drafter.rank={rank} contradicts init_from, whose drafter has {present_rank}"
        )
    # The offset on noisy tokens stands in for the mask's embedding, which is frozen with the rest.
    shape = dataclasses.replace(model.config, drafter_rank=rank, stream_embedding=True)
    device = _with_values(model.device)
    weights = {"noisy_offset": torch.zeros(shape.width, device=device), **model.state_dict()}
    extended = meta_model(shape, torch.float32)
    extended.load_state_dict(weights, strict=False, assign=True)
    torch.manual_seed(seed)
    for module in extended.modules():
        if isinstance(module, LowRank):
            module.initialise(device)
    return extended


def freeze_clean_stream(model: Transformer) -> None:
    """Train only the parameters that act on noisy tokens alone."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".drafter." in name or name == "noisy_offset")


def _with_values(device: torch.device) -> torch.device:
    """Return the device for new adapters. They are small, so even a meta model's are drawn."""
    return torch.device("cpu") if device.type == "meta" else device
