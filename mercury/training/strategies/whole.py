"""What training asks of a strategy, as answered where a device holds every weight whole.

The sharded strategies override a few of these methods. Through them, every strategy reads and
writes the checkpoint that one process would, so any can resume any other's run.
"""

import signal
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from mercury.training import cluster
from mercury.training.optimizer import MuonAdamW, local

if TYPE_CHECKING:
    from mercury.training.module import DiffusionModule


class Holding(Strategy):
    """Every rank must make the same calls. `key` names a state of the optimizer."""

    shards = False
    grad_norm = 0.0  # of the latest step, before clipping; if not finite, it changed nothing

    @property
    def module(self) -> "DiffusionModule":
        return cast("DiffusionModule", self.lightning_module)

    @property
    def optimizer(self) -> MuonAdamW:
        return cast(MuonAdamW, self.optimizers[0])

    def held(self, parameter: Tensor, key: str | None) -> Tensor:
        return parameter.detach() if key is None else self.optimizer.state[parameter][key]

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        return self.held(parameter, key)

    def scatter(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        self.held(parameter, key).copy_(whole)

    def total_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        return nn.utils.get_total_norm([one.grad for one in parameters if one.grad is not None])

    def take_step(self) -> float:
        parameters = [one for one in self.module.parameters() if one.grad is not None]
        norm = self.total_norm(parameters)
        if norm.isfinite():
            if limit := self.optimizer.config.clip_norm:
                grads = [local(cast(Tensor, one.grad)) for one in parameters]
                torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp(max=1))
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    # Lightning's side.

    def setup_optimizers(self, trainer: lightning.Trainer) -> None:
        super().setup_optimizers(trainer)
        self.start_optimizer()

    def start_optimizer(self) -> None:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                self.optimizer.start_state(parameter, group)

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        return self.module.training_step(*arguments, **options)  # which calls the wrapper itself

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        loss = closure()
        self.grad_norm = self.take_step()
        return loss

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)

    # `snapshot` saves and restores the tensors.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        return {}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        pass

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pass


class Alone(Holding, SingleDeviceStrategy):
    pass


class Replicated(Holding, DDPStrategy):
    """DDP. Only rank 0 comes with weights, so that a node's memory holds one copy at the start."""

    def __init__(self) -> None:
        super().__init__(init_sync=False, gradient_as_bucket_view=True)

    def setup_distributed(self) -> None:
        # Python's own handler would not be heard while this waits for the other ranks.
        usual = signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGINT, usual if usual == signal.SIG_IGN else signal.SIG_DFL)
        try:
            cluster.meet(self)
            super().setup_distributed()
        finally:
            signal.signal(signal.SIGINT, usual)

    def model_to_device(self) -> None:
        self.receive(self.module)

    def receive(self, module: nn.Module, parameters: bool = True) -> None:
        """Move to the device whatever of `module` has not been sharded, with rank 0's values."""
        for tensor in (*(module.parameters() if parameters else ()), *module.buffers()):
            if self.is_waiting(tensor):
                tensor.data = tensor.data.to(self.root_device)
                dist.broadcast(tensor.data, 0)

    def is_waiting(self, tensor: Tensor) -> bool:
        return True

    def teardown(self) -> None:
        """The export is made from the checkpoint, so nothing needs moving to the host."""
