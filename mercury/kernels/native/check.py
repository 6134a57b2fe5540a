"""Compare a build of the C kernels with PyTorch's operations, before it is used.

Paged attention is not checked here. The engine checks it for each shape of KV cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.kernels.checks import require_close
from mercury.kernels.native.operations import Kernels
from mercury.kernels.quantised import dequantised, quantised

# These sizes leave a remainder in the loops over matmul tiles, panels and vectors.
_ROWS = 11
_OUTPUTS = 75
_WIDTH = 36


def check(kernels: Kernels) -> None:
    """Raise if the result of any kernel differs from PyTorch's."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(_ROWS + _OUTPUTS, _WIDTH, generator=generator, dtype=torch.float32)
    x, weight = values.split([_ROWS, _OUTPUTS])
    codes, scale = quantised(weight, torch.int8)
    _check_weight(kernels, x, weight, None, exact=weight)
    _check_weight(kernels, x, weight.bfloat16(), None, exact=weight.bfloat16().float())
    _check_weight(kernels, x, codes, scale, exact=dequantised(codes, scale, torch.float32))
    _check_elementwise(kernels, x)
    _check_rope(kernels, x)
    _check_sampling(kernels, x)


def _check_weight(
    kernels: Kernels, x: Tensor, weight: Tensor, scale: Tensor | None, exact: Tensor
) -> None:
    """Check `linear` and `lookup` on a weight whose float32 values are `exact`, packed and not."""
    ids = torch.tensor([_OUTPUTS - 1, 0, 33])
    precision = torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32
    for stored in (weight, kernels.pack(weight.clone())):
        require_close(kernels.linear(x, stored, scale), x @ exact.T, precision)
        require_close(kernels.lookup(stored, scale, ids), exact[ids], torch.float32)


def _check_elementwise(kernels: Kernels, x: Tensor) -> None:
    vector = x[0]
    gate, value = x.chunk(2, 1)
    require_close(kernels.add(x, vector), x + vector, torch.float32)
    require_close(
        kernels.rms_norm(x, vector, 0.1), F.rms_norm(x, [_WIDTH], vector, 0.1), torch.float32
    )
    require_close(kernels.swiglu(x), F.silu(gate) * value, torch.float32)


def _check_rope(kernels: Kernels, x: Tensor) -> None:
    position = torch.arange(_ROWS)
    frequency = x[0, : _WIDTH // 2]
    table = kernels.rope_table(position[None], frequency, gain=1)
    actual = kernels.rotate(x[None, :, None], table)[0, :, 0]
    # RoPE treats the two halves of a head as the real and imaginary parts of complex numbers.
    real, imaginary = x.chunk(2, 1)
    rotation = torch.polar(x.new_ones(()), position[:, None] * frequency)
    rotated = torch.complex(real, imaginary) * rotation
    require_close(actual, torch.cat([rotated.real, rotated.imag], 1), torch.float32)


def _check_sampling(kernels: Kernels, x: Tensor) -> None:
    """Check a greedy draw over two vocab tiles. Each logit is repeated, so ties are checked too."""
    logits = x.repeat(1, 8)[:, :256]
    draw = kernels.sample(
        logits.clone(),
        temperature=x.new_zeros(_ROWS),
        top_p=x.new_ones(_ROWS),
        seed=torch.arange(_ROWS),
        banned=None,
    )
    require_close(draw["token"], logits.argmax(1), torch.float32)
    require_close(draw["log_normaliser"], logits.logsumexp(1), torch.float32)
