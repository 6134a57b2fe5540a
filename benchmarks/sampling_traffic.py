"""The bytes that the fused sampling step moves on a GPU, beside the usual sequence of operations.

    python benchmarks/sampling_traffic.py

Nothing is timed. Each operation of the usual sequence reads its inputs and writes its outputs once,
which flatters its sort. The fused step is counted from its buffers and its top-p attempts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mercury.kernels.sampling import SamplingParams, contract, dense

VOCAB, WIDTH, BLOCK, TEMPERATURE, TOP_P = 49_152, 576, 32, 0.7, 0.95
HEAD = 2 * VOCAB * WIDTH  # in bfloat16


class Traffic(TorchDispatchMode):
    """Adds up the bytes that PyTorch's operations read and write."""

    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **(kwargs or {}))
        if not op.is_view:
            moved = out if op is torch.ops.aten.gather.default else (args, out)
            self.total += sum(x.nbytes for x in tree_leaves(moved) if isinstance(x, Tensor))
        return out


def unfused(rows: int) -> int:
    hidden, head = (
        torch.empty(n, WIDTH, device="meta", dtype=torch.bfloat16) for n in (rows, VOCAB)
    )
    with Traffic() as traffic:
        logits = (hidden @ head.T).float()
        logits.softmax(1).amax(1)  # the confidence; the entropy is not counted
        ranked, order = (logits / TEMPERATURE).softmax(1).sort(1, descending=True)
        ranked = ranked.masked_fill(ranked.cumsum(1) - ranked >= TOP_P, 0)
        order.gather(1, torch.multinomial(ranked, 1))
    return traffic.total - HEAD


def fused(rows: int, top_p: float) -> tuple[int, int]:
    """Return the bytes that move apart from the head's, and the number of sweeps over the head."""
    pending = [rows]

    def counted(token: Tensor, best: Tensor, top_p: Tensor, redraw: contract.Redraw) -> Tensor:
        def attempt(left: Tensor, pivot: Tensor, number: int) -> tuple[Tensor, Tensor]:
            pending.append(len(left))
            return redraw(left, pivot, number)

        return contract.keep_in_nucleus(token, best, top_p, attempt)

    dense.keep_in_nucleus, ones = counted, torch.ones(rows)
    settings = SamplingParams(ones * TEMPERATURE, ones * top_p, torch.arange(rows))
    dense.sample_logits(3 * torch.randn(rows, VOCAB, generator=torch.manual_seed(0)), settings)
    partial, state = 7 * 4 * VOCAB // contract.VOCAB_TILE, 48  # written once and read once
    return sum(pending) * (2 * WIDTH + 2 * (partial + state)), len(pending)


if __name__ == "__main__":
    for batch in (1, 32):
        theirs, (ours, sweeps) = unfused(batch * BLOCK), fused(batch * BLOCK, TOP_P)
        print(
            f"batch {batch:2}: {ours / 1e6:.1f} against {theirs / 1e6:.1f} MB"
            f" ({1 - ours / theirs:.1%} less); with the head's weights, in {sweeps} sweeps,"
            f" {(ours + sweeps * HEAD) / 1e6:.1f} against {(theirs + HEAD) / 1e6:.1f} MB"
        )
