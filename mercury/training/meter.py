"""The figures of one step: its losses, its speed, and how much of the hardware it used."""

import functools
import time
from collections.abc import Callable

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import Tensor

from mercury.data.batches import Part
from mercury.diffusion.objective import Loss
from mercury.model.attention import PADDING, Layout
from mercury.model.devices import measured_peak
from mercury.model.flops import flop_costs, multiplied_weights
from mercury.model.transformer import Transformer


class Meter:
    """FLOPs are those that the model needs: no padding, no recomputation, no masked attention."""

    def __init__(self, model: Transformer) -> None:
        # A frozen weight has a forward product and one backward; a trained one has a third.
        self._slot_flops = sum(2 * (2 + w.requires_grad) * n for w, n in multiplied_weights(model))
        self._head_flops = 2 * (2 + model.head.weight.requires_grad) * model.head.weight.numel()
        self._pair_flops = 3 * flop_costs(model.config).per_attention_pair
        self._parts: list[tuple[Loss, Tensor]] = []
        self.restart()

    def restart(self) -> None:
        """Between steps, so that validating and saving are not timed."""
        self._began = time.perf_counter()

    def add(self, part: Part, loss: Loss) -> None:
        flops = self._head_flops * loss.predictions.sum().double()
        for batch in part.batches:
            slots, pairs = _slots_and_pairs(batch.layout)
            flops = flops + self._slot_flops * slots + self._pair_flops * pairs
        work = torch.stack([flops, flops.new_tensor(part.tokens)])
        self._parts.append((loss._replace(total=loss.total.detach()), work))

    def finish_step(self, add_up: Callable[[Tensor], Tensor], peak: float) -> dict[str, float]:
        """`peak` is the FLOPs per second of all the devices."""
        losses, work = zip(*self._parts, strict=True)
        self._parts.clear()
        own = [x.sum(0).double() for x in (*Loss.join(losses), torch.stack(work))]
        sums = add_up(torch.cat([x.flatten() for x in own])).cpu().split([x.numel() for x in own])
        loss, (flops, tokens) = Loss(*(x[None] for x in sums[:-1])), sums[-1].tolist()
        seconds, targets = time.perf_counter() - self._began, max(loss.targets.item(), 1)
        return {
            "loss": loss.total.item() / targets,
            "score_entropy": loss.score_entropy.item() / targets,
            "next_token": loss.next_token.item() / targets,
            **loss.by_level(),
            "tokens_per_second": tokens / seconds,
            "flops": flops,
            "mfu": flops / seconds / peak,
        }


def _slots_and_pairs(layout: Layout) -> tuple[Tensor, Tensor]:
    """A block's slots lie together, and each sees them all and the tokens before the block."""
    real = layout.document != PADDING
    row = torch.arange(len(real), device=real.device)[:, None]
    key = ((row << 20 | layout.document) << 24 | layout.block_start) << 1 | layout.is_clean
    sizes = key[real].unique_consecutive(return_counts=True)[1]
    return real.sum().double(), (sizes.square().sum() + layout.block_start[real].sum()).double()


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The maker's figure for a GPU that Lightning knows, else the best of a few large products."""
    if device.type == "cuda" and (listed := get_available_flops(device, dtype)):
        return listed
    return measured_peak(device, dtype, cpu_size=768)
