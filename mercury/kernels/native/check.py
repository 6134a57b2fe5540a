"""Compare a build of the C kernels with PyTorch's operations. Attention has a check of its own."""

import torch
import torch.nn.functional as F

from mercury.kernels.dispatch import require_close
from mercury.kernels.native.operations import Kernels
from mercury.kernels.quantised import dequantised, quantised


def check(kernels: Kernels) -> None:
    """Raise if any result differs. The sizes leave a ragged end in every loop."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(86, 36, generator=generator, dtype=torch.float32).split([11, 75])
    ids = torch.tensor([74, 0, 33])
    codes, scale = quantised(weight, torch.int8)
    for stored, own_scale, plain in (
        (weight.clone(), None, weight),
        (weight.bfloat16(), None, weight.bfloat16().float()),
        (codes, scale, dequantised(codes, scale, torch.float32)),
    ):
        precision = torch.bfloat16 if stored.dtype == torch.bfloat16 else torch.float32
        for layout in (stored.clone(), kernels.pack(stored)):
            require_close(kernels.linear(x, layout, own_scale), x @ plain.T, precision)
            require_close(kernels.lookup(layout, own_scale, ids), plain[ids], torch.float32)

    position, frequency = torch.arange(len(x)), x[0, :18]
    turned = torch.complex(*x.chunk(2, 1)) * torch.polar(
        x.new_ones(()), position[:, None] * frequency
    )
    rotated = kernels.rotate(x[None, :, None], kernels.rope_table(position[None], frequency, 1))
    logits, ones = x.repeat(1, 8)[:, :256], x.new_ones(len(x))
    token, _, _, log_normaliser = kernels.sample(logits.clone(), 0 * ones, ones, position, None)
    for found, wanted in (
        (kernels.add(x, x[0]), x + x[0]),
        (kernels.rms_norm(x, x[0], 0.1), F.rms_norm(x, [36], x[0], 0.1)),
        (rotated[0, :, 0], torch.cat([turned.real, turned.imag], 1)),
        (kernels.swiglu(x), F.silu(x[:, :18]) * x[:, 18:]),
        (token, logits.argmax(1)),
        (log_normaliser, logits.logsumexp(1)),
    ):
        require_close(found, wanted, torch.float32)
