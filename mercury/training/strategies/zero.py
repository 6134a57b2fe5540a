"""DeepSpeed's ZeRO, stages 1 to 3.

Lightning's own strategy refuses CPUs, and its checkpoints fit one count of devices only. This one
drives the engine directly. The engine holds float32, and bf16-mixed is the module's autocast:
DeepSpeed's bfloat16 would round the noise levels and the router too.
"""

import contextlib
import logging
import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mercury.errors import MercuryError
from mercury.training.optimizer import orthogonalise
from mercury.training.periodic import ends_step
from mercury.training.strategies.whole import Replicated

_DIRECTION = "direction"  # scratch among Muon's state, through which ZeRO gathers each matrix


class Zero(Replicated):
    shards = True

    def __init__(self, stage: int, device_type: str) -> None:
        super().__init__()
        self._stage, self._deepspeed = stage, _import_deepspeed(device_type)

    def setup_distributed(self) -> None:
        super().setup_distributed()
        ranks = {"RANK": self.global_rank, "LOCAL_RANK": self.local_rank}
        os.environ.update({k: str(v) for k, v in {**ranks, "WORLD_SIZE": self.world_size}.items()})
        self._deepspeed.init_distributed(self.process_group_backend, dist_init_required=False)

    def model_to_device(self) -> None:
        self.receive(self.module, parameters=self._stage < 3)
        if self._stage == 3:  # it takes rank 0's parameters one by one, so the model need not fit
            self._deepspeed.zero.Init(self.module, dtype=torch.float32)
            # The loss uses the head after the backbone has returned.
            self._deepspeed.zero.register_external_parameter(
                self.module, self.module.model.head.weight
            )

    def configure_ddp(self) -> None:
        pass

    def start_optimizer(self) -> None:
        optimizer, module = self.optimizer, self.module
        groups = optimizer.param_groups
        self._matrices = [one for group in groups if group["muon"] for one in group["params"]]
        size = sum(getattr(one, "ds_numel", one.numel()) for one in module.parameters())
        zero = {
            "stage": self._stage,
            "sub_group_size": 2**62,  # one flat tensor for each group
            "reduce_bucket_size": min(size, 2**27),
            "stage3_param_persistence_threshold": 0,
        }
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": module.trainer.accumulate_grad_batches,
            "gradient_clipping": optimizer.config.clip_norm or 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero,
        }
        self._engine, wrapper, *_ = self._deepspeed.initialize(
            model=module, optimizer=optimizer, config=config, dist_init_required=False
        )
        self.model = self._engine
        if self._stage == 3:
            flats = wrapper.fp32_partitioned_groups_flat
        else:
            flats = wrapper.single_partition_of_fp32_groups
        for flat, group in zip(flats, groups, strict=True):
            optimizer.start_state(flat, group)
            if group["muon"]:
                self._scratch = optimizer.state[flat][_DIRECTION] = torch.zeros_like(flat)
        if self._stage < 3:  # else there is no reading or restoring the state before a step
            wrapper._lazy_init_hp_params_optimizer_state()
        optimizer.orthogonalise = self._orthogonalise

    def gather(self, parameter: Tensor, key: str | None = None) -> Tensor:
        if key is not None:
            return self._deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
        with self._deepspeed.zero.GatheredParameters(parameter):
            return parameter.detach().clone()

    def scatter(self, parameter: Any, key: str, whole: Tensor) -> None:
        if self._stage < 3:
            self._deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)
            return
        size = parameter.ds_tensor.numel()  # the last shares are padded
        own = whole.flatten()[size * self.global_rank :][:size]
        own = F.pad(own, (0, size - len(own)))
        self._deepspeed.utils.safe_set_local_optimizer_state(parameter, own, key)

    def _orthogonalise(self, directions: list[Tensor]) -> None:
        (flat,) = directions
        self._scratch.copy_(flat)
        for parameter in self._matrices:
            orthogonalise([whole := self.gather(parameter, _DIRECTION)])
            self.scatter(parameter, _DIRECTION, whole)
        flat.copy_(self._scratch)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._engine.set_gradient_accumulation_boundary(ends_step(self.module.trainer, batch_idx))

    def block_backward_sync(self) -> Any:
        return contextlib.nullcontext()  # the engine knows when to reduce

    def backward(self, closure_loss: Tensor, *_: Any, **__: Any) -> Tensor:
        self._engine.backward(closure_loss, scale_wrt_gas=False)
        return closure_loss

    def take_step(self) -> float:
        self._engine.step()
        return (
            float(self._engine.get_global_grad_norm())
            if self._engine.was_step_applied()
            else math.nan
        )


def _import_deepspeed(device_type: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device_type
    try:
        import deepspeed
    except ImportError as error:
        raise MercuryError(
            "trainer=deepspeed needs its extra: pip install '.[deepspeed]'"
        ) from error
    deepspeed.utils.logger.setLevel(logging.ERROR)
    if device_type == "cpu":  # an optional collective that takes minutes to compile
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
