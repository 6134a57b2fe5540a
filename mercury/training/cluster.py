"""A run's devices, who starts their processes, and how those find each other.

Lightning starts those of a machine, unless Slurm, torchrun or submitit has started them already.
"""

import contextlib
import datetime
import os
import re
import socket
import sys
from collections.abc import Iterator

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
from mercury.model.devices import choose_device, device_line, has_bfloat16
from mercury.training.config import RunConfig

_LOOPBACK = "127.0.0.1"
_DEFAULT_CPU_PROCESSES = 2  # This is the fewest with which a strategy can be tried out.
# This is how gloo and NCCL say that another rank has gone, or does not answer.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Timed out (waiting|after)|remote process exited"
)


def resolve_devices(config: RunConfig) -> RunConfig:
    """Return `config` with this machine's `trainer.devices` and `trainer.precision`."""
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
    config = with_precision(config, has_bfloat16(device)).with_trainer(devices=count)
    trainer = config.trainer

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
        if trainer.is_mixed and not has_bfloat16(device):
            raise MercuryError("trainer.precision=bf16-mixed needs an Ampere GPU or a later one")
    return config


def with_precision(config: RunConfig, is_bfloat16_fast: bool) -> RunConfig:
    """Return `config` with a precision in place of "auto"."""
    if config.trainer.precision != "auto":
        return config
    return config.with_trainer(precision="bf16-mixed" if is_bfloat16_fast else "32-true")


def describe_devices(config: RunConfig) -> str:
    """Return the line with which a run opens."""
    trainer = config.trainer
    precision: str = trainer.precision
    if trainer.num_nodes > 1:
        precision += f", on each of {trainer.num_nodes} nodes"
    advice = "trainer=ddp uses them all" if trainer.world_size == 1 else "see trainer.devices"
    return device_line(choose_device(config.device), precision, trainer.devices or 1, advice)


@contextlib.contextmanager
def lost_peer_explained() -> Iterator[None]:
    """Turn the failure of a collective whose other end has gone into a `MercuryError`."""
    try:
        yield
    except RuntimeError as error:
        if not (cause := _LOST_PEER.search(str(error))):
            raise
        raise MercuryError(
            f"another process of this run has stopped, or is silent past trainer.timeout_minutes"
            f" ({cause[0]}); the same commands resume from the last checkpoint"
        ) from error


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


def global_rank(config: RunConfig) -> int:
    """Return this process's rank, which is known before the ranks have met."""
    if config.trainer.world_size == 1:
        return 0
    cluster = environment()
    return cluster.node_rank() * (config.trainer.devices or 1) + cluster.local_rank()


def own_device(config: RunConfig) -> torch.device:
    """Return the device of this process."""
    first = choose_device(config.device)
    if first.type != "cuda":
        return first
    offset = environment().local_rank() if config.trainer.world_size > 1 else 0
    return torch.device("cuda", (first.index or 0) + offset)


def rendezvous(strategy: DDPStrategy, timeout: datetime.timedelta) -> None:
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
        _LOOPBACK, port, world_size, is_master, timeout, master_listen_fd=listener
    )
    is_cuda = strategy.root_device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_cuda else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timeout,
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
