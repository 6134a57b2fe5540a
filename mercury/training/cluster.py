"""Who starts a run's processes, and how they find each other.

Lightning starts those of a machine, unless Slurm, torchrun or submitit has started them already.
"""

import dataclasses
import datetime
import os
import socket
import sys

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from mercury.errors import MercuryError
from mercury.model.devices import choose_device
from mercury.training.config import RunConfig

_LOOPBACK = "127.0.0.1"
_PATIENCE = datetime.timedelta(minutes=30)  # as Lightning has across machines
_CPU_PROCESSES = 2  # for `trainer.devices=null`: the fewest that try a strategy out


def placed(config: RunConfig) -> RunConfig:
    """`config` with its count of devices, if the machine and the launcher can give them."""
    device, trainer, started = choose_device(config.device), config.trainer, _started()
    first = device.index or 0
    found = torch.cuda.device_count() - first if device.type == "cuda" else _CPU_PROCESSES
    count = trainer.devices or (max(started // trainer.num_nodes, 1) if started else found)
    trainer = dataclasses.replace(trainer, devices=count)
    if started and started != trainer.world_size:
        raise MercuryError(
            f"the launcher started {started} processes, and trainer.devices x trainer.num_nodes"
            f" is {trainer.world_size}; it must start one for each device"
        )
    known = all(name in os.environ for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK"))
    if trainer.num_nodes > 1 and not (started or known):
        raise MercuryError(
            "trainer.num_nodes needs Slurm, torchrun, or MASTER_ADDR, MASTER_PORT and NODE_RANK"
        )
    if first and trainer.strategy == "deepspeed":
        raise MercuryError("trainer=deepspeed starts at the first GPU; set CUDA_VISIBLE_DEVICES")
    if device.type == "cuda":
        choose_device(f"cuda:{first + count - 1}")
        if trainer.precision == "bf16-mixed" and torch.cuda.get_device_capability(first) < (8, 0):
            raise MercuryError("trainer.precision=bf16-mixed needs an Ampere GPU or a later one")
    return dataclasses.replace(config, trainer=trainer)


def environment() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if _is_submitit_local():
        port = 20_000 + int(os.environ["SUBMITIT_LOCAL_JOB_ID"]) % 10_000  # jobs run side by side
        os.environ.update(MASTER_PORT=str(port), LOCAL_RANK=os.environ["SUBMITIT_LOCAL_LOCALID"])
    elif _is_slurm():
        return SLURMEnvironment(auto_requeue=False)  # `Saving` saves between steps instead
    return LightningEnvironment()


def meet(strategy: DDPStrategy) -> None:
    """Join the processes of one machine over loopback. PyTorch would listen on every interface."""
    place = strategy.cluster_environment
    assert place is not None
    if (
        dist.is_initialized()
        or strategy.num_nodes > 1
        or isinstance(place, TorchElasticEnvironment)
    ):
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    rank, size, port = strategy.global_rank, strategy.world_size, place.main_port
    listener = socket.create_server((_LOOPBACK, port)).detach() if rank == 0 else None
    store = dist.TCPStore(_LOOPBACK, port, size, rank == 0, _PATIENCE, master_listen_fd=listener)
    device = strategy.root_device
    backend, index = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE, device_id=index
    )


def _is_submitit_local() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "local"


def _is_slurm() -> bool:
    """A script's lone task starts the ranks itself, as outside Slurm."""
    lone = os.environ.get("SLURM_NTASKS") == "1" and "SUBMITIT_EXECUTOR" not in os.environ
    return not lone and SLURMEnvironment.detect()


def _started() -> int | None:
    """How many processes a launcher has started."""
    if TorchElasticEnvironment.detect():
        return int(os.environ["WORLD_SIZE"])
    if _is_submitit_local():
        return int(os.environ["SUBMITIT_LOCAL_NTASKS"])
    return int(os.environ["SLURM_NTASKS"]) if _is_slurm() else None
