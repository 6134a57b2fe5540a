"""The transformer, and the ways to make one without initialising its weights.

A pass returns hidden states and not logits, so that `Head` can fuse the product by the vocabulary's
matrix with the sampling or the loss that follows.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mercury.kernels.matmul import lookup
from mercury.model.attention import Attend, Layout, uncached_attention
from mercury.model.config import ModelConfig
from mercury.model.head import BIAS_COLUMNS, Head
from mercury.model.layers import Layer, select_rows
from mercury.model.moe import Route, Router
from mercury.model.norm import Norm
from mercury.model.projection import Projection
from mercury.model.rope import rotation
from mercury.model.self_conditioning import SelfConditioning, mean_embedding
from mercury.model.time_conditioning import Modulation, TimeEmbedding

_INIT_STD = 0.02

Model = TypeVar("Model", bound="Transformer")


class Transformer(nn.Module):
    """A pre-norm transformer that reads the clean and the noisy stream with one set of weights."""

    untied_head: Tensor | None
    untied_head_scale: Tensor | None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # If it is set, a layer keeps only its input, and runs again in the backward pass.
        self.gradient_checkpointing = False
        self._add_embedding_and_head()
        self.noisy_offset = (
            nn.Parameter(torch.empty(config.width)) if config.stream_embedding else None
        )
        self.time = TimeEmbedding(config.time_width) if config.time_conditioning else None
        self.layers: Any = nn.ModuleList(
            Layer(config, spec, index) for index, spec in enumerate(config.layer_specs)
        )
        self.norm = Norm(config, config.width)
        self.modulation = Modulation(config, gated=False) if config.output_modulation else None
        self.self_conditioning = SelfConditioning(config) if config.self_conditioning else None
        if not self.norm.weight.is_meta:
            self._initialise()

    def _add_embedding_and_head(self) -> None:
        config = self.config
        self.embedding, self.embedding_scale = _vocabulary_matrix(config, config.width)
        if config.tie_embeddings:
            self.untied_head = self.untied_head_scale = None
        else:
            columns = config.width + BIAS_COLUMNS if config.head_bias else config.width
            self.untied_head, self.untied_head_scale = _vocabulary_matrix(config, columns)

    def set_dropout(self, probability: float) -> None:
        """Drop out the output of every residual branch in training, as MDLM and SEDD do."""
        for layer in self.layers:
            layer.attention.dropout = layer.mlp.dropout = probability

    def _initialise(self) -> None:
        for name, deviation in self.initial_deviations().items():
            nn.init.normal_(self.get_parameter(name), std=deviation)

    def initial_deviations(self) -> dict[str, float]:
        """Return the standard deviation of each weight that starts as Gaussian noise.

        A seed's model depends on their order.
        """
        deviations = {name: _INIT_STD for name, _ in self.named_parameters(recurse=False)}
        num_branches = 2 * self.config.layers
        modules = list(self.layers.named_modules(prefix="layers"))
        if self.self_conditioning is not None:
            modules += self.self_conditioning.named_modules(prefix="self_conditioning")
        for name, module in modules:
            if isinstance(module, Router):
                # Logits of about unit variance send tokens to different experts from the start.
                deviations[f"{name}.weight"] = self.config.width**-0.5
            elif isinstance(module, Projection) and name.endswith(".out"):
                # The sum of all branches' outputs then has a scale that does not grow with depth.
                deviations[f"{name}.weight"] = _INIT_STD / num_branches**0.5
            elif isinstance(module, Projection):
                deviations[f"{name}.weight"] = _INIT_STD
        return deviations

    @property
    def head(self) -> Head:
        """The output head, as a view of the embedding or of the untied matrix."""
        if self.untied_head is None:
            weight, scale = self.embedding, self.embedding_scale
        else:
            weight, scale = self.untied_head, self.untied_head_scale
        return Head(
            weight, scale, has_bias=self.config.head_bias, soft_cap=self.config.logit_soft_cap
        )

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
        tap: Callable[[Tensor], None] | None = None,
        offset: Tensor | None = None,
        estimate: Tensor | None = None,
    ) -> Tensor:
        """Return the hidden states [B, T, width] of `tokens` [B, T], after the last norm.

        Args:
            layout: each token's document, position, block and stream.
            sigma: [B, T], the noise level of noisy tokens, for a model with time conditioning.
                Clean tokens are always read at level zero, which keeps their cached keys exact.
            select: [N] indices into the flattened batch. The result is then [N, width], and the
                last layer's feed-forward branch skips all other tokens.
            attend: computes attention, for example through a KV cache. By default the tokens of
                the batch attend to each other, as `layout` allows.
            report: is called with the route of each layer of experts, in order.
            tap: is called with the output [B, T, width] of each layer, in order.
            offset: [B, T, width], which is added to the tokens' embeddings.
            estimate: [B, T, width], from `estimate_of`, for a model with self-conditioning.
        """
        x = lookup(self.embedding, self.embedding_scale, tokens, self.dtype)
        if self.config.scales_embedding:
            x = x * self.config.width**0.5
        streams_differ = self.config.drafter_rank or self.config.layer_gains
        noisy = ~layout.is_clean[..., None] if streams_differ else None
        if self.self_conditioning is not None:
            conditioned = self.self_conditioning(x, estimate, noisy)
            x = torch.where(layout.is_clean[..., None], x, conditioned)
        if offset is not None:
            x = x + offset
        if self.noisy_offset is not None:
            x = x + ~layout.is_clean[..., None] * self.noisy_offset
        time = self._time_embedding(layout, sigma)
        rotations = {
            rope: rotation(layout.position, rope, x.dtype) for rope in self.config.rope_specs
        }
        if attend is None:
            attend = uncached_attention(layout, x.dtype, self.config)

        for index, layer in enumerate(self.layers):
            selects = index == self.config.layers - 1 and tap is None
            rotate = rotations[layer.spec.rope]
            inputs = x, time, rotate, attend, noisy, select if selects else None
            if self.gradient_checkpointing and torch.is_grad_enabled():
                is_random = layer.attention.dropout > 0
                x, route = checkpoint(
                    layer, *inputs, use_reentrant=False, preserve_rng_state=is_random
                )
            else:
                x, route = layer(*inputs)
            if report is not None and route is not None:
                report(route)
            if tap is not None:
                tap(x)

        if tap is not None and select is not None:
            x = select_rows(x, select)
        x = self.norm(x)
        if self.modulation is not None and time is not None:
            x, _ = self.modulation(x, time if select is None else select_rows(time, select))
        return x

    def estimate_of(self, logits: Tensor) -> Tensor:
        """Return [N, width]: what self-conditioning reads of the clean token's `logits`."""
        estimate = mean_embedding(logits, self.embedding, self.embedding_scale)
        return estimate * self.config.width**0.5 if self.config.scales_embedding else estimate

    def _time_embedding(self, layout: Layout, sigma: Tensor | None) -> Tensor | None:
        if self.time is None:
            return None
        if sigma is None or self.config.time_is_zero:
            sigma = torch.zeros(layout.is_clean.shape, device=layout.is_clean.device)
        return self.time(sigma * ~layout.is_clean)


def _vocabulary_matrix(config: ModelConfig, columns: int) -> tuple[Tensor, Tensor | None]:
    """Return an uninitialised matrix [vocab_size, columns], and its rows' scales if it is int8."""
    shape = config.vocab_size, columns
    if not config.quantize_head:
        return nn.Parameter(torch.empty(shape)), None
    scale = torch.empty(config.vocab_size, dtype=torch.float32)
    return nn.Buffer(torch.empty(shape, dtype=torch.int8)), nn.Buffer(scale)


def meta_model(config: ModelConfig, dtype: torch.dtype) -> Transformer:
    """Return a model on the meta device, whose tensors have shapes and no memory.

    Only parameters take `dtype`. Quantised weights, their scales and a router's bias keep theirs.
    """
    return on_meta_device(lambda: Transformer(config), dtype)


def on_meta_device(make: Callable[[], Model], dtype: torch.dtype) -> Model:
    """Return `make()` as `meta_model` describes it."""
    with torch.device("meta"):
        model = make()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def empty_model(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Transformer:
    """Return a model whose tensors are allocated on `device` and not initialised."""
    return allocated(meta_model(config, dtype), device)


def allocated(model: Model, device: torch.device) -> Model:
    """Give the tensors of a meta model uninitialised memory on `device`, and return the model."""
    # `Module.to_empty` would do the same, but it imports SymPy, which takes 30 MB.
    tensors = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        for name, tensor in model.state_dict().items()
    }
    model.load_state_dict(tensors, assign=True)
    return model
