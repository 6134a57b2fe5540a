"""Self-conditioning: a noisy token also reads what the previous pass predicted for its position.

That prediction arrives as an estimate, the mean of the embeddings under the predicted distribution:

    input = embedding(token) + mlp(norm(estimate))

A block's first pass has an estimate of zero. The engine carries estimates from pass to pass, and
training makes them in a first pass that has no gradient.
"""

import torch
from torch import Tensor, nn

from mercury.kernels.matmul import lookup
from mercury.model.config import ModelConfig
from mercury.model.mlp import MLP
from mercury.model.norm import Norm, unit_rms

_TOKENS_AT_ONCE = 8192  # So many rows of a quantised or prepacked embedding are expanded at once.


class SelfConditioning(nn.Module):
    """Turns the embeddings of noisy tokens and their estimates into the first layer's input."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = Norm(config, config.width)
        self.mlp = MLP(config, config.mlp_width)
        self.output_eps = config.norm_eps if config.noisy_input_norm else None

    def forward(self, embedded: Tensor, estimate: Tensor | None, noisy: Tensor | None) -> Tensor:
        """Return [B, T, width] for two tensors of that shape. An estimate of None is zeros."""
        estimate = torch.zeros_like(embedded) if estimate is None else estimate.to(embedded.dtype)
        x = embedded + self.mlp(self.norm(estimate), noisy)[0]
        return x if self.output_eps is None else unit_rms(x, self.output_eps)


def mean_embedding(logits: Tensor, embedding: Tensor, scale: Tensor | None) -> Tensor:
    """Return softmax(`logits`) @ `embedding` in float32, as [N, width] for [N, vocabulary]."""
    probabilities = logits.float().softmax(1)
    total = probabilities.new_zeros(len(logits), embedding.shape[1])
    for tokens in torch.arange(len(embedding), device=logits.device).split(_TOKENS_AT_ONCE):
        rows = lookup(embedding, scale, tokens, torch.float32)
        total += probabilities.index_select(1, tokens).to(rows.dtype) @ rows
    return total
