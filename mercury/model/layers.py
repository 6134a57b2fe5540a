"""One transformer layer: two pre-norm residual branches.

    x = x + attention(norm(x))
    x = x + feed_forward(norm(x))

The feed-forward network is a dense MLP or a mixture of experts. In a model with time conditioning,
the noise level modulates the input of each branch and gates its output.
"""

import torch
from torch import Tensor, nn

from mercury.model.attention import Attend, SelfAttention
from mercury.model.config import LayerSpec, ModelConfig
from mercury.model.mlp import MLP
from mercury.model.moe import MixtureOfExperts, NormedMixture, Route
from mercury.model.norm import Norm
from mercury.model.rope import Rotate
from mercury.model.time_conditioning import Modulation


class _Branch(nn.Module):
    """The norm, the time modulation and the residual connection around a `body`."""

    def __init__(self, config: ModelConfig, body: nn.Module) -> None:
        super().__init__()
        has_own_norms = isinstance(body, NormedMixture)
        self.norm = nn.Identity() if has_own_norms else Norm(config, config.width)
        self.modulation = Modulation(config) if config.time_conditioning else None
        self.body = body
        self.post_norm = Norm(config, config.width) if config.post_norms else None
        self.dropout = 0.0  # on the body's output, while the model is in training mode

    def _input_and_gate(self, x: Tensor, time: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.modulation is None:
            return self.norm(x), None
        return self.modulation(self.norm(x), time)

    def _add_residual(self, x: Tensor, out: Tensor, gate: Tensor | None) -> Tensor:
        if self.post_norm is not None:
            out = self.post_norm(out)
        if self.dropout and self.training:
            out = nn.functional.dropout(out, self.dropout)
        return x + out if gate is None else x + gate * out


class AttentionBranch(_Branch):
    """The branch whose body is a `SelfAttention`."""

    def forward(
        self, x: Tensor, time: Tensor | None, rotate: Rotate, attend: Attend, noisy: Tensor | None
    ) -> Tensor:
        normed, gate = self._input_and_gate(x, time)
        return self._add_residual(x, self.body(normed, rotate, attend, noisy), gate)


class FeedForwardBranch(_Branch):
    """The branch whose body is an `MLP` or a `MixtureOfExperts`."""

    def forward(
        self, x: Tensor, time: Tensor | None, noisy: Tensor | None
    ) -> tuple[Tensor, Route | None]:
        normed, gate = self._input_and_gate(x, time)
        out, route = self.body(normed, noisy)
        return self._add_residual(x, out, gate), route


class Layer(nn.Module):
    """The layer that `spec` describes. Its `index` tells a KV cache whose keys it is given."""

    def __init__(self, config: ModelConfig, spec: LayerSpec, index: int) -> None:
        super().__init__()
        self.spec = spec
        self.attention = AttentionBranch(config, SelfAttention(config, spec, index))
        if spec.moe is None:
            self.mlp = FeedForwardBranch(config, MLP(config, spec.mlp_width))
        else:
            mixture = NormedMixture if spec.moe.own_norms else MixtureOfExperts
            self.mlp = FeedForwardBranch(config, mixture(config, spec.moe))
        # The first is for the clean stream, and the second for the noisy one.
        self.stream_gains = nn.Parameter(torch.ones(2)) if config.layer_gains else None

    def compile_branches(self) -> None:
        """Compile the layer in place. Experts are left out, since they compile only in bfloat16."""
        self.attention.compile(dynamic=True)
        if self.spec.moe is None:
            self.mlp.compile(dynamic=True)

    def forward(
        self,
        x: Tensor,
        time: Tensor | None,
        rotate: Rotate,
        attend: Attend,
        noisy: Tensor | None,
        select: Tensor | None,
    ) -> tuple[Tensor, Route | None]:
        """Return the output for `x` [B, T, width], and the route if the layer has experts.

        `time` [B, T, time_width] is the time embedding, and `noisy` [B, T, 1] marks the noisy
        stream, for a drafter adapter or gains. Given `select` [N], the feed-forward branch runs on
        those tokens of the flattened batch alone, and the output is [N, width].
        """
        x = self.attention(x, time, rotate, attend, noisy)
        if select is not None:
            x = select_rows(x, select)
            time = None if time is None else select_rows(time, select)
            noisy = None if noisy is None else select_rows(noisy, select)
        x, route = self.mlp(x, time, noisy)
        if self.stream_gains is not None and noisy is not None:
            x = x * torch.where(noisy, self.stream_gains[1], self.stream_gains[0])
        return x, None if route is None else route._replace(rows=select)


def select_rows(x: Tensor, select: Tensor) -> Tensor:
    """Return [N, ...]: the rows of `x` [B, T, ...] at `select` [N] in the flattened batch."""
    return x.flatten(0, 1).index_select(0, select)
