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
_TIMEOUT = datetime.timedelta(minutes=30)  # This is what Lightning allows across machines.
_DEFAULT_CPU_PROCESSES = 2  # This is the fewest with which a strategy can be tried out.
_MIN_BF16_CAPABILITY = (8, 0)


def resolve_devices(config: RunConfig) -> RunConfig:
    """Return `config` with a number for `trainer.devices`, if the machine has that many."""
    device = choose_device(config.device)
    first = device.index or 0
    num_launched = _num_launched_processes()
    if config.trainer.devices:
        count = config.trainer.devices
    elif num_launched:
        count = max(num_launched // config.trainer.num_nodes, 1)
    elif device.type == "cuda":
        count = torch.cuda.device_count() - first
    else:
        count = _DEFAULT_CPU_PROCESSES
    trainer = dataclasses.replace(config.trainer, devices=count)

    if num_launched and num_launched != trainer.world_size:
        raise MercuryError(
            f"the launcher started {num_launched} processes, and trainer.devices x"
            f" trainer.num_nodes is {trainer.world_size}; it must start one for each device"
        )
    has_address = all(name in os.environ for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK"))
    if trainer.num_nodes > 1 and not (num_launched or has_address):
        raise MercuryError(
            "trainer.num_nodes needs Slurm, torchrun, or MASTER_ADDR, MASTER_PORT and NODE_RANK"
        )
    if first and trainer.strategy == "deepspeed":
        raise MercuryError("trainer=deepspeed starts at the first GPU; set CUDA_VISIBLE_DEVICES")
    if device.type == "cuda":
        choose_device(f"cuda:{first + count - 1}")  # This refuses a GPU that does not exist.
        is_mixed = trainer.precision == "bf16-mixed"
        if is_mixed and torch.cuda.get_device_capability(first) < _MIN_BF16_CAPABILITY:
            raise MercuryError("trainer.precision=bf16-mixed needs an Ampere GPU or a later one")
    return dataclasses.replace(config, trainer=trainer)


def environment() -> ClusterEnvironment:
    """Return the object from which Lightning reads the ranks and the address of rank 0."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if _is_submitit_local():
        # A sweep's jobs run side by side, so each needs a different port.
        port = 20_000 + int(os.environ["SUBMITIT_LOCAL_JOB_ID"]) % 10_000
        os.environ.update(MASTER_PORT=str(port), LOCAL_RANK=os.environ["SUBMITIT_LOCAL_LOCALID"])
    elif _is_slurm():
        return SLURMEnvironment(auto_requeue=False)  # `Checkpointer` saves between steps instead.
    return LightningEnvironment()


def rendezvous(strategy: DDPStrategy) -> None:
    """Start the process group of a single machine over loopback.

    Left to itself, PyTorch would listen on every interface. Other cases are left to Lightning.
    """
    cluster = strategy.cluster_environment
    assert cluster is not None
    is_torchrun = isinstance(cluster, TorchElasticEnvironment)
    if dist.is_initialized() or strategy.num_nodes > 1 or is_torchrun:
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    rank = strategy.global_rank
    world_size = strategy.world_size
    port = cluster.main_port
    is_master = rank == 0
    listener = socket.create_server((_LOOPBACK, port)).detach() if is_master else None
    store = dist.TCPStore(
        _LOOPBACK, port, world_size, is_master, _TIMEOUT, master_listen_fd=listener
    )
    is_cuda = strategy.root_device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_cuda else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=_TIMEOUT,
        device_id=strategy.root_device if is_cuda else None,
    )


def _is_submitit_local() -> bool:
    return os.environ.get("SUBMITIT_EXECUTOR") == "local"


def _is_slurm() -> bool:
    """Return whether Slurm starts the ranks. A script's only task starts them itself."""
    is_only_task = os.environ.get("SLURM_NTASKS") == "1" and "SUBMITIT_EXECUTOR" not in os.environ
    return not is_only_task and SLURMEnvironment.detect()


def _num_launched_processes() -> int | None:
    """Return how many processes a launcher has started, or None if there is no launcher."""
    if TorchElasticEnvironment.detect():
        return int(os.environ["WORLD_SIZE"])
    if _is_submitit_local():
        return int(os.environ["SUBMITIT_LOCAL_NTASKS"])
    return int(os.environ["SLURM_NTASKS"]) if _is_slurm() else None
