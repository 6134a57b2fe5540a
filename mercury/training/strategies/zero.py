"""DeepSpeed's ZeRO, stages 1 to 3.

Lightning's own strategy refuses CPUs, and its checkpoints fit one count of devices only. This one
drives DeepSpeed's engine directly. That holds float32, and bf16-mixed is the module's autocast,
because DeepSpeed's bfloat16 would round the noise levels and the router too.
"""

import contextlib
import datetime
import logging
import math
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mercury.errors import MercuryError
from mercury.training.optimizer import orthogonalise
from mercury.training.steps import ends_step
from mercury.training.strategies.base import DDP, ReadRows, largest_first

# This is a scratch tensor among Muon's state, through which ZeRO gathers each matrix's direction.
_DIRECTION = "direction"
_MAX_BUCKET_SIZE = 2**27


class ZeRO(DDP):
    """Shards the optimizer's state, from stage 2 the gradients, and in stage 3 the weights too."""

    def __init__(self, timeout: datetime.timedelta, stage: int, device_type: str) -> None:
        super().__init__(timeout)
        self._stage = stage
        self._deepspeed = _import_deepspeed(device_type)

    def setup_distributed(self) -> None:
        super().setup_distributed()
        os.environ["RANK"] = str(self.global_rank)
        os.environ["LOCAL_RANK"] = str(self.local_rank)
        os.environ["WORLD_SIZE"] = str(self.world_size)
        self._deepspeed.init_distributed(self.process_group_backend, dist_init_required=False)
        # DeepSpeed would reduce on a copy of this group, which NCCL gives a timeout of 10 minutes.
        self._deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD

    def place_model(self) -> None:
        if self._stage < 3:
            super().place_model()
            return
        # One layer at a time is whole on the device, so the model itself need not fit.
        for index, layer in enumerate(self.backbone.layers):
            self.restore_tensors(layer.to_empty(device=self.root_device), f"layers.{index}")
            self._deepspeed.zero.Init(layer, dtype=torch.float32)
        for name, module in self.modules_outside_layers():
            module.to_empty(device=self.root_device, recurse=False)
            self.restore_tensors(module, name, recurse=False)
        self._deepspeed.zero.Init(self.module, dtype=torch.float32)
        # The loss uses the head after the backbone has returned. A drafter's is its target's.
        if isinstance(head := self.backbone.head.weight, torch.nn.Parameter):
            self._deepspeed.zero.register_external_parameter(self.module, head)
        if self.backbone.config.self_conditioning:  # It uses the embedding between its passes.
            self._deepspeed.zero.register_external_parameter(self.module, self.backbone.embedding)

    def configure_ddp(self) -> None:
        """Leave the module unwrapped, since DeepSpeed's engine reduces the gradients."""

    def init_optimizer(self) -> None:
        """Start the engine, which replaces each group's parameters by one flat shard of them."""
        optimizer = self.optimizer
        groups = optimizer.param_groups
        self._muon_matrices = [x for group in groups if group["muon"] for x in group["params"]]
        self._engine, zero_optimizer, *_ = self._deepspeed.initialize(
            model=self.module,
            optimizer=optimizer,
            config=self._engine_config(),
            dist_init_required=False,
        )
        self.model = self._engine
        if self._stage == 3:
            flat_shards = zero_optimizer.fp32_partitioned_groups_flat
        else:
            flat_shards = zero_optimizer.single_partition_of_fp32_groups
        for shard, group in zip(flat_shards, groups, strict=True):
            optimizer.init_state(shard, group)
            if group["muon"]:
                self._scratch = optimizer.state[shard][_DIRECTION] = torch.zeros_like(shard)
        if self._stage < 3:  # Without this, the state cannot be read or restored before a step.
            zero_optimizer._lazy_init_hp_params_optimizer_state()

    def _engine_config(self) -> dict[str, Any]:
        num_parameters = sum(getattr(x, "ds_numel", x.numel()) for x in self.module.parameters())
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.module.trainer.accumulate_grad_batches,
            "gradient_clipping": self.optimizer.config.clip_norm or 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": self._stage,
                "sub_group_size": 2**62,  # With no limit, each group is one flat tensor.
                "reduce_bucket_size": min(num_parameters, _MAX_BUCKET_SIZE),
                "stage3_param_persistence_threshold": 0,
            },
        }

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        if not isinstance(parameter, torch.nn.Parameter):  # Every rank has the buffers.
            return parameter
        if key is not None:
            return self._deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
        with self._deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()

    def restore(self, parameter: Tensor, key: str | None, read: ReadRows) -> None:
        if key is None:  # Stage 3 partitions a parameter only once it has its values.
            super().restore(parameter, key, read)
            return
        whole = self._empty_whole(parameter)
        self.fill_from_rank_zero(whole, read)
        self._scatter(parameter, key, whole)

    def _empty_whole(self, parameter: Tensor) -> Tensor:
        return torch.empty(getattr(parameter, "ds_shape", parameter.shape), device=self.root_device)

    def _scatter(self, parameter: Any, key: str, whole: Tensor) -> None:
        """Set the parameter's state from `whole`, of which each rank keeps its shard."""
        if self._stage < 3:
            self._deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)
            return
        size = parameter.ds_tensor.numel()
        shard = whole.flatten()[size * self.global_rank :][:size]
        shard = F.pad(shard, (0, size - len(shard)))  # The last ranks' shards may be short.
        self._deepspeed.utils.safe_set_local_optimizer_state(parameter, shard, key)

    def orthogonalise(self, directions: list[Tensor]) -> None:
        """Gather each matrix out of the flat shards for its owner, and scatter the update back."""
        (flat_shard,) = directions
        self._scratch.copy_(flat_shard)
        matrices = largest_first(self._muon_matrices)
        for first in range(0, len(matrices), self.world_size):
            turn = list(enumerate(matrices[first : first + self.world_size]))
            own = []
            for owner, parameter in turn:
                whole = self.gather(parameter, _DIRECTION)
                if owner == self.global_rank:
                    own.append(whole)
            orthogonalise(own)
            for owner, parameter in turn:
                whole = own[0] if owner == self.global_rank else self._empty_whole(parameter)
                dist.broadcast(whole, owner)
                self._scatter(parameter, _DIRECTION, whole)
        flat_shard.copy_(self._scratch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._engine.set_gradient_accumulation_boundary(ends_step(self.module.trainer, batch_idx))

    def block_backward_sync(self) -> Any:
        return contextlib.nullcontext()  # The engine knows when to reduce.

    def backward(self, closure_loss: Tensor, *_: Any, **__: Any) -> Tensor:
        self._engine.backward(closure_loss, scale_wrt_gas=False)
        return closure_loss

    def clip_and_step(self) -> float:
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        return float(self._engine.get_global_grad_norm())


def _import_deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    try:
        import deepspeed
    except ImportError as error:
        raise MercuryError(
            "trainer=deepspeed needs its extra: pip install '.[deepspeed]'"
        ) from error
    deepspeed.utils.logger.setLevel(logging.ERROR)
    if device_type == "cpu":  # This optional collective takes minutes to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
