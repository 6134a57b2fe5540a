"""What training asks of a strategy, and the two strategies that keep every weight whole.

A model arrives on the meta device. A strategy allocates what this rank keeps, and fills it through
`restore`. The sharded strategies override a few methods, and every strategy can read what any other
has written.
"""

import datetime
import functools
import signal
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from mercury.model.transformer import Transformer
from mercury.model.weights import ALL_ROWS, ReadWeights, RowShard, share_of_rows
from mercury.training import cluster
from mercury.training.optimizer import MuonAdamW, local_shard, orthogonalise

Value = TypeVar("Value")
ReadRows = Callable[[slice], Tensor]  # returns those rows of one tensor


class TrainingStrategy(Strategy):
    """The base of Mercury's strategies. Every rank must make the same calls in the same order.

    A `key` names one tensor of a parameter's optimizer state, and None means the parameter itself.
    """

    # This is the latest step's norm, before clipping. If it is not finite, the step was skipped.
    grad_norm = 0.0
    read_weights: ReadWeights  # This gives the model's first values, and is set before the fit.

    @property
    def module(self) -> lightning.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def backbone(self) -> Transformer:
        return cast(Transformer, self.module.model)

    @property
    def optimizer(self) -> MuonAdamW:
        return cast(MuonAdamW, self.optimizers[0])

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all ranks."""
        return tensor

    def values_of_all_ranks(self, value: Value) -> list[Value]:
        """Return each rank's `value`, in the order of the ranks."""
        return [value]

    def own_share(self, items: list[Value]) -> list[Value]:
        """Return this rank's share of `items`, which every rank has."""
        trainer = self.module.trainer
        return items[trainer.global_rank :: trainer.world_size]

    def tensor_of(self, parameter: Tensor, key: str | None) -> Tensor:
        """Return the parameter or its state, in the form in which this rank holds it."""
        return parameter.detach() if key is None else self.optimizer.state[parameter][key]

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        """Return the whole of the parameter or of its state."""
        return self.tensor_of(parameter, key)

    def restore(self, parameter: Tensor, key: str | None, read: ReadRows) -> None:
        """Set a buffer, a parameter or its state. Each rank reads no more than it needs."""
        self.tensor_of(parameter, key).copy_(read(ALL_ROWS))

    def restore_tensors(self, module: nn.Module, prefix: str = "", recurse: bool = True) -> None:
        """Give its first values to the part of the model whose names begin with `prefix`."""
        for tensors in module.named_parameters, module.named_buffers:
            for name, tensor in tensors(prefix, recurse):
                self.restore(tensor, None, functools.partial(self.read_weights, name))

    def modules_outside_layers(self) -> list[tuple[str, nn.Module]]:
        return [item for item in self.backbone.named_modules() if not item[0].startswith("layers")]

    def place_model(self) -> None:
        """Allocate what this rank keeps of the model, and fill it."""
        self.restore_tensors(self.backbone.to_empty(device=self.root_device))

    def orthogonalise(self, directions: list[Tensor]) -> None:
        """Turn `directions` into Muon's updates in place, which needs each matrix whole."""
        orthogonalise(directions)

    def total_grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        return nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])

    def init_optimizer(self) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                self.optimizer.init_state(parameter, group)

    def clip_and_step(self) -> float:
        """Clip the gradient, and step if it is finite. Return its norm before clipping."""
        parameters = [x for x in self.module.parameters() if x.grad is not None]
        norm = self.total_grad_norm(parameters)
        if norm.isfinite():
            if limit := self.optimizer.config.clip_norm:
                grads = [local_shard(cast(Tensor, x.grad)) for x in parameters]
                torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp(max=1))
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    # Lightning calls the methods below.

    def model_to_device(self) -> None:
        if self.module.balancer is not None:
            cast(nn.Module, self.module.balancer).to(self.root_device)
        self.place_model()
        del self.read_weights  # It may keep files open, or values in memory.

    def setup_optimizers(self, trainer: lightning.Trainer) -> None:
        super().setup_optimizers(trainer)
        self.init_optimizer()

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        # Lightning would call this through DDP's wrapper, which the module calls by itself.
        return self.module.training_step(*arguments, **options)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        loss = closure()
        self.grad_norm = self.clip_and_step()
        return loss

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)

    # These five do nothing, because `checkpointing` saves and restores the run.

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        pass

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        return {}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        pass

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pass


class SingleDevice(TrainingStrategy, SingleDeviceStrategy):
    """Trains in one process, on one device."""


class DDP(TrainingStrategy, DDPStrategy):
    """Keeps a copy of the model on each device, and averages their gradients."""

    def __init__(self, timeout: datetime.timedelta) -> None:
        super().__init__(timeout=timeout, init_sync=False, gradient_as_bucket_view=True)
        self.timeout = timeout

    def setup_distributed(self) -> None:
        # Python's handler for Ctrl-C would not run while this waits for the other ranks.
        previous = signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGINT, previous if previous == signal.SIG_IGN else signal.SIG_DFL)
        try:
            cluster.rendezvous(self, self.timeout)
            super().setup_distributed()
        finally:
            signal.signal(signal.SIGINT, previous)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        total = tensor.detach().clone()
        dist.all_reduce(total)  # Lightning's `reduce` would add a barrier.
        return total

    def values_of_all_ranks(self, value: Value) -> list[Value]:
        values = [value] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def restore(self, parameter: Tensor, key: str | None, read: ReadRows) -> None:
        self.fill_from_rank_zero(self.tensor_of(parameter, key), read)

    def fill_from_rank_zero(self, whole: Tensor, read: ReadRows) -> None:
        """Fill a tensor that every rank has whole, reading it from the disk only once."""
        if self.is_global_zero:
            whole.copy_(read(ALL_ROWS))
        dist.broadcast(whole, 0)

    def share_to_write(self, parameter: Tensor, key: str | None) -> RowShard:
        """Return the rows that this rank stores in a checkpoint. They may be training's own."""
        whole = self.gather(parameter, key)
        rows = share_of_rows(len(whole), self.global_rank, self.world_size)
        return RowShard(whole.shape, rows.start, whole[rows])

    def orthogonalise(self, directions: list[Tensor]) -> None:
        orthogonalise_replicas(directions, dist.group.WORLD)

    def teardown(self) -> None:
        """Leave the model on its device, since the export is made from the checkpoint."""


def largest_first(tensors: list[Tensor]) -> list[Tensor]:
    """Return `tensors` in an order in which dealing them out gives each rank about equal work."""
    return sorted(tensors, key=lambda tensor: -getattr(tensor, "ds_numel", tensor.numel()))


def orthogonalise_replicas(directions: list[Tensor], group: Any) -> None:
    """Orthogonalise what all ranks of `group` hold alike. Each tensor has one owner among them."""
    directions = largest_first(directions)
    orthogonalise(directions[group.rank() :: group.size()])
    for index, direction in enumerate(directions):
        dist.broadcast(direction, group=group, group_src=index % group.size())
