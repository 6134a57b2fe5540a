"""FSDP2, which shards each layer by itself, and expert parallelism on top of it.

Under FSDP a layer's weights travel to the tokens. For a wide layer of experts it is far cheaper
that the tokens travel. So with expert parallelism each device of a group keeps some of the experts
whole, and they never move. Any further groups hold replicas.
"""

import datetime
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from mercury.model.moe import Experts, Router
from mercury.model.weights import RowShard, share_of_rows
from mercury.training.optimizer import local_shard, orthogonalise
from mercury.training.strategies.base import DDP, ReadRows, largest_first, orthogonalise_replicas

# Layers are gathered in bfloat16, so autocast makes no copy of them for autograd to keep.
_BFLOAT16_LAYERS = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


class FSDP(DDP):
    """Shards the weights, their gradients and the optimizer's state over all the devices."""

    def __init__(self, timeout: datetime.timedelta, expert_parallel: int, is_mixed: bool) -> None:
        super().__init__(timeout)
        self._group_size = expert_parallel
        self._is_mixed = is_mixed
        # These are the stacks of experts, of which this device keeps a part. FSDP ignores them.
        self._expert_parameters: set[Any] = set()

    def place_model(self) -> None:
        device = self.root_device
        mesh = init_device_mesh(device.type, (self.world_size,))
        if self._group_size > 1:
            self._make_expert_groups()
        policy = _BFLOAT16_LAYERS if self._is_mixed else MixedPrecisionPolicy()
        # Only one layer is whole at a time, without values, and without other devices' experts.
        for layer in self.backbone.layers:
            stacks = [x for x in layer.modules() if isinstance(x, Experts) and self._group_size > 1]
            for experts in stacks:
                self._keep_own_experts(experts)
            layer.to_empty(device=device)
            self._expert_parameters.update(x for experts in stacks for x in experts.parameters())
            for module in layer.modules():
                if isinstance(module, Router) and self._is_mixed:
                    fully_shard(module, mesh=mesh)  # A router works in float32.
            fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params=self._expert_parameters)
        for _, module in self.modules_outside_layers():
            module.to_empty(device=device, recurse=False)
        fully_shard(self.module, mesh=mesh, ignored_params=self._expert_parameters)
        self.restore_tensors(self.backbone)

    def _make_expert_groups(self) -> None:
        # A device mesh would give these groups the back end's default timeout.
        grid = torch.arange(self.world_size).view(-1, self._group_size)
        self._expert_group, _ = dist.new_subgroups_by_enumeration(grid.tolist(), self.timeout)
        self._replica_group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist(), self.timeout)

    def _keep_own_experts(self, experts: Experts) -> None:
        for parameter in experts.parameters():
            parameter.data = parameter.data[: len(parameter) // self._group_size]
        exchange = TokenExchange(self._expert_group)
        experts.register_forward_pre_hook(exchange.dispatch)
        experts.register_forward_hook(exchange.combine)

    def configure_ddp(self) -> None:
        """Leave the module unwrapped, since FSDP reduces the gradients."""

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        tensor = self.tensor_of(parameter, key)
        if isinstance(tensor, DTensor):
            return tensor.full_tensor()
        if parameter not in self._expert_parameters:
            return tensor
        whole = tensor.new_empty(len(tensor) * self._group_size, *tensor.shape[1:])
        dist.all_gather(list(whole.chunk(self._group_size)), tensor, self._expert_group)
        return whole

    def _held(self, parameter: Tensor, key: str | None) -> RowShard | None:
        """Return the rows that this rank holds, or None for a buffer, which every rank has."""
        tensor = self.tensor_of(parameter, key)
        if isinstance(tensor, DTensor):
            rows = share_of_rows(len(tensor), self.global_rank, self.world_size)
            return RowShard(tensor.shape, rows.start, local_shard(tensor))
        if parameter not in self._expert_parameters:
            return None
        shape = torch.Size([len(tensor) * self._group_size, *tensor.shape[1:]])
        return RowShard(shape, len(tensor) * self._expert_group.rank(), tensor)

    def restore(self, parameter: Tensor, key: str | None, read: ReadRows) -> None:
        held = self._held(parameter, key)
        if held is None:
            super().restore(parameter, key, read)
        else:
            held.values.copy_(read(slice(held.first_row, held.first_row + len(held.values))))

    def share_to_write(self, parameter: Tensor, key: str | None) -> RowShard:
        held = self._held(parameter, key)
        if held is None:
            return super().share_to_write(parameter, key)
        if parameter not in self._expert_parameters:
            return held
        replicas = self._replica_group
        rows = share_of_rows(len(held.values), replicas.rank(), replicas.size())
        return RowShard(held.shape, held.first_row + rows.start, held.values[rows])

    def orthogonalise(self, directions: list[Tensor]) -> None:
        sharded = [x for x in directions if isinstance(x, DTensor)]
        # A shard of a stack of experts is made of whole matrices.
        orthogonalise([local_shard(x) for x in sharded if x.ndim == 3])
        if own_experts := [x for x in directions if not isinstance(x, DTensor)]:
            orthogonalise_replicas(own_experts, self._replica_group)
        matrices = largest_first([x for x in sharded if x.ndim == 2])
        for first in range(0, len(matrices), self.world_size):
            self._orthogonalise_on_owners(matrices[first : first + self.world_size])

    def _orthogonalise_on_owners(self, matrices: list[Tensor]) -> None:
        """Send the shards of the i-th matrix to rank i, which orthogonalises it and returns it."""
        ranks = range(self.world_size)
        shards = [local_shard(matrix) for matrix in matrices]
        sent = [shard.numel() for shard in shards] + [0] * (len(ranks) - len(shards))
        rows, columns = (
            matrices[self.global_rank].shape if self.global_rank < len(shards) else (0, 0)
        )
        shares = (share_of_rows(rows, rank, len(ranks)) for rank in ranks)
        received = [(share.stop - share.start) * columns for share in shares]
        flat_shards = torch.cat([shard.flatten() for shard in shards])
        whole = flat_shards.new_empty(rows * columns)
        dist.all_to_all_single(whole, flat_shards, received, sent)
        if rows:
            orthogonalise([whole.view(rows, columns)])
        dist.all_to_all_single(flat_shards, whole, sent, received)
        for shard, update in zip(shards, flat_shards.split(sent), strict=False):
            shard.copy_(update.view_as(shard))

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
        if torch.is_autocast_enabled(tokens.device.type):  # The experts would round them anyway.
            tokens = tokens.to(torch.get_autocast_dtype(tokens.device.type))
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
