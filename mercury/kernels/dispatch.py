"""Decide whether an operation runs in C, in Triton or in plain PyTorch.

Every operation asks this module, and falls back to PyTorch if the answer is no:

    c_kernels_for    whether the C kernels can take these tensors
    trusted          whether a kernel for this device has agreed with its PyTorch reference
    multiplies_fp8   whether the GPU multiplies an FP8 weight without dequantising it

The environment variable MERCURY_KERNELS overrules the device:

    auto      Use the C kernels on a CPU, and the Triton kernels on a GPU. This is the default.
    off       Use PyTorch alone.
    on        Use the Triton kernels on a CPU too, which needs TRITON_INTERPRET=1.
    avx2, ... Use this build of the C kernels. `native.build.INSTRUCTION_SETS` has the names.
"""

import functools
import importlib.util
import os
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from mercury.errors import MercuryError, unknown
from mercury.kernels.checks import passes_check
from mercury.kernels.native import Kernels, Packed, build, loading
from mercury.kernels.quantised import FP8

# Whether each kernel passed its check, by its name, the device, its variant and `choice()`.
VERDICTS: dict[tuple[str, torch.device, Hashable, str], bool] = {}

_C_KERNELS: dict[str, Kernels | None] = {}  # The key is `choice()`.
_C_KERNELS_LOCK = threading.Lock()
# Other subclasses of Tensor, such as sharded or traced ones, have no memory that C could read.
_C_TENSOR_TYPES = (Tensor, nn.Parameter, Packed)


@functools.cache
def choice() -> str:
    """Return the value of MERCURY_KERNELS, which is read once."""
    value = os.environ.get("MERCURY_KERNELS") or "auto"
    valid = ["auto", "on", "off", *build.INSTRUCTION_SETS]
    if value not in valid:
        raise unknown("MERCURY_KERNELS", value, valid)
    return value


def uses_triton(device: torch.device) -> bool:
    """Return whether the Triton kernels run on `device`."""
    if device.type == "cuda":
        return choice() != "off" and _triton_is_installed()
    return choice() == "on" and _triton_is_installed()


@functools.cache
def _triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def trusted(
    name: str,
    device: torch.device,
    variant: Hashable,
    check: Callable[[], None],
    in_c: bool = False,
) -> bool:
    """Return whether to use the kernel `name` on `device`, checking it on its first use there.

    Args:
        variant: The dtypes and sizes for which the kernel is compiled. Each is checked once.
        check: A function that raises if the kernel differs from its reference.
        in_c: Whether a C kernel can serve. Otherwise the kernel needs Triton on `device`.
    """
    if not (uses_triton(device) or in_c):
        return False
    key = (name, device, variant, choice())
    if key not in VERDICTS:
        VERDICTS[key] = passes_check(name, device, check)
    return VERDICTS[key]


def c_kernels() -> Kernels | None:
    """Return the C kernels, or None if they are off, cannot be built or failed their check."""
    chosen = choice()
    if chosen not in _C_KERNELS:
        with _C_KERNELS_LOCK:
            if chosen not in _C_KERNELS:  # Another thread may have loaded them meanwhile.
                _C_KERNELS[chosen] = _load_c_kernels(chosen)
    return _C_KERNELS[chosen]


def c_kernels_for(*activations: Tensor, weight: Tensor | None = None) -> Kernels | None:
    """Return the C kernels if they can take these tensors, or else None.

    They have no backward pass, so gradients must be off, and so must autocast and `torch.compile`.
    Every tensor must be on the CPU, and `activations` must be float32.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return None
    for tensor in activations:
        if tensor.dtype != torch.float32 or not _c_can_read(tensor):
            return None
    if weight is not None and not _c_can_read(weight):
        return None
    if torch.is_autocast_enabled("cpu"):
        return None
    return c_kernels()


def _c_can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and type(tensor) in _C_TENSOR_TYPES


def _load_c_kernels(chosen: str) -> Kernels | None:
    """Load the build that `chosen` names, or else the best one that this machine can run."""
    available = build.instruction_sets()
    compiler = build.find_compiler()
    is_forced = chosen in build.INSTRUCTION_SETS
    if is_forced and chosen not in available:
        raise MercuryError(
            f"MERCURY_KERNELS={chosen} cannot run on this machine, which has"
            f" {', '.join(available) or 'no C kernels'}"
        )
    if is_forced and compiler is None:
        raise MercuryError(f"MERCURY_KERNELS={chosen} needs a C compiler; install cc or set CC")
    if chosen == "off" or compiler is None or not available:
        return None
    if is_forced:
        return loading.load(chosen, compiler, allow_blas=False)
    return loading.load(available[0], compiler, allow_blas=True)


def multiplies_fp8(weight: Tensor) -> bool:
    """Return whether PyTorch can multiply this weight in FP8, with a scale for each row.

    Ada, Hopper and Blackwell GPUs can for one matrix, and only Hopper can for a stack of experts.
    """
    if not weight.is_cuda or weight.dtype != FP8:
        return False
    if weight.shape[-1] % 16 != 0 or weight.shape[-2] % 16 != 0:
        return False
    capability = compute_capability(weight.device)
    return capability >= (8, 9) if weight.ndim == 2 else capability == (9, 0)


def groups_without_waiting(experts: Tensor) -> bool:
    """Return whether a GPU multiplies by this stack without sending the counts to the host."""
    if experts.dtype != torch.bfloat16:
        return multiplies_fp8(experts)
    return experts.is_cuda and compute_capability(experts.device) == (9, 0)


@functools.cache
def num_processors(device: torch.device) -> int:
    """Return how many programs of a kernel it takes to occupy a GPU. The interpreter runs one."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def compute_capability(device: torch.device) -> tuple[int, int]:
    """An AMD GPU reports numbers on another scale, so it counts as having no capability."""
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
