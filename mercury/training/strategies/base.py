"""What training asks of a strategy, and the two strategies that keep every weight whole.

The sharded strategies override a few of these methods. Through `gather` and `scatter`, every
strategy reads and writes the checkpoint that one process would.
"""

import signal
from collections.abc import Callable, Mapping
from typing import Any, cast

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from mercury.model.transformer import Transformer
from mercury.training import cluster
from mercury.training.optimizer import MuonAdamW, local_shard, orthogonalise


class TrainingStrategy(Strategy):
    """The base of Mercury's strategies. Every rank must make the same calls in the same order.

    A `key` names one tensor of a parameter's optimizer state, and None means the parameter itself.
    """

    is_sharded = False
    # This is the latest step's norm, before clipping. If it is not finite, the step was skipped.
    grad_norm = 0.0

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
        return self.reduce(tensor, reduce_op="sum")

    def tensor_of(self, parameter: Tensor, key: str | None) -> Tensor:
        """Return the parameter or its state, in the form in which this rank holds it."""
        return parameter.detach() if key is None else self.optimizer.state[parameter][key]

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        """Return the whole of the parameter or of its state."""
        return self.tensor_of(parameter, key)

    def scatter(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        """Set the parameter's state from `whole`, of which each rank keeps its shard."""
        self.tensor_of(parameter, key).copy_(whole)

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

    # These four do nothing, because `checkpointing.state` saves and restores the tensors.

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
    """Keeps a copy of the model on each device, and averages their gradients.

    Only rank 0 comes with weights, so that a node's memory holds one copy at the start.
    """

    def __init__(self) -> None:
        super().__init__(init_sync=False, gradient_as_bucket_view=True)

    def setup_distributed(self) -> None:
        # Python's handler for Ctrl-C would not run while this waits for the other ranks.
        previous = signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGINT, previous if previous == signal.SIG_IGN else signal.SIG_DFL)
        try:
            cluster.rendezvous(self)
            super().setup_distributed()
        finally:
            signal.signal(signal.SIGINT, previous)

    def model_to_device(self) -> None:
        self.broadcast_module(self.module)

    def broadcast_module(self, module: nn.Module, with_parameters: bool = True) -> None:
        """Move `module`'s tensors to the device with rank 0's values, unless they are sharded."""
        parameters = list(module.parameters()) if with_parameters else []
        for tensor in (*parameters, *module.buffers()):
            if not self.is_shard(tensor):
                tensor.data = tensor.data.to(self.root_device)
                dist.broadcast(tensor.data, 0)

    def is_shard(self, tensor: Tensor) -> bool:
        return False

    def teardown(self) -> None:
        """Leave the model on its device, since the export is made from the checkpoint."""
