"""FSDP2, which shards each layer by itself, and expert parallelism on top of it.

Under FSDP a layer's weights travel to the tokens. For a wide layer of experts it is far cheaper
that the tokens travel. So with expert parallelism each device of a group keeps some of the experts
whole, and they never move. Any further groups hold replicas.
"""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from mercury.model.moe import MixtureOfExperts
from mercury.training.optimizer import local_shard, orthogonalise
from mercury.training.strategies.base import DDP


class FSDP(DDP):
    """Shards the weights, their gradients and the optimizer's state over all the devices."""

    is_sharded = True

    def __init__(self, expert_parallel: int) -> None:
        super().__init__()
        self._group_size = expert_parallel
        # These are the stacks of experts, of which this device keeps a part. FSDP ignores them.
        self._expert_parameters: set[Any] = set()

    def model_to_device(self) -> None:
        device_type = self.root_device.type
        mesh = init_device_mesh(device_type, (self.world_size,))
        if self._group_size > 1:
            shape = self.world_size // self._group_size, self._group_size
            grid = init_device_mesh(device_type, shape, mesh_dim_names=("replicas", "experts"))
            self._replica_group = grid.get_group("replicas")
            self._expert_group = grid.get_group("experts")
        # One layer at a time is whole on the device, so the model itself need not fit.
        for layer in self.backbone.layers:
            self.broadcast_module(layer)
            for module in layer.modules():
                if self._group_size > 1 and isinstance(module, MixtureOfExperts):
                    self._shard_experts(module.experts)
            fully_shard(layer, mesh=mesh, ignored_params=self._expert_parameters)
        self.broadcast_module(self.module)
        fully_shard(self.module, mesh=mesh, ignored_params=self._expert_parameters)

    def _shard_experts(self, experts: nn.Module) -> None:
        for parameter in experts.parameters():
            parameter.data = self._local_experts(parameter.data).clone()
            self._expert_parameters.add(parameter)
        exchange = TokenExchange(self._expert_group)
        experts.register_forward_pre_hook(exchange.dispatch)
        experts.register_forward_hook(exchange.combine)

    def _local_experts(self, stack: Tensor) -> Tensor:
        return stack.chunk(self._group_size)[self._expert_group.rank()]

    def is_shard(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor) or tensor in self._expert_parameters

    def configure_ddp(self) -> None:
        """Leave the module unwrapped, since FSDP reduces the gradients."""

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        tensor = self.tensor_of(parameter, key)
        if isinstance(tensor, DTensor):
            return tensor.full_tensor()
        shards = [torch.empty_like(tensor) for _ in range(self._group_size)]
        dist.all_gather(shards, tensor, self._expert_group)
        return torch.cat(shards)

    def scatter(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        tensor = self.tensor_of(parameter, key)
        if isinstance(tensor, DTensor):
            local_shard(tensor).copy_(_shard_like(whole, tensor))
        else:
            tensor.copy_(self._local_experts(whole))

    def orthogonalise(self, directions: list[Tensor]) -> None:
        for direction in directions:
            shard = local_shard(direction)
            if isinstance(direction, DTensor) and direction.ndim == 2:
                whole = direction.full_tensor()
                orthogonalise([whole])
                shard.copy_(_shard_like(whole, direction))
            elif shard.numel():  # A shard of a stack of experts is made of whole matrices.
                orthogonalise([shard])

    def total_grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        """Return the norm, after averaging the experts' gradients as FSDP has the others."""
        sharded_grads = []
        expert_grads = []
        for parameter in parameters:
            grad = cast(Tensor, parameter.grad)
            if parameter in self._expert_parameters:
                dist.all_reduce(grad.div_(self.world_size), group=self._replica_group)
                expert_grads.append(grad)
            else:
                sharded_grads.append(local_shard(grad))
        sharded_norm = nn.utils.get_total_norm(sharded_grads).to(self.root_device)
        expert_norm = nn.utils.get_total_norm(expert_grads).to(self.root_device)
        # Each replica of an expert has the same gradient, which must count once.
        square = sharded_norm**2 + expert_norm**2 * self._group_size / self.world_size
        return self.all_reduce(square).sqrt()


class TokenExchange:
    """Two hooks around a stack of experts, which send tokens to their experts' devices and back.

    The stack is called with `tokens` [N, width] that are sorted by expert, and with `counts`
    [experts], the number of tokens for each. Each device of `group` has a run of the experts.
    """

    def __init__(self, group: Any) -> None:
        self._group = group

    def dispatch(self, experts: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """All-to-all: return the tokens and the counts for the experts of this device."""
        tokens, counts = inputs
        incoming = torch.empty_like(counts)
        dist.all_to_all_single(incoming, counts, group=self._group)
        by_sender = incoming.view(self._group.size(), -1)  # [devices, local experts]
        self._num_sent = counts.view_as(by_sender).sum(1).tolist()
        self._num_received = by_sender.sum(1).tolist()
        tokens = all_to_all_single_autograd(tokens, self._num_received, self._num_sent, self._group)
        # The tokens arrive sorted by sender, and must be sorted by expert.
        expert = torch.arange(len(counts), device=tokens.device) % by_sender.shape[1]
        expert = expert.repeat_interleave(incoming, output_size=len(tokens))
        self._order = expert.argsort(stable=True)
        return tokens.index_select(0, self._order), by_sender.sum(0)

    def combine(self, experts: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """All-to-all: return the experts' outputs for the tokens that this device sent."""
        output = output.index_select(0, self._order.argsort())
        return all_to_all_single_autograd(output, self._num_sent, self._num_received, self._group)


def _shard_like(whole: Tensor, like: DTensor) -> Tensor:
    """Return this device's shard of `whole`, which every rank has, without communicating."""
    whole = whole.to(like.device)
    sharded = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return sharded.to_local()
