"""The metrics of one step: those that the loss names, the speed, and the use of the hardware."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch import Tensor

from mercury.data.batches import MicroBatch
from mercury.diffusion.layout import position_keys
from mercury.diffusion.loss_output import LossOutput, metric_means, sum_metrics
from mercury.model.attention import PADDING, Layout
from mercury.model.flops import FlopCosts, flop_costs, multiplied_weights
from mercury.model.peak import measured_peak
from mercury.model.transformer import Transformer

AllReduce = Callable[[Tensor], Tensor]  # returns a tensor's sum over all ranks


class StepCost(NamedTuple):
    """What one step took, on all devices together."""

    tokens: float
    flops: float
    seconds: float


class StepMeter:
    """Adds up a step's micro-batches.

    It counts the FLOPs that the model needs, and so none for padding, for recomputation, or for
    attention between tokens that cannot see each other.
    """

    def __init__(self, model: Transformer) -> None:
        self._forward_costs = flop_costs(model.config)
        self._training_costs = FlopCosts(
            per_token=sum(_training_flops(*matrix) for matrix in multiplied_weights(model)),
            # The backward pass of attention costs twice the forward pass.
            per_attention_pair={
                window: 3 * cost for window, cost in self._forward_costs.per_attention_pair.items()
            },
            per_prediction=_training_flops(model.head.weight, model.head.weight.numel()),
        )
        self._has_first_pass = model.config.self_conditioning
        self._metrics: list[dict[str, Tensor]] = []
        self._work: list[Tensor] = []  # the FLOPs and the tokens of each micro-batch
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call this between steps, so that validating and saving are not timed."""
        self._start_time = time.perf_counter()

    def add(self, micro_batch: MicroBatch, output: LossOutput) -> None:
        flops = flops_of(output, self._training_costs) + micro_batch.other_flops
        if passes := micro_batch.passes_without_gradient + self._has_first_pass:
            flops = flops + passes * flops_of(output, self._forward_costs)
        self._work.append(torch.stack([flops, flops.new_tensor(micro_batch.num_tokens)]))
        self._metrics.append(output.metrics)

    def finish_step(
        self, all_reduce: AllReduce, world_size: int
    ) -> tuple[dict[str, float], StepCost]:
        """Return the loss's metrics and the step's cost, and begin a new step.

        Every rank gets the same numbers, so that all of them end the run at the same step.
        """
        metrics = sum_metrics(self._metrics)
        work = torch.stack(self._work).sum(0)
        self._metrics.clear()
        self._work.clear()
        names = sorted(metrics)
        totals = torch.stack([*(metrics[name] for name in names), work]).flatten()
        work.tolist()  # This waits for the device, so that the clock includes its work.
        own_seconds = totals.new_tensor([time.perf_counter() - self._start_time])
        summed = all_reduce(torch.cat([totals, own_seconds / world_size])).cpu()
        flops, tokens, seconds = summed[-3:].tolist()
        means = metric_means(dict(zip(names, summed[:-3].view(-1, 2), strict=True)))
        return means, StepCost(tokens, flops, seconds)


def flops_of(output: LossOutput, costs: FlopCosts) -> Tensor:
    """Return what the passes that gave `output` come to, at these `costs`."""
    flops = costs.per_prediction * output.num_predictions.sum().double()
    for layout in output.layouts:
        flops = flops + costs.per_token * (layout.document != PADDING).sum().double()
        for window, cost in costs.per_attention_pair.items():
            flops = flops + cost * _attention_pairs(layout, window)
    return flops


def _training_flops(weight: Tensor, active_values: int) -> int:
    """Return the FLOPs for one token that is multiplied by `active_values` of `weight`.

    There is a forward product, one for the input's gradient, and one more if the weight is trained.
    """
    num_products = 3 if weight.requires_grad else 2
    return 2 * num_products * active_values


def _attention_pairs(layout: Layout, window: int | None) -> Tensor:
    """Count the pairs of a query and a key that it sees: in its block, or before the block."""
    is_real = layout.document != PADDING
    blocks = position_keys(layout.document, layout.block_start) << 1 | layout.is_clean
    _, block_sizes = blocks[is_real].unique_consecutive(return_counts=True)
    earlier_keys = layout.block_start[is_real]
    if window is not None:
        earlier_keys = earlier_keys.clamp(max=window - 1)
    return (block_sizes.square().sum() + earlier_keys.sum()).double()


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the maker's FLOPs per second for a GPU that Lightning knows, or else measure them."""
    if device.type == "cuda" and (listed := get_available_flops(device, dtype)):
        return listed
    return measured_peak(device, dtype, cpu_size=768)
