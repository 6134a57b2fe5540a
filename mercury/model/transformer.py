"""The one backbone. It returns hidden states, so that the head can be fused with what follows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mercury.kernels.matmul import lookup
from mercury.model.attention import Attend, Layout, within_batch
from mercury.model.config import ModelConfig
from mercury.model.head import BIAS_COLUMNS, Head
from mercury.model.layers import Layer, Modulation, Norm, TimeEmbedding, selected
from mercury.model.moe import Route, Router
from mercury.model.projection import Projection
from mercury.model.rope import rotation


class Transformer(nn.Module):
    untied_head: Tensor | None
    untied_head_scale: Tensor | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False  # keep each layer's input alone, and run it again
        self.embedding, self.embedding_scale = _token_table(config, config.width)
        head_width = config.width + BIAS_COLUMNS * config.head_bias
        self.untied_head, self.untied_head_scale = (
            (None, None) if config.tie_embeddings else _token_table(config, head_width)
        )
        self.noisy_offset = (
            nn.Parameter(torch.empty(config.width)) if config.stream_embedding else None
        )
        self.time = TimeEmbedding(config.time_width) if config.time_conditioning else None
        self.layers: Any = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.norm = Norm(config, config.width)
        self.modulation = Modulation(config, gated=False) if config.output_modulation else None
        if not self.embedding.is_meta:
            self._initialise()

    def _initialise(self) -> None:
        for parameter in self.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.02)
        for name, module in self.layers.named_modules():
            if isinstance(module, Router):  # logits that differ by token from the first step
                nn.init.normal_(module.weight, std=self.config.width**-0.5)
            elif isinstance(module, Projection):
                # Branches write into the residual stream at a scale that does not grow with depth.
                depth = 2 * self.config.layers if name.endswith(".out") else 1
                nn.init.normal_(module.weight, std=0.02 / depth**0.5)

    @property
    def head(self) -> Head:
        weight, scale = self.embedding, self.embedding_scale
        if self.untied_head is not None:
            weight, scale = self.untied_head, self.untied_head_scale
        return Head(weight, scale, self.config.head_bias, self.config.logit_soft_cap)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the weights that are not quantised, and of the KV cache."""
        return self.norm.weight.dtype

    def forward(
        self,
        tokens: Tensor,
        layout: Layout,
        sigma: Tensor | None = None,
        select: Tensor | None = None,
        attend: Attend | None = None,
        report: Callable[[Route], None] | None = None,
    ) -> Tensor:
        """Hidden states [B, T, width] for `tokens` [B, T].

        `sigma` [B, T] is the noise level of noisy tokens. Clean ones are always read at zero, which
        keeps their cached keys exact. Given `select`, indices into the flattened batch, the result
        is [len(select), width] and the last MLP runs on those slots alone. Each layer of experts
        calls `report` with its route.
        """
        x = lookup(self.embedding, self.embedding_scale, tokens, self.dtype)
        if self.noisy_offset is not None:
            x = x + ~layout.is_clean[..., None] * self.noisy_offset
        time = None
        if self.time is not None:
            if sigma is None or self.config.time_is_zero:
                sigma = torch.zeros(tokens.shape, device=tokens.device)
            time = self.time(sigma * ~layout.is_clean)
        rope = rotation(layout.position, self.config, x.dtype)
        attend = attend or within_batch(layout, x.dtype, self.config)
        noisy = ~layout.is_clean[..., None] if self.config.drafter_rank else None
        for depth, layer in enumerate(self.layers, 1):
            inputs = x, time, rope, attend, noisy, select if depth == self.config.layers else None
            if self.gradient_checkpointing and torch.is_grad_enabled():
                x, route = checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                x, route = layer(*inputs)
            if report is not None and route is not None:
                report(route)
        x = self.norm(x)
        if self.modulation is not None and time is not None:
            (x,) = self.modulation(time if select is None else selected(time, select), x)
        return x


def _token_table(config: ModelConfig, width: int) -> tuple[Tensor, Tensor | None]:
    """An unfilled matrix with a row for each token, and the rows' scales if it is int8."""
    shape = config.vocab_size, width
    if not config.quantize_head:
        return nn.Parameter(torch.empty(shape)), None
    scale = torch.empty(config.vocab_size, dtype=torch.float32)
    return nn.Buffer(torch.empty(shape, dtype=torch.int8)), nn.Buffer(scale)


def meta_model(config: ModelConfig, dtype: torch.dtype) -> Transformer:
    """A model with shapes and no storage. Buffers keep their own precision whatever `dtype` is."""
    with torch.device("meta"):
        model = Transformer(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def empty_model(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Transformer:
    """A model whose tensors have memory and no values. `to_empty` would import 30 MB of SymPy."""
    model = meta_model(config, dtype)
    shapes = model.state_dict().items()
    empty = {name: torch.empty(x.shape, dtype=x.dtype, device=device) for name, x in shapes}
    model.load_state_dict(empty, assign=True)
    return model


def from_state_dict(config: ModelConfig, weights: Mapping[str, Tensor]) -> Transformer:
    """A model that uses these very tensors."""
    model = meta_model(config, torch.float32)
    model.load_state_dict(weights, assign=True)
    return model.eval()
