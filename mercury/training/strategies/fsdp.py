"""FSDP2, a layer at a time, and with it expert parallelism.

Under FSDP a layer's weights travel to the tokens. For a wide layer of experts it is far cheaper
that the tokens travel: each device of a group keeps some experts whole, and they stay where they
are. Further groups hold copies.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from mercury.model.moe import MixtureOfExperts
from mercury.training.optimizer import local, orthogonalise
from mercury.training.strategies.whole import Replicated


class FullySharded(Replicated):
    shards = True

    def __init__(self, expert_parallel: int) -> None:
        super().__init__()
        self._group_size = expert_parallel
        self._resident: set[Any] = set()  # parameters of which this device keeps some experts

    def model_to_device(self) -> None:
        kind, size = self.root_device.type, self._group_size
        mesh = init_device_mesh(kind, (self.world_size,))
        if size > 1:
            names = "copies", "group"
            grid = init_device_mesh(kind, (self.world_size // size, size), mesh_dim_names=names)
            self._copies, self._group = map(grid.get_group, names)
        for unit in (*self.module.model.layers, self.module):
            self.receive(unit)
            for mixture in unit.modules() if size > 1 and unit is not self.module else ():
                if isinstance(mixture, MixtureOfExperts):
                    self._settle(mixture.experts)
            fully_shard(unit, mesh=mesh, ignored_params=self._resident)

    def _settle(self, experts: nn.Module) -> None:
        for parameter in experts.parameters():
            parameter.data = self._own_experts(parameter.data).clone()
            self._resident.add(parameter)
        experts.forward = functools.partial(exchanged, experts.forward, self._group)

    def _own_experts(self, whole: Tensor) -> Tensor:
        return whole.chunk(self._group_size)[self._group.rank()]

    def is_waiting(self, tensor: Tensor) -> bool:
        return not (isinstance(tensor, DTensor) or tensor in self._resident)

    def configure_ddp(self) -> None:
        pass

    def start_optimizer(self) -> None:
        super().start_optimizer()
        self.optimizer.orthogonalise = _orthogonalise

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        own = self.held(parameter, key)
        if isinstance(own, DTensor):
            return own.full_tensor()
        parts = [torch.empty_like(own) for _ in range(self._group_size)]
        dist.all_gather(parts, own, self._group)
        return torch.cat(parts)

    def scatter(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        own = self.held(parameter, key)
        share = _share_of(whole, own) if isinstance(own, DTensor) else self._own_experts(whole)
        local(own).copy_(share)

    def total_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        sharded = [local(cast(Tensor, p.grad)) for p in parameters if p not in self._resident]
        resident = [cast(Tensor, p.grad) for p in parameters if p in self._resident]
        for grad in resident:  # FSDP has averaged the others over the devices
            dist.all_reduce(grad.div_(self.world_size), group=self._copies)
        own, experts = (
            nn.utils.get_total_norm(x).to(self.root_device) for x in (sharded, resident)
        )
        square = own**2 + experts**2 * self._group_size / self.world_size
        return self.reduce(square, reduce_op="sum").sqrt()


def exchanged(compute: Callable[..., Tensor], group: Any, x: Tensor, counts: Tensor) -> Tensor:
    """`compute(x, counts)` for rows sorted by expert, where each device has a run of experts."""
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    by_sender = arriving.view(group.size(), -1)
    sent, received = counts.view_as(by_sender).sum(1).tolist(), by_sender.sum(1).tolist()
    x = all_to_all_single_autograd(x, received, sent, group)
    expert = torch.arange(len(counts), device=x.device) % by_sender.shape[1]
    order = expert.repeat_interleave(arriving, output_size=len(x)).argsort(stable=True)
    out = compute(x.index_select(0, order), by_sender.sum(0))
    return all_to_all_single_autograd(out.index_select(0, order.argsort()), sent, received, group)


def _share_of(whole: Tensor, like: DTensor) -> Tensor:
    mesh, placements = like.device_mesh, like.placements
    return distribute_tensor(whole.to(like.device), mesh, placements, src_data_rank=None).to_local()


def _orthogonalise(directions: list[Tensor]) -> None:
    for direction in directions:
        if isinstance(direction, DTensor) and direction.ndim == 2:
            orthogonalise([whole := direction.full_tensor()])
            local(direction).copy_(_share_of(whole, direction))
        elif local(direction).numel():  # a share of a stack is whole matrices
            orthogonalise([local(direction)])
