"""The metrics of one step: those that the loss names, the speed, and the use of the hardware."""

import functools
import time
from collections.abc import Callable

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import Tensor

from mercury.data.batches import MicroBatch
from mercury.diffusion.layout import position_keys
from mercury.diffusion.objective import LossOutput, metric_means, sum_metrics
from mercury.model.attention import PADDING, Layout
from mercury.model.devices import measured_peak
from mercury.model.flops import flop_costs, multiplied_weights
from mercury.model.transformer import Transformer

AllReduce = Callable[[Tensor], Tensor]  # returns a tensor's sum over all ranks


class StepMeter:
    """Adds up a step's micro-batches.

    It counts the FLOPs that the model needs, and so none for padding, for recomputation, or for
    attention between tokens that cannot see each other.
    """

    def __init__(self, model: Transformer) -> None:
        self._flops_per_token = sum(
            _training_flops(matrix.weight, matrix.active_values)
            for matrix in multiplied_weights(model)
        )
        self._flops_per_prediction = _training_flops(model.head.weight, model.head.weight.numel())
        # The backward pass of attention costs twice the forward pass.
        self._flops_per_pair = 3 * flop_costs(model.config).per_attention_pair
        self._metrics: list[dict[str, Tensor]] = []
        self._work: list[Tensor] = []  # the FLOPs and the tokens of each micro-batch
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call this between steps, so that validating and saving are not timed."""
        self._start_time = time.perf_counter()

    def add(self, micro_batch: MicroBatch, output: LossOutput) -> None:
        flops = self._flops_per_prediction * output.num_predictions.sum().double()
        for layout in output.layouts:
            num_tokens = (layout.document != PADDING).sum().double()
            flops = flops + self._flops_per_token * num_tokens
            flops = flops + self._flops_per_pair * _attention_pairs(layout)
        self._work.append(torch.stack([flops, flops.new_tensor(micro_batch.num_tokens)]))
        self._metrics.append(output.metrics)

    def finish_step(
        self, all_reduce: AllReduce, peak: float
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return the loss's metrics and those of speed, over all ranks, and begin a new step.

        `peak` is the FLOPs per second of all the devices together.
        """
        metrics = sum_metrics(self._metrics)
        work = torch.stack(self._work).sum(0)
        self._metrics.clear()
        self._work.clear()
        names = sorted(metrics)
        *sums, work = all_reduce(torch.stack([*(metrics[name] for name in names), work])).cpu()
        flops, tokens = work.tolist()
        seconds = time.perf_counter() - self._start_time
        speed = {
            "tokens_per_second": tokens / seconds,
            "flops": flops,
            "mfu": flops / seconds / peak,
        }
        return metric_means(dict(zip(names, sums, strict=True))), speed


def _training_flops(weight: Tensor, active_values: int) -> int:
    """Return the FLOPs for one token that is multiplied by `active_values` of `weight`.

    There is a forward product, one for the input's gradient, and one more if the weight is trained.
    """
    num_products = 3 if weight.requires_grad else 2
    return 2 * num_products * active_values


def _attention_pairs(layout: Layout) -> Tensor:
    """Count the pairs of a query and a key that it sees: its block, and all before the block."""
    is_real = layout.document != PADDING
    blocks = position_keys(layout.document, layout.block_start) << 1 | layout.is_clean
    _, block_sizes = blocks[is_real].unique_consecutive(return_counts=True)
    return (block_sizes.square().sum() + layout.block_start[is_real].sum()).double()


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the maker's FLOPs per second for a GPU that Lightning knows, or else measure them."""
    if device.type == "cuda" and (listed := get_available_flops(device, dtype)):
        return listed
    return measured_peak(device, dtype, cpu_size=768)
