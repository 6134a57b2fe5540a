"""The dense feed-forward network.

SwiGLU:  out(silu(gate) * value),  where [gate, value] = up(x)
GeGLU:   out(gelu(gate) * value)
GELU:    out(gelu(up(x)))
"""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mercury.kernels import dispatch
from mercury.model.config import ModelConfig
from mercury.model.lora import dense_projection

# An MLP at least this wide does not keep its activation for the backward pass, but computes it
# again. The batch's size has no say, because under ZeRO-3 every device must make the same calls.
MIN_WIDTH_TO_RECOMPUTE = 1024


class MLP(nn.Module):
    """A feed-forward network with `hidden_width` hidden units, which every token goes through."""

    def __init__(self, config: ModelConfig, hidden_width: int) -> None:
        super().__init__()
        self.activation = config.mlp
        self.recomputes = hidden_width >= MIN_WIDTH_TO_RECOMPUTE
        up_outputs = up_width(self.activation, hidden_width)
        self.up = dense_projection(config, config.width, up_outputs, config.mlp_bias)
        self.out = dense_projection(config, hidden_width, config.width, config.mlp_bias)

    def forward(self, x: Tensor, noisy: Tensor | None = None) -> tuple[Tensor, None]:
        """Return the output for `x` [..., width], and None, since no router is involved.

        This is the signature of `MixtureOfExperts`, so a layer calls either in the same way.
        `noisy` [..., 1] marks the tokens that a drafter adapter acts on.
        """
        hidden = self.up(x, noisy=noisy)
        if self.recomputes and hidden.requires_grad:
            # Only the activation is repeated: recomputation stops once it has the product's input.
            out = checkpoint(
                self._activate_and_project,
                hidden,
                noisy,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        else:
            out = self._activate_and_project(hidden, noisy)
        return out, None

    def _activate_and_project(self, hidden: Tensor, noisy: Tensor | None) -> Tensor:
        return self.out(activate(self.activation, hidden), noisy=noisy)


def up_width(activation: str, hidden_width: int) -> int:
    """Return the outputs of the first projection, which holds any gate as well."""
    return hidden_width if activation == "gelu" else 2 * hidden_width


def activate(activation: str, hidden: Tensor) -> Tensor:
    """Return [..., hidden_width] for the first projection's output `hidden`."""
    if activation == "gelu":
        return F.gelu(hidden, approximate="tanh")
    if activation == "swiglu" and (kernels := dispatch.c_kernels_for(hidden)):
        return kernels.swiglu(hidden)
    gate, value = hidden.chunk(2, -1)
    return (F.silu(gate) if activation == "swiglu" else F.gelu(gate, approximate="tanh")) * value
